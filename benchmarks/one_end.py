"""Each end alone, on one core and on two: python -m benchmarks.one_end [PART ...]

A real server and site play rounds of the reference model. Two more sites go through the same rounds against a
recording of the server, so the time that is measured is theirs alone: with their files, hashes and messages.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from nvflare_tensor_stream.flare.messages.payload import join, join_result, split
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.transfer.client.client import Client, ClientTask
from nvflare_tensor_stream.transfer.client.upload import Outgoing
from nvflare_tensor_stream.transfer.server.server import Server
from nvflare_tensor_stream.transfer.server.sources import Assignment, TaskData
from nvflare_tensor_stream.wire import calls

from .harness import MIB, main, rate, verdict
from .workload import Case, noise

ROUNDS, CORES = 8, (1, 2)
WORKS = ("upload", "download", "fold")


class Recording:
    """Answers a site as the server did, at next to no cost."""

    def __init__(self) -> None:
        self._chunks: dict[int, bytes] = {}

    def through(self, server: Server, request: bytearray, _: float) -> bytearray:
        response, reply = calls.parse_response(answer := server.answer(calls.DOWN, "a", request))
        if isinstance(reply, calls.Chunk):
            self._chunks[response.number] = reply.data[0]
        return answer

    def player(self) -> Any:
        chunks = [chunk for _, chunk in sorted(self._chunks.items()) if chunk]

        def send(packed: bytearray, _: float) -> bytearray:
            request, call = calls.parse_request(packed)
            reply: calls.Reply = calls.Taken() if isinstance(call, calls.Push) else calls.Verdict([], [], 0.0)
            if isinstance(call, calls.Pull):
                reply = calls.Chunk(request.number >= len(chunks) - 1, chunks[request.number :][:1])
            return calls.pack(calls.Response(request.serial, request.number, 0), reply)

        return send


@contextlib.contextmanager
def timed(cores: int, seconds: list[float]) -> Iterator[None]:
    def confine(cpus: list[int]) -> None:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)

    os.sync()
    confine((usable := sorted(os.sched_getaffinity(0)))[:cores])
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)
    confine(usable)


def step_of(name: str, shape: tuple[int, int], rank: int) -> torch.Tensor:
    """Noise, and `rank` directions that all rows share."""
    weights = noise.initial(f"weights {name}", (shape[0], rank)) / torch.arange(1, rank + 1) ** 0.7
    return 0.05 * (noise.initial(f"step {name}", shape) + 50 * weights @ noise.initial(name, (rank, shape[1])))


@cache
def measure(codec: str, rank: int = 0) -> dict[tuple[str, int], float]:
    """GB/s of the model's fp32, for each work and number of cores: the median of the rounds after the second."""
    torch.set_num_threads(1)
    shapes, options, seconds = noise.shapes(Case.mib), Options(codec=codec), defaultdict(list)
    steps = {name: step_of(name, shape, rank) for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as name:
        root = Path(name)
        server, sums = Server(Folder(root / "server"), options, _ignore, _ignore), Folder(root / "sums")
        real = Client(Folder(root / "a"), options)
        sites = {cores: Client(Folder(root / str(cores)), replace(options, threads=cores)) for cores in CORES}
        model = Mean({name: noise.initial(name, shape) for name, shape in shapes.items()}, sums).result(Output(None))
        for round in range(ROUNDS):
            manifest, tensors = split({"DXO": {"data": model}})
            task = Assignment("a", "a", "task", "train", round, training=True, packed=True)
            ticket = server.assign(task, TaskData(manifest, tensors, True), options.chunk_bytes)
            opened, recording = real.open(ticket, bool, _ignore), Recording()
            trained = _trained(manifest, opened.download(manifest, partial(recording.through, server))[0], steps, real)
            opened.upload(trained, lambda request, _: server.answer(calls.UP, "a", request))
            result = join_result(server.take_result("a", "task", trained.manifest.pack()))["DXO"]["data"]
            del trained
            for cores, site in sites.items():
                _play(site, site.open(ticket, bool, _ignore), manifest, recording.player(), steps, seconds)
                mean = Mean(model, sums, threads=cores)
                for _ in range(2):  # as two sites' results
                    mean.add(mean.check(result, lambda _: True, is_difference=False, weight=1))
                folded = None
                with timed(cores, seconds["fold", cores]):
                    folded = mean.result(Output(None))  # a checkpoint would wait for the disk
            model = folded
    rates = {key: Case.mib * MIB / statistics.median(times[2:]) / 1e9 for key, times in seconds.items()}
    figures = (f"{work} {rates[work, 1]:.2f} and {rates[work, 2]:.2f}" for work in WORKS)
    print(f"{codec}, updates of rank {rank}, GB/s on one core and on two:", "; ".join(figures), flush=True)
    return rates


def _play(site: Client, task: ClientTask, manifest: Any, send: Any, steps: Any, seconds: Any) -> None:
    with timed(site.options.threads, seconds["download", site.options.threads]):
        tensors, _ = task.download(manifest, send)
    trained = _trained(manifest, tensors, steps, site)
    with timed(site.options.threads, seconds["upload", site.options.threads]):
        task.upload(trained, send)


def _trained(manifest: Any, tensors: list[Any], steps: dict[str, torch.Tensor], site: Client) -> Outgoing:
    content = join(manifest, enumerate(tensors))
    for name, tensor in content["DXO"]["data"].items():
        tensor += steps[name]
    site.buffers.start_keeping()
    return Outgoing(*split(content), "WEIGHTS")


def _ignore(*_: object) -> None:
    pass


def _scaling(codec: str) -> list[bool]:
    rates = measure(codec)
    return [
        verdict(f"{codec}, {work}, times as fast on two cores", rates[work, 2] / rates[work, 1], at_least=1.7)
        for work in WORKS
    ]


def mxfp4() -> list[bool]:
    return _scaling("mxfp4")


def compact() -> list[bool]:
    return _scaling("compact")


def upload() -> list[bool]:
    """On noise, which takes the most bits, and on updates that take all of the low-rank part."""
    source = np.ones(Case.mib * MIB, np.uint8)
    memcpy = rate(partial(np.copyto, np.ones_like(source), source), source.nbytes, 7)
    print(f"memcpy: {memcpy:.1f} GB/s")
    least = min(0.7, round(0.09 * memcpy, 2))
    rates = {"noise": measure("compact"), "low-rank updates": measure("compact", 40)}
    return [verdict(f"compact, GB/s up on one core, {on}", at["upload", 1], at_least=least) for on, at in rates.items()]


if __name__ == "__main__":
    sys.exit(main(__doc__, mxfp4, compact, upload))
