"""A real NVFlare federation on this machine, made from the template."""

from __future__ import annotations

import errno
import json
import site
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ...errors import ConfigError, TensorStreamError
from ..following.logs import last_output
from ..processes.children import Processes
from ..staging.bundled import TEMPLATE
from ..staging.changes import RECORDER

_START_SECONDS = 120.0


def require_free_port(port: int) -> None:
    with socket.socket() as probe:
        # The server sets this option too, so the closing connections of the last run do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            reason = "is taken" if getattr(error, "errno", None) == errno.EADDRINUSE else f"cannot be used ({error})"
            raise ConfigError(f"port {port} {reason}; choose another with --port") from None


class Federation:
    """Provisions and starts a server and its sites on this machine. They run until `processes` is closed."""

    def __init__(self, folder: Path, sites: Sequence[str], port: int, processes: Processes) -> None:
        self.folder = processes.plain_folder(folder)
        self.sites = list(sites)
        self._processes = processes
        self._running: dict[str, subprocess.Popen[bytes]] = {}

        project = yaml.safe_load(TEMPLATE.read_text())
        server, client, admin = (
            next(entry for entry in project["participants"] if entry["type"] == kind)
            for kind in ("server", "client", "admin")
        )
        server.update(fed_learn_port=port, admin_port=port)
        project["participants"] = [server, *({**client, "name": name} for name in sites), admin]
        for builder in (each for each in project["builders"] if each["path"].endswith(".AllowListBuilder")):
            builder["args"]["extra"].append(RECORDER)
        (self.folder / "project.yml").write_text(yaml.safe_dump(project, sort_keys=False))
        kits = self.folder / "poc" / project["name"] / "prod_00"
        self.kits = {"server": kits / server["name"], **{name: kits / name for name in sites}}
        self.admin_kit = kits / admin["name"]

    def start(self) -> None:
        self._provision()
        self._start_sites(["server"], "Server started")
        self._start_sites(self.sites, "Successfully registered client")

    def _provision(self) -> None:
        self._nvflare("poc", "prepare", "-i", str(self.folder / "project.yml"))

    def _site_command(self, name: str) -> list[str]:
        # With --once the kit's script runs the site in the foreground, and does not restart it when it fails.
        return ["bash", str(self.kits[name] / "startup" / "sub_start.sh"), "--once"]

    def _start_sites(self, names: Sequence[str], ready: str) -> None:
        for name in names:
            self._running[name] = self._processes.start(self._site_command(name), self.kits[name])
        deadline = time.monotonic() + _START_SECONDS
        for name in names:
            log = self.kits[name] / "log.txt"
            while not (log.exists() and ready in last_output(log)):
                self.check_sites()
                if time.monotonic() > deadline:
                    raise TensorStreamError(
                        f"{name} did not start in {_START_SECONDS:.0f} s; see {self._processes.log}"
                    )
                self._processes.tick()

    def check_sites(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                raise TensorStreamError(f"{name} stopped with status {process.returncode}; see {self._processes.log}")

    def _nvflare(self, *arguments: str) -> Any:
        """Runs an `nvflare` command, and returns the data of its JSON reply."""
        # The command records its workspace and active admin kit in the home folder, so it gets one of its own.
        home = self.folder / "home"
        home.mkdir(exist_ok=True)
        env = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "NVFLARE_POC_WORKSPACE": str(self.folder / "poc"),
        }
        answer = home / "answer.json"
        command = [self._processes.python, "-m", "nvflare.cli", "--format", "json", *arguments]
        self._processes.wait(self._processes.start(command, home, env, answer))
        try:
            reply = json.loads(answer.read_text().strip().rpartition("\n")[2])
        except ValueError:
            reply = {}
        if (data := reply.get("data")) is None:
            problem = reply.get("message") or f"see {self._processes.log}"
            raise TensorStreamError(f"`nvflare {' '.join(arguments[:2])}` failed: {problem}")
        return data
