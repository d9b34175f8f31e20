"""`submit`: a job on a federation that is already running, from submitting to the downloaded result."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..federation.admin import Admin, find_kit
from ..federation.supervisor import Supervisor
from ..following.display import Display
from ..following.watch import Outcome
from ..processes.children import Processes
from ..staging.changes import JobFolder
from ..staging.workspace import Workspace
from .launch import add_attempts_argument, add_job_arguments, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "-submit", remote=True)
    parser.add_argument("--startup-kit", metavar="DIR", type=Path, required=True, help="an admin's startup kit")
    parser.add_argument("--study", default="default", help="the study to submit to (default: %(default)s)")
    add_attempts_argument(parser)


def run(args: argparse.Namespace) -> int:
    kit = find_kit(args.startup_kit)

    def supervise(job: JobFolder, workspace: Workspace, processes: Processes, display: Display) -> Outcome:
        with Admin(kit, args.study, workspace.log) as admin:
            try:
                return Supervisor(admin, job, workspace, display, args.attempts).run()
            except (KeyboardInterrupt, SystemExit):
                if workspace.submission.exists():
                    display.say("The job was not aborted. Run the same command to pick it up.")
                raise

    return launch(args, supervise)
