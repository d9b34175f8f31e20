"""How often the report names a faulty site or an honest one, and what its figures cost: python -m benchmarks.outliers

Each seed draws a job on the digits: 3 to 10 sites, how their data differ, an optimiser and a number of steps. One site
is faulty from one of the first eight rounds on, for one round or for all that follow.
"""

from __future__ import annotations

import random
import runpy
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from nvflare_tensor_stream.fold import mean as means
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.samples import Sampling
from nvflare_tensor_stream.reporting.outliers import LARGE, OPPOSED
from nvflare_tensor_stream.scratch.folder import Folder
from tests.ends import Federation, moved, random_model

from .convergence import Workload, federate
from .harness import main, measure, verdict
from .workload import Case

SEEDS, CODECS = range(1000, 1060), ("lossless", "compact")
FAULTS = {OPPOSED: -1, LARGE: 10}
ROUNDS, HONEST_ROUNDS = 9, 15
OPTIMIZERS = (
    partial(torch.optim.SGD, lr=0.1),
    partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    partial(torch.optim.Adam, lr=2e-3, fused=True),
)


@cache
def _digits() -> tuple[Tensor, Tensor]:
    task = runpy.run_path(str(Path(__file__).parents[1] / "jobs/digits/app/custom/digits_task.py"))
    return task["load_splits"]()[0][:]


def _shares(way: str, sites: int) -> list[tuple[Tensor, Tensor]]:
    """Returns each site's images and labels. The sites are alike, or differ in their labels, sizes or contrast."""
    images, labels = _digits()
    odds = torch.ones(10, sites)
    if way == "labels":
        odds = torch.distributions.Dirichlet(torch.full((sites,), 0.5)).sample((10,))
    elif way == "sizes":
        odds *= torch.logspace(0, -1.3, sites)  # the largest has twenty times the data of the smallest
    owners = torch.multinomial(odds[labels], 1).flatten()
    owners[: 8 * sites] = torch.arange(8 * sites) % sites
    shares = [(images[owners == site], labels[owners == site]) for site in range(sites)]
    if way == "contrast":
        return [(own * (0.6 + torch.rand(())) + 0.3 * torch.randn(64), named) for own, named in shares]
    return shares


def job(seed: int, rounds: int) -> Workload:
    draw = random.Random(seed)
    shares = _shares(("alike", "labels", "sizes", "contrast")[seed % 4], sites := 3 + seed // 4 % 8)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def loss(site: int) -> Tensor:
        images, labels = shares[site]
        batch = torch.randint(len(labels), (16,))
        return cross_entropy(model(images[batch]), labels[batch])

    counts, steps = [len(labels) for _, labels in shares], draw.choice((5, 10, 20))
    return Workload(model, draw.choice(OPTIMIZERS), loss, partial(loss, 0), sites, rounds, steps, counts=counts)


def is_named(seed: int, codec: str, kind: str) -> bool:
    """Tells whether the faulty site is named for its first faulty round, and no other site is."""
    draw = random.Random(-seed)
    faulty, first, lasts = draw.randrange(3 + seed // 4 % 8), draw.randrange(ROUNDS - 1), draw.random() < 0.5

    def scale(round: int, site: int) -> float:
        return FAULTS[kind] if site == faulty and (round == first or (lasts and round > first)) else 1

    found = federate(partial(job, seed, first + 2), codec, seed, scale).outliers
    named = {each.site for each in found} == {f"site-{faulty}"}
    return named and any((each.round, each.kind) == (first, kind) for each in found)


def faults() -> list[bool]:
    verdicts = []
    for codec in CODECS:
        for kind in FAULTS:
            missed = [seed for seed in SEEDS if not is_named(seed, codec, kind)]
            claim = f"{codec}, share of {len(SEEDS)} jobs in which the {kind} update is named (missed: {missed})"
            verdicts.append(verdict(claim, 1 - len(missed) / len(SEEDS), at_least=0.95))
    return verdicts


def honest() -> list[bool]:
    named = [
        seed for seed in SEEDS if federate(partial(job, seed, HONEST_ROUNDS), CODECS[seed // 32 % 2], seed).outliers
    ]
    return [verdict(f"jobs of {len(SEEDS)} honest ones in which a site is named {named}", len(named), at_most=0)]


def _sampling_seconds(codec: str, mib: int) -> float:
    """Returns how much longer the fold of two results takes with its samples than without."""
    model, seconds = random_model(count=49, size=(mib << 18) // 49), {True: [], False: []}
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as root:
        federation, sums = Federation(Path(root), codec=codec, chunk_bytes=1 << 20), Folder(Path(root, "sums"))
        model = means.Mean(model, sums).result(Output({}))
        tasks = [federation.fetch(site, model, audience="ab", packed=True) for site in "ab"]
        results = [task.submit(moved(task.model, seed, 0.001)) for seed, task in enumerate(tasks)]
        for is_sampled in [True, False] * 15:
            fold = means.Mean(model, sums, threads=1)
            for site, result in zip("ab", results, strict=True):
                fold.add(fold.check(result, lambda _: True, is_difference=False, weight=1), site)
            with mock.patch.object(means, "Sampling", Sampling if is_sampled else lambda *_: Sampling({}, [])):
                start = time.perf_counter()
                fold.result(Output({}))
                seconds[is_sampled].append(time.perf_counter() - start)
    return max(median(seconds[True]) - median(seconds[False]), 0)


def cost() -> list[bool]:
    """Times the figures inside the server, against a round on loopback with no training, which is the shortest."""
    verdicts = []
    for mib, rounds in ((11, 30), (256, 4)):
        for codec, disk in (("raw", False), ("lossless", True), ("compact", True)):
            result = measure(Case(codec, mib=mib, rounds=rounds, disk=disk, tracked=True))
            seconds = result.updates_seconds + (_sampling_seconds(codec, mib) if disk else 0)
            claim = f"{mib} MiB, {codec}, {'on disk' if disk else 'in memory'}, share of a round ({seconds:.4f} s)"
            verdicts.append(verdict(claim, seconds / result.seconds, at_most=0.03))
    return verdicts


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(__doc__, faults, honest, cost))
