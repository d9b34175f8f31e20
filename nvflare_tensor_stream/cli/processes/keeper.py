"""Runs one command, and ends every process that it started when it exits or when standard input closes.

NVFlare's workers start sessions of their own and outlive their parents, so no signal to a process group reaches
them. This process adopts such orphans. Its input is a pipe from its parent, and closes however the parent dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0


def _reap_orphans(child: int) -> None:
    """Collects the adopted processes that have ended. NVFlare waits until a trainer's process group has none left."""
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != child:
        os.waitpid(ended.si_pid, 0)


def _end_descendants() -> None:
    me = psutil.Process()
    how = signal.SIGTERM
    # A dying process may start another, so go on until none is found.
    while family := me.children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        psutil.wait_procs(family, timeout=_GRACE_SECONDS)
        how = signal.SIGKILL


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    # The child gets its own session, because NVFlare signals its whole process group when it stops.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while child.poll() is None and not signals and not select.select([sys.stdin], [], [], 0.1)[0]:
            if sys.platform == "linux":
                _reap_orphans(child.pid)
        status = -signal.SIGTERM if child.returncode is None else child.returncode
    finally:
        _end_descendants()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
