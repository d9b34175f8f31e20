"""The `nvflare-tensor-stream` command. Start at `main` here, and go on to the subcommand's module in `commands/`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..errors import TensorStreamError
from ..system.text import printable

PROGRAM = "nvflare-tensor-stream"
_COMMANDS = {
    "plan": "estimate a job's bytes, time, memory and disk, and choose a codec",
    "run": "run a job in NVFlare's simulator",
    "poc": "run a job on a real federation on this machine",
    "submit": "run a job on your federation, and submit it again after a crash",
    "copy": "copy a bundled job, or the federation's template, as a starting point",
    "check": "find what would make a job fail, before submitting it",
    "report": "show what a job saved, why it failed, and what to do next",
    "cache": "add a site's own model to its cache, list the cache, or clear it",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the command line. For a command that runs a job, the words after `--` become `job_arguments`."""
    parser = _Parser(prog=PROGRAM, description="Stream model tensors in NVIDIA FLARE jobs.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    argv, job_arguments = list(argv), []
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        # Only the chosen command is imported, so none pays for another's libraries.
        if argv[:1] == [name]:
            import_module(f"{__name__}.commands.{name}").add_arguments(command)
            if command.get_default("job_arguments") is not None and "--" in argv:
                argv, job_arguments = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    args = parser.parse_args(argv)
    if args.command is None and not args.version:
        parser.error(f"choose a command: {', '.join(_COMMANDS)}")
    args.job_arguments = job_arguments
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    if args.version:
        from importlib.metadata import version

        print(f"{PROGRAM} {__version__} (nvflare {version('nvflare')})")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot encode must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = import_module(f"{__name__}.commands.{args.command}").run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TensorStreamError, OSError) as error:
        print("\n".join(map(printable, f"error: {error}".expandtabs(4).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return status
