"""`poc`: a job on a real federation, from provisioning to the downloaded result."""

from __future__ import annotations

import argparse
import time

from ...errors import TensorStreamError
from ...system.text import printable
from ..federation.admin import Admin
from ..federation.local import Federation, require_free_port
from ..federation.remote import RemoteJob
from ..federation.supervisor import Supervisor
from ..following.display import Display
from ..following.logs import Tail
from ..following.watch import SERVER, JobWatch, Outcome
from ..processes.children import Processes
from ..staging.changes import JobFolder
from ..staging.workspace import Workspace
from .arguments import positive
from .launch import add_attempts_argument, add_job_arguments, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, "-poc")
    parser.add_argument("--port", type=positive, default=8002, help="the server's port (default: %(default)s)")
    add_attempts_argument(parser)


def run(args: argparse.Namespace) -> int:
    require_free_port(args.port)

    def deploy(job: JobFolder, workspace: Workspace, processes: Processes, display: Display) -> Outcome:
        display.stage = "starting the federation"
        workspace.submission.unlink(missing_ok=True)  # any recorded job ended with its federation
        federation = Federation(workspace.federation, job.sites, args.port, processes)
        federation.start()
        with Admin(federation.admin_kit, "default", workspace.log) as admin:
            supervisor = _LocalSupervisor(admin, job, workspace, display, args.attempts)
            supervisor.federation = federation
            return supervisor.run()

    return launch(args, deploy)


class _LocalSupervisor(Supervisor):
    """Supervises a job on a local federation. It reads each site's log, and waits for no site or resource to come."""

    federation: Federation

    def watch(self, remote: RemoteJob) -> JobWatch:
        kits = self.federation.kits
        logs = [(site, folder / "log.txt") for site, kit in kits.items() for folder in (kit, kit / remote.id)]
        journal = Tail(kits[SERVER] / remote.id / self._job.journal_name)
        return JobWatch(self._display, logs, journal, self._workspace.log, since=time.time())

    def check(self, remote: RemoteJob | None) -> None:
        self.federation.check_sites()
        if remote and len(remote.postponements) > 1:  # the server would go on trying for an hour
            raise TensorStreamError(f"the server cannot schedule the job: {printable(remote.postponements[-1])}")

    def read_progress(self, remote: RemoteJob, watch: JobWatch) -> None:
        watch.poll()

    read_logs = read_progress
