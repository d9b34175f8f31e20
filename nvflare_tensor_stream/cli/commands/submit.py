"""`submit`: a job on a federation that is already running, from submitting to the downloaded result."""

from __future__ import annotations

import argparse
import contextlib
import re
import tempfile
from pathlib import Path

from rich.console import Console

from ...errors import TensorStreamError
from ...system.text import printable
from ..federation.admin import Admin, find_kit
from ..federation.follower import Follower
from ..federation.remote import ABNORMAL, COMPLETED, RemoteJob
from ..federation.steering import Stopper, find_submission
from ..federation.supervisor import Supervisor
from ..following.display import Display
from ..following.watch import Outcome
from ..processes.children import Processes, exit_on_signals
from ..staging.changes import JobFolder
from ..staging.job import find_job
from ..staging.workspace import Workspace, choose_workspace, open_workspace, shown
from .launch import add_attempts_argument, add_job_arguments, launch, prepare, show_results

_JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "-submit", remote=True)
    parser.add_argument("--startup-kit", metavar="DIR", type=Path, required=True, help="an admin's startup kit")
    parser.add_argument("--study", default="default", help="the study to submit to (default: %(default)s)")
    add_attempts_argument(parser)
    running = parser.add_argument_group("for a job that is running; JOB may then be its id, and nothing is submitted")
    one = running.add_mutually_exclusive_group()
    one.add_argument("--follow", action="store_true", help="only watch it")
    one.add_argument("--stop", action="store_true", help="end it after its current round, and fetch its models")


def run(args: argparse.Namespace) -> int:
    kit = find_kit(args.startup_kit)
    if args.follow or args.stop:
        return _attend(args, kit)

    def supervise(job: JobFolder, workspace: Workspace, processes: Processes, display: Display) -> Outcome:
        with Admin(kit, args.study, workspace.log) as admin:
            try:
                return Supervisor(admin, job, workspace, display, args.attempts).run()
            except (KeyboardInterrupt, SystemExit):
                if workspace.submission.exists():
                    display.say("The job was not aborted. Run the same command to pick it up.")
                raise

    return launch(args, supervise)


def _attend(args: argparse.Namespace, kit: Path) -> int:
    """Follows or stops a running job. The command that submitted it may be using the same workspace."""
    is_id = bool(_JOB_ID.fullmatch(args.job))
    source = Path(args.job).absolute() if is_id else find_job(args.job)
    workspace = open_workspace(choose_workspace(args.workspace, source, args.workspace_suffix))
    display = Display(Console(), source.name)

    def stage() -> JobFolder:
        copy = Workspace(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        with Processes(copy.log, display.refresh) as processes:
            job = prepare(args, source, copy, processes, display)
        display.rounds = job.rounds
        return job

    with exit_on_signals(), contextlib.ExitStack() as stack:
        with display, Admin(kit, args.study, workspace.log) as admin:
            display.stage = "connecting"
            say = display.say if args.follow else None
            remote = RemoteJob(admin, args.job) if is_id else find_submission(admin, workspace, stage, say)
            remote.status()  # fails at once if the server does not answer
            display.say(f"Following job {remote.id}")
            if args.follow:
                return _follow(Follower(admin, workspace, display), remote, display)
            stopper = Stopper(admin, workspace, display, stack.enter_context(contextlib.ExitStack()))
            outcome = stopper.stop(remote)
        if (cause := outcome.cause()) is not None:
            raise TensorStreamError(printable(f"{source.name} failed: {cause} (see {shown(workspace.log)})"))
        show_results(source.name, workspace.result, outcome, display)
    return 0


def _follow(follower: Follower, remote: RemoteJob, display: Display) -> int:
    with contextlib.closing(follower.watch(remote)) as watch:
        status = follower.until_over(remote, watch)
        if status == ABNORMAL:  # only the journal's end shows whether the job finished without a site
            with tempfile.TemporaryDirectory() as folder:
                remote.download(Path(folder, "result"), required=False)
                watch.poll()
    remote.drop_copy()
    if status != COMPLETED and (watch.failed() or not watch.has_journal):
        raise TensorStreamError(printable(f"job {remote.id} failed: {watch.cause() or f'its status is {status}'}"))
    display.end_round()
    display.say(f"Job {remote.id} has finished.", "bold")
    return 0
