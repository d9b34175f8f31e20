"""How the cost of a round grows with its size, between two real cells: python -m benchmarks.cells [PART ...]"""

from __future__ import annotations

import statistics
import sys

from .ends import Job, Round, run
from .harness import MIB, RUNS, main, verdict


def _median(job: Job, runs: int = RUNS) -> Round:
    """Of the runs' medians of the rounds after the first."""

    def middle(rounds: list[Round]) -> Round:
        return Round(*map(statistics.median, zip(*rounds, strict=True)))

    result = middle([middle(run(job)[1:]) for _ in range(runs)])
    print(f"{job}: {result}", flush=True)
    return result


def size() -> list[bool]:
    """One exact tensor, down and back. The last is over 4 GiB."""
    rates = {}
    for mib in (256, 2560, 4200):
        rates[mib] = 2 * mib / _median(Job("raw", 1, mib * MIB // 4), runs=1).transfer_seconds
        print(f"{mib} MiB arrived intact both ways, at {rates[mib]:.0f} MiB/s")
    return [verdict("time per byte at 2.5 GiB over that at 256 MiB", rates[256] / rates[2560], at_most=1.3)]


def sites() -> list[bool]:
    few, many = (_median(Job("mxfp4", 16, 8 * MIB // 4, sites=count, disk=True)) for count in (2, 32))
    each = (many.server_cpu - few.server_cpu) / 30 * 1024 / 128
    return [verdict("server CPU seconds for each further site and GiB", each, at_most=1)]


def tensors() -> list[bool]:
    """Each has 1,024 values, which is the fewest that are quantised."""
    costs = {}
    for count in (10_000, 100_000):
        result = _median(Job("mxfp4", count, 1024, rounds=3, disk=True))
        costs[count] = {"server": 1000 * result.server_cpu / count, "client": 1000 * result.client_cpu / count}
    return [
        verdict(f"{end} CPU ms for each of {count:,} tensors", cost, at_most=0.3)
        for count in costs
        for end, cost in costs[count].items()
    ] + [
        verdict(f"{end} CPU for each of 100,000 over each of 10,000", cost / costs[10_000][end], at_most=1)
        for end, cost in costs[100_000].items()
    ]


if __name__ == "__main__":
    sys.exit(main(__doc__, size, sites, tensors))
