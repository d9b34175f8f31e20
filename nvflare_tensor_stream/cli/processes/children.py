"""Child processes that cannot outlive the command."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.2
# NVFlare joins its command lines with spaces and no quotes.
_PLAIN = re.compile(r"[\w@+./-]+")
# These variables would send NVFlare to the user's own kits and folders, or silence the logs that a job is judged by.
_WITHHELD = ("NVFL_WORKSPACE", "NVFLARE_HOME", "NVFLARE_STARTUP_KIT_DIR", "FL_LOG_LEVEL")


class Processes(ExitStack):
    """Starts commands in this Python environment. Leaving the block ends them and all that they started."""

    def __init__(self, log: Path, while_waiting: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.log = log
        self._while_waiting = while_waiting
        self._defaults = {"PYTHONUNBUFFERED": "1"}
        self._keepers: list[subprocess.Popen[bytes]] = []
        executable = Path(sys.executable)
        if executable.is_relative_to(sys.prefix):
            executable = self.plain_path(Path(sys.prefix)) / executable.relative_to(sys.prefix)
        self.python = str(executable)

    def __exit__(self, *exception: Any) -> None:
        try:
            self.stop()
        finally:
            super().__exit__(*exception)

    def share_cores(self, sites: int) -> None:
        """Divides the cores among the sites, or each site's torch would start a spinning thread for every core."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._defaults["OMP_NUM_THREADS"] = str(max(1, cores // sites))

    def plain_path(self, folder: Path) -> Path:
        """Returns the folder, or a link to it if NVFlare would trip over its name."""
        if _PLAIN.fullmatch(str(folder)):
            return folder
        link = self._temporary() / "link"
        link.symlink_to(folder)
        return link

    def plain_folder(self, folder: Path) -> Path:
        """Makes a private folder with a plain path, for programs that resolve links. It ends up at `folder` on exit."""
        if not _PLAIN.fullmatch(str(folder)):
            folder, final = self._temporary() / "folder", folder
            self.callback(shutil.move, folder, final)
        folder.mkdir(mode=0o700, parents=True)
        return folder

    def _temporary(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tensor-stream-")))

    def start(
        self,
        command: Sequence[str | Path],
        cwd: Path,
        env: Mapping[str, str] | None = None,
        output: Path | None = None,
    ) -> subprocess.Popen[bytes]:
        """Starts a command under a keeper, and returns the keeper. Output goes to the log, or stdout to `output`."""
        environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        # NVFlare's scripts and trainers run whichever `python3` comes first.
        environment["PATH"] = os.pathsep.join([os.path.dirname(self.python), os.environ.get("PATH", os.defpath)])
        if os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(
                map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))
            )
        environment = {**self._defaults, **environment, **(env or {})}
        with self.log.open("ab") as log, (output or self.log).open("wb" if output else "ab") as stdout:
            keeper = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.keeper", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=log,
                cwd=cwd,
                env=environment,
                start_new_session=True,
            )
        self._keepers.append(keeper)
        return keeper

    def tick(self) -> None:
        self._while_waiting()
        time.sleep(_POLL_SECONDS)

    def wait(self, process: subprocess.Popen[bytes], give_up: Callable[[], bool] = lambda: False) -> int | None:
        """Waits for the process, and returns its exit status, or None if the wait was given up."""
        while process.poll() is None and not give_up():
            self.tick()
        return process.returncode

    def stop(self) -> None:
        """Ends every command by closing its keeper's input, and waits for the keepers."""
        for keeper in self._keepers:
            if keeper.stdin:
                keeper.stdin.close()
        for keeper in self._keepers:
            keeper.wait()


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, unless they are ignored, as under nohup."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
