"""A server end in one process and any number of client ends in another, joined by two real cells.

There is no workflow and no trainer, so the time that is measured is the product's and the cells'. Python's
collector is run as `ContextCleaner` runs it.
"""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.utils import fobs

from nvflare_tensor_stream.checkpoint.files import write_checkpoint
from nvflare_tensor_stream.flare.messages.cell import cell_link, serve
from nvflare_tensor_stream.flare.messages.payload import join, join_result, split
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.system import collector
from nvflare_tensor_stream.transfer.client.client import Client
from nvflare_tensor_stream.transfer.client.upload import Outgoing
from nvflare_tensor_stream.transfer.server.server import Server
from nvflare_tensor_stream.transfer.server.sources import Assignment, TaskData
from nvflare_tensor_stream.wire.manifest import Manifest

from .workload import noise


@dataclass(frozen=True)
class Job:
    codec: str
    tensors: int
    values: int  # in each tensor
    sites: int = 1
    rounds: int = 4
    disk: bool = False  # results are folded and saved as by the disk classes; otherwise the last one is the next model

    @property
    def names(self) -> list[str]:
        return [f"site-{number}" for number in range(self.sites)]

    def model(self) -> dict[str, torch.Tensor]:
        return {f"w{index}": noise.initial(f"w{index}", (self.values,)) for index in range(self.tensors)}


class Round(NamedTuple):
    transfer_seconds: float  # the mean of the sites' download and upload together
    server_cpu: float  # seconds, aggregation and saving included
    client_cpu: float  # the mean of the sites, without training


class _Stopwatch:
    """The CPU seconds of this process, on all its threads, but for those spent in `paused`."""

    def __init__(self) -> None:
        self._start = time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self._start += time.process_time() - start


def run(job: Job) -> list[Round]:
    """Raises if an exact model arrives changed, or a lossy job ends far from the exact result."""
    context = multiprocessing.get_context("spawn")  # a cell's name can be used only once in a process
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://localhost:{listener.getsockname()[1]}"
    (to_server, to_clients), (results, to_us) = context.Pipe(), context.Pipe()
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as folder:
        ends = [
            context.Process(target=_server, args=(job, url, Path(folder), to_clients)),
            context.Process(target=_clients, args=(job, url, Path(folder), to_server, to_us)),
        ]
        try:
            for end in ends:
                end.start()
            while not results.poll(0.2):
                if any(end.exitcode is not None for end in ends):
                    raise RuntimeError(f"an end of {job} failed")
            return results.recv()
        finally:
            for end in ends:
                end.kill()
                end.join()


def _server(job: Job, url: str, folder: Path, pipe: Connection) -> None:
    server, cell = Server(Folder(folder / "server"), Options(codec=job.codec), _ignore, _ignore), _cell("server", url)
    for direction in ("down", "up"):
        serve(cell, direction, partial(server.answer, direction))
    model: Any = job.model()
    sums = Folder(folder / "sums")
    for round in range(job.rounds):
        clock, notes, sent = _Stopwatch(), {}, model
        mean = Mean(sent, sums) if job.disk else None
        for site in job.names:
            manifest, tensors = split({"DXO": {"data": sent}})
            task = Assignment(site, "sites", "task", "train", round, training=True, packed=job.disk)
            ticket = server.assign(task, TaskData(manifest, tensors, True, job.names, (), notes), Options.chunk_bytes)
            with clock.paused():
                checksum = _checksum(job, sent)
            pipe.send((ticket, fobs.dumps(manifest.pack()), checksum))
            packed, checksum = pipe.recv()
            model = join_result(server.take_result(site, "task", fobs.loads(packed)))["DXO"]["data"]
            with clock.paused():
                _expect(_checksum(job, model) == checksum, "the upload")
            if mean:
                mean.add(mean.check(model, lambda _: True, is_difference=False, weight=1))
        if mean:
            model = mean.result(Output({}))
            write_checkpoint(folder / "model.safetensors", model, {})
        del manifest, tensors, sent, mean
        collector.collect()
        pipe.send(clock.seconds)
    pipe.send(job.codec == "raw" or _distance(job, model) < 0.1)
    pipe.recv()


def _clients(job: Job, url: str, folder: Path, pipe: Connection, results: Connection) -> None:
    options, cell = Options(codec=job.codec), _cell("sites", url)
    while not cell.is_cell_connected("server"):
        time.sleep(0.1)
    clients, rounds = {site: Client(Folder(folder / site), options) for site in job.names}, []
    for client in clients.values():
        client.buffers = clients[job.names[0]].buffers  # they take turns, so one model's memory serves all
    for round in range(job.rounds):
        clock = _Stopwatch()
        seconds = [_task(job, clients[site], f"{site} {round}", cell, pipe, clock) for site in job.names]
        collector.collect()
        rounds.append(Round(sum(seconds) / job.sites, pipe.recv(), clock.seconds / job.sites))
    _expect(pipe.recv(), "the final model")
    results.send(rounds)
    results.recv()


def _task(job: Job, client: Client, seed: str, cell: Cell, pipe: Connection, clock: _Stopwatch) -> float:
    ticket, packed, checksum = pipe.recv()
    task, manifest = client.open(ticket, lambda: False, _ignore), Manifest.parse(fobs.loads(packed), client.options)
    tensors, down = task.download(manifest, cell_link(cell, "server", "down"))
    content = join(manifest, enumerate(tensors))
    with clock.paused():
        _expect(_checksum(job, content["DXO"]["data"]) == checksum, "the download")
        _train(content["DXO"]["data"], seed, 1)
        checksum = _checksum(job, content["DXO"]["data"])
    client.buffers.start_keeping()
    manifest, sources = split(content)
    up = task.upload(Outgoing(manifest, sources, "WEIGHTS"), cell_link(cell, "server", "up"))
    pipe.send((fobs.dumps(manifest.pack()), checksum))
    return down.seconds + up.seconds


def _train(model: dict[str, torch.Tensor], seed: str, scale: float) -> None:
    for name, tensor in model.items():
        noise.add_noise(tensor, name, seed, 0, scale)


def _distance(job: Job, model: dict[str, torch.Tensor]) -> float:
    """From exact FedAvg, over the distance trained."""
    start, exact = job.model(), job.model()
    for seed in (f"{site} {round}" for site in job.names for round in range(job.rounds)):
        _train(exact, seed, 1 / job.sites)
    wrong, moved = (sum(float((exact[name] - to[name]).square().sum()) for name in exact) for to in (model, start))
    return math.sqrt(wrong / moved)


def _checksum(job: Job, model: dict[str, torch.Tensor]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(tensor.numpy()) for tensor in model.values()] if job.codec == "raw" else []


def _cell(name: str, url: str) -> Cell:
    torch.set_num_threads(1)
    cell = Cell(name, url, secure=False, credentials={})
    cell.start()
    gc.freeze()
    return cell


def _expect(right: bool, what: str) -> None:
    if not right:
        raise RuntimeError(f"{what} is wrong")


def _ignore(*_: object) -> None:
    pass
