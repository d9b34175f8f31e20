"""A TCP proxy on loopback that behaves as a long link: it has a rate and a delay in each direction."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

_READ_BYTES = 256 << 10
# How much may wait for its turn on the link before the sender is held back, as in a router's queue.
_QUEUE_SECONDS = 0.05


class Proxy:
    """All connections share the rate. `round_trip`, in seconds, may be changed at any time."""

    def __init__(self, target_port: int, mbit: int) -> None:
        self.round_trip = 0.0
        self._target_port = target_port
        self._bytes_a_second = mbit * 1e6 / 8
        self._free_at = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    def _accept(self) -> None:
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(("127.0.0.1", self._target_port))
            except OSError:
                near.close()
                continue
            for direction, source, target in (("up", near, far), ("down", far, near)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                _start(self._read, direction, source, on_the_way)
                _start(_deliver, on_the_way, target)

    def _read(self, direction: str, source: socket.socket, on_the_way: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_READ_BYTES):
                with self._lock:
                    sent = max(self._free_at[direction], time.monotonic()) + len(data) / self._bytes_a_second
                    self._free_at[direction] = sent
                on_the_way.put((sent + self.round_trip / 2, data))
                _sleep_until(sent - _QUEUE_SECONDS)
        on_the_way.put((0.0, b""))


def _deliver(on_the_way: queue.SimpleQueue[tuple[float, bytes]], target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for due, data in iter(on_the_way.get, (0.0, b"")):
            _sleep_until(due)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _sleep_until(moment: float) -> None:
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
