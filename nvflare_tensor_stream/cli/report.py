"""Show what a job sent, how long each site took, and what it trained."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from ..data.json_io import replace_file
from ..errors import TensorStreamError
from ..reporting.summary import Summary, load_summary
from ..reporting.table import print_summary
from ..system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workspaces",
        metavar="WORKSPACE",
        nargs="+",
        type=Path,
        help="a simulator workspace or a folder from `nvflare job download`; name several to compare them",
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page with plots")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def run(args: argparse.Namespace) -> int:
    summaries = [load_summary(workspace.expanduser()) for workspace in args.workspaces]
    if args.html:
        _write_page(summaries, args.html.expanduser())
    if args.json:
        jobs = [summary.to_json() for summary in summaries]
        print(json.dumps(jobs[0] if len(jobs) == 1 else {"workspaces": jobs}, indent=2))
    else:
        console = Console()
        for index, summary in enumerate(summaries):
            if index:
                console.print()
            print_summary(summary, console)
    if args.html:
        print(f"Wrote {printable(args.html)}", file=sys.stderr if args.json else sys.stdout)
    return 0


def _write_page(summaries: list[Summary], file: Path) -> None:
    from ..reporting.page import render_page

    if file.is_dir():
        raise TensorStreamError(f"--html takes the page's file name, and {file} is a folder")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, render_page(summaries).encode())
    except OSError as error:
        raise TensorStreamError(f"cannot write {file}: {error.strerror}") from error
