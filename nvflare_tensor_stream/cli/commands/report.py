"""`report`: what a job saved, why it failed, and what to do next."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from ...data.json_io import replace_file
from ...errors import TensorStreamError
from ...reporting.advice import advise
from ...reporting.metrics import check_names
from ...reporting.savings import savings
from ...reporting.summary import Summary, load_summary
from ...reporting.table import print_summary
from ...system.paths import expanded
from ...system.text import printable
from .arguments import rate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workspaces",
        metavar="WORKSPACE",
        nargs="+",
        type=Path,
        help="a simulator workspace or a folder from `nvflare job download`; name several to compare them",
    )
    parser.add_argument("--link", metavar="RATE", type=rate, help="give the time saved at this rate: 100mbit")
    purpose = "show this metric, in place of the scores and losses; repeat it for several"
    parser.add_argument("--metric", metavar="NAME", action="append", default=[], help=purpose)
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page with plots")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def run(args: argparse.Namespace) -> int:
    summaries = [load_summary(expanded(workspace)) for workspace in args.workspaces]
    wanted = check_names(args.metric, {name for summary in summaries for name in summary.metric_names})
    if args.html:
        _write_page(summaries, wanted, args.link, expanded(args.html))
    if args.json:
        jobs = [_as_json(summary, args.link) for summary in summaries]
        print(json.dumps(jobs[0] if len(jobs) == 1 else {"workspaces": jobs}, indent=2))
    else:
        console = Console()
        for index, summary in enumerate(summaries):
            if index:
                console.print()
            print_summary(summary, console, wanted, args.link)
    if args.html:
        print(f"Wrote {printable(args.html)}", file=sys.stderr if args.json else sys.stdout)
    return 0


def _as_json(summary: Summary, link: float | None) -> dict[str, Any]:
    saved: dict[str, Any] = {"bytes": summary.total.raw_bytes - summary.total.wire_bytes}
    if link:
        on_link = savings(summary.total.transfers, link, summary.total.bypasses)
        saved |= {"seconds": on_link.tensor_seconds - on_link.sent_seconds, **on_link._asdict()}
    return {**summary.to_json(), "saved": saved, "advice": advise(summary, link)}


def _write_page(summaries: list[Summary], wanted: list[str], link: float | None, file: Path) -> None:
    from ...reporting.page import render_page

    if file.is_dir():
        raise TensorStreamError(f"--html takes the page's file name, and {file} is a folder")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, render_page(summaries, wanted, link).encode())
    except OSError as error:
        raise TensorStreamError(f"cannot write {file}: {error.strerror}") from error
