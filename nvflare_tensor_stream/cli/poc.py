"""`poc`: a job on a real federation, from provisioning to the downloaded result."""

from __future__ import annotations

import argparse
from contextlib import closing
from functools import partial

from ..errors import TensorStreamError
from ..journal import JOURNAL_NAME
from ..system.text import printable
from .changes import JobFolder
from .display import Display
from .federation import Federation, require_free_port
from .launch import Outcome, add_job_arguments, launch, positive
from .processes import Processes
from .watch import SERVER, Watch
from .workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "-poc")
    parser.add_argument("--port", type=positive, default=8002, help="the server's port (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    require_free_port(args.port)
    return launch(args, partial(_deploy, port=args.port))


def _deploy(job: JobFolder, workspace: Workspace, processes: Processes, display: Display, port: int) -> Outcome:
    display.stage = "starting the federation"
    federation = Federation(workspace.federation, job.sites, port, processes)
    federation.start()
    display.stage = "submitting"
    job_id = federation.submit(job.folder)
    display.say(f"Submitted to localhost:{port} as job {job_id}")
    display.stage = "deploying"
    logs = [(site, folder / "log.txt") for site, kit in federation.kits.items() for folder in (kit, kit / job_id)]
    with closing(Watch(display, logs, federation.kits[SERVER] / job_id / JOURNAL_NAME, workspace.log)) as watch:

        def keep_watch() -> None:
            watch.poll()
            # The server would go on trying for an hour, and here no site or resource is still to come.
            if len(watch.postponements) > 1:
                raise TensorStreamError(f"the server cannot schedule the job: {printable(watch.postponements[-1])}")

        status = federation.wait(job_id, keep_watch)
        watch.poll()
    completed = status == "FINISHED:COMPLETED"
    display.stage = "downloading"
    try:
        federation.download(job_id, workspace.result)
    except TensorStreamError:
        # A job that never started has nothing to download, and why it did not start matters more.
        if completed:
            raise
    return Outcome(watch, workspace.result / "workspace", None if completed else f"its status is {status}")
