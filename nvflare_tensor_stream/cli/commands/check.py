"""`check`: what would make a job fail, found before it is submitted."""

from __future__ import annotations

import argparse
from pathlib import Path

from ...checks import check_job
from ...reporting.wording import counted
from ...system.paths import expanded
from ...system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="JOB_FOLDER", type=Path, help="the folder to be given to `nvflare job submit`"
    )


def run(args: argparse.Namespace) -> int:
    findings = check_job(expanded(args.folder))
    for finding in findings:
        print(finding)
    errors = sum(finding.is_error for finding in findings)
    warnings = sum(finding.severity == "warning" for finding in findings)
    verdict = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}" if findings else "nothing found"
    print(f"{printable(args.folder)}: {verdict}")
    return 1 if errors else 0
