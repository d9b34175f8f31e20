"""A federation on this machine that takes jobs from the stock `nvflare job` command, and whose parts can be killed."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any

import psutil

from nvflare_tensor_stream.cli.federation.local import Federation

# A word on the command line of each kind of process.
SERVER_JOB, SITE_JOB = "runner_process", "worker_process"


class DrivenFederation(Federation):
    def submit(self, job: Path) -> str:
        return str(self.job_command("submit", "-j", str(job))["job_id"])

    def wait(self, job_id: str) -> str:
        """The job's final status, such as FINISHED:COMPLETED."""
        return str(self.job_command("wait", job_id, "--interval", "1")["status"])

    def download(self, job_id: str, target: Path) -> None:
        shutil.move(self.job_command("download", job_id, "-o", str(self.folder / "downloads"))["path"], target)

    def job_command(self, *arguments: str) -> Any:
        return self._nvflare("job", *arguments, "--startup-kit", str(self.admin_kit))

    def family(self, site: str) -> list[psutil.Process]:
        """Every process that the site's kit has started, parents first."""
        return psutil.Process(self._running[site].pid).children(recursive=True)

    def kill(self, site: str, word: str) -> None:
        """Kills the site's youngest process that has this word on its command line."""
        for process in reversed(self.family(site)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    return process.kill()
        raise LookupError(f"{site} has no process with {word}")

    def power_off(self, site: str) -> None:
        """No process gets to tell another."""
        family = self.family(site)
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        self._running.pop(site).wait()

    def power_on(self, site: str) -> None:
        (self.kits[site] / "log.txt").rename(self.kits[site] / "log.old.txt")
        self._start_sites([site], "Server started" if site == "server" else "Successfully registered client")
