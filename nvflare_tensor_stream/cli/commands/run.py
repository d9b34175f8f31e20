"""`run`: a job in NVFlare's simulator."""

from __future__ import annotations

import argparse
import time
from contextlib import closing

from ..following.display import Display
from ..following.logs import Tail
from ..following.watch import SERVER, JobWatch, Outcome
from ..processes import simulator
from ..processes.children import Processes
from ..staging.changes import JobFolder
from ..staging.workspace import Workspace
from .launch import add_job_arguments, launch

# A failed job gets this long to end by itself. The simulator never ends once a worker has died.
_WIND_DOWN_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "")


def run(args: argparse.Namespace) -> int:
    return launch(args, _simulate)


def _simulate(job: JobFolder, workspace: Workspace, processes: Processes, display: Display) -> Outcome:
    display.stage = "starting the simulator"
    plain = Workspace(processes.plain_path(workspace.root))
    command = [processes.python, "-m", simulator.__name__, str(plain.job), "--workspace", str(plain.simulator)]
    command += ["--clients", ",".join(job.sites), "--threads", str(len(job.sites))]
    command += ["--max_clients", str(len(job.sites)), "--log_config", "full"]
    results = workspace.simulator / SERVER / "simulate_job"
    logs = [(site, workspace.simulator / site / "log.txt") for site in (SERVER, *job.sites)]
    with closing(JobWatch(display, logs, Tail(results / job.journal_name), workspace.log)) as watch:
        running = processes.start(command, plain.root)

        def given_up() -> bool:
            watch.poll()
            return watch.doomed_at is not None and time.monotonic() - watch.doomed_at > _WIND_DOWN_SECONDS

        status = processes.wait(running, given_up)
        watch.poll()
    unstarted = None if watch.has_journal else "it ended before its workflow started"
    return Outcome(watch, results, f"the simulator ended with status {status}" if status else unstarted)
