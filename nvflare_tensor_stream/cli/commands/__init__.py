"""The subcommands. Each is a module with `add_arguments(parser)` and `run(args)`."""
