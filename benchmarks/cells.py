"""One tensor down and up between two real cells in two processes: its time per byte, and one of over 4 GiB."""

from __future__ import annotations

import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import xxhash
from nvflare.fuel.f3.cellnet.cell import Cell

from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.store.buffers import Buffers
from nvflare_tensor_stream.store.folder import Folder
from nvflare_tensor_stream.transfer.client import ClientTask
from nvflare_tensor_stream.transfer.offer import TaskData
from nvflare_tensor_stream.transfer.server import Server
from nvflare_tensor_stream.transfer.session import Assignment
from nvflare_tensor_stream.transport.cell import cell_link, serve
from nvflare_tensor_stream.wire.manifest import split

from .harness import MIB, verdict

REPEATS = 4


def _ignore(*_: object) -> None:
    pass


def _checksum(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.numpy())


def _server(url: str, folder: Path, pipe: Connection) -> None:
    cell = Cell("server", url, secure=False, credentials={})
    cell.start()
    server = Server(Folder(folder / "server"), Options(), _ignore, _ignore)
    for direction in ("down", "up"):
        serve(cell, direction, partial(server.answer, direction))
    while mib := pipe.recv():
        tensor = torch.from_numpy(np.arange(mib * MIB // 8))
        for _ in range(REPEATS):
            manifest, sources = split({"tensor": tensor})
            ticket = server.assign(Assignment("site", "site", "task", "train", 0, True), TaskData(manifest, sources))
            pipe.send((ticket, manifest.pack(), _checksum(tensor)))
            pipe.send(_checksum(server.take_result("site", "task", pipe.recv())["tensor"]))
    cell.stop()


def _round_trip(cell: Cell, pipe: Connection, folder: Folder, buffers: Buffers) -> float:
    ticket, packed, checksum = pipe.recv()
    task = ClientTask(ticket, folder, buffers, Options(), lambda: False, _ignore)
    content, down = task.download(packed, cell_link(cell, "server", "down"))
    if _checksum(content["tensor"]) != checksum:
        raise RuntimeError("the download is wrong")
    content["tensor"] += 1
    buffers.start_keeping()
    manifest, sources = split(content)
    up = task.upload(manifest, sources, None, cell_link(cell, "server", "up"))
    pipe.send(manifest.pack())
    if pipe.recv() != _checksum(content["tensor"]):
        raise RuntimeError("the upload is wrong")
    return down.seconds + up.seconds


def main(sizes: tuple[int, ...] = (256, 2560, 4200)) -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://localhost:{listener.getsockname()[1]}"
    pipe, other_end = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as name:
        arguments = url, Path(name), other_end
        server = multiprocessing.get_context("spawn").Process(target=_server, args=arguments, daemon=True)
        server.start()
        cell = Cell("site", url, secure=False, credentials={})
        cell.start()
        while not cell.is_cell_connected("server"):
            time.sleep(0.1)
        folder, buffers, rates = Folder(Path(name) / "site"), Buffers(), {}
        for mib in sizes:
            pipe.send(mib)
            seconds = [_round_trip(cell, pipe, folder, buffers) for _ in range(REPEATS)]
            rates[mib] = 2 * mib / statistics.median(seconds[1:])
            print(
                f"{mib} MiB arrived intact both ways: {2 * mib / seconds[0]:.0f} MiB/s at first, then {rates[mib]:.0f}"
            )
        pipe.send(0)
        cell.stop()
        server.join(20)
    return not verdict("time per byte at 2.5 GiB over that at 256 MiB", rates[sizes[0]] / rates[sizes[1]], at_most=1.3)


if __name__ == "__main__":
    sys.exit(main())
