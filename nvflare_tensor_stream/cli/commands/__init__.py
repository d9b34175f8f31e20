"""The subcommands, each a module with `add_arguments(parser)` and `run(args)`. Start at `run.py` and `launch.py`."""
