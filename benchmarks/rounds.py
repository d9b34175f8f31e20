"""The reference workload, ours beside NVFlare's in one run: python -m benchmarks.rounds [PART ...]"""

import sys
from functools import cache
from pathlib import Path

from .harness import Result, main, measure, verdict
from .plot import draw
from .workload import Case

PLOT = Path("workspace/benchmark.png")
GIGABIT = 1000
TENSOR_MIB = 4 * Case.mib  # down to two clients and back


@cache
def run(variant: str, **changes: float) -> Result:
    return measure(Case(variant, **changes))


def exact() -> list[bool]:
    _, tuned, streamers, raw = map(run, ("plain", "tuned", "streamers", "raw"))
    return [
        verdict("raw, times as fast as tuned", tuned.seconds / raw.seconds, at_least=1.6),
        verdict("raw, times as fast as NVFlare's streamers", streamers.seconds / raw.seconds, at_least=4.5),
        verdict("raw, bytes over the tensors'", raw.mib / TENSOR_MIB, at_most=1.01),
        verdict("raw, server memory over tuned's", raw.server_mib / tuned.server_mib, at_most=0.95),
        verdict("raw, client memory over tuned's", raw.client_mib / tuned.client_mib, at_most=0.75),
        verdict("raw, reported bytes off the kernel's by", abs(raw.reported_mib / raw.mib - 1), at_most=0.02),
    ]


def clients() -> list[bool]:
    growth = run("raw", clients=8, rounds=3).server_mib / run("raw").server_mib
    return [verdict("raw, server memory with 8 clients over that with 2", growth, at_most=1.15)]


def packed() -> list[bool]:
    mx, raw = run("mxfp4"), run("raw")
    tuned, half, slow = (run(variant, mbit=GIGABIT) for variant in ("tuned", "float16", "mxfp4"))
    return [
        verdict("mxfp4, bytes over plain's", mx.mib / run("plain").mib, at_most=0.136),
        verdict("mxfp4 at 1 Gbit/s, times as fast as tuned", tuned.seconds / slow.seconds, at_least=3.5),
        verdict("mxfp4 at 1 Gbit/s, times as fast as float16", half.seconds / slow.seconds, at_least=2),
        verdict("mxfp4, server MiB more than raw", mx.server_mib - raw.server_mib, at_most=200),
        verdict("mxfp4, client MiB more than raw", mx.client_mib - raw.client_mib, at_most=200),
        verdict("mxfp4, reported bytes off the kernel's by", abs(mx.reported_mib / mx.mib - 1), at_most=0.02),
    ]


def drift() -> list[bool]:
    early, late = (run("mxfp4", rounds=rounds).distance for rounds in (4, 20))
    return [
        verdict("mxfp4, distance from exact after 4 rounds", early, at_most=0.075),
        verdict("mxfp4, that after 20 rounds over that after 4", late / early, at_most=1),
    ]


def frozen() -> list[bool]:
    plain, raw = (run(variant, clients=3, frozen=0.9, rounds=3) for variant in ("plain", "raw"))
    return [verdict("raw with 90% frozen, bytes over plain's", raw.mib / plain.mib, at_most=0.15)]


def reporting() -> list[bool]:
    """The time is taken inside the server: it is far less than one round differs from the next."""
    result = run("raw", tracked=True)
    return [
        verdict("raw, share of a round spent on reporting", result.reporting_seconds / result.seconds, at_most=0.02)
    ]


def plot() -> list[bool]:
    draw(
        PLOT,
        {
            "Seconds a round, loopback": {v: run(v).seconds for v in ("streamers", "plain", "tuned", "raw", "mxfp4")},
            "Seconds a round, 1 Gbit/s": {v: run(v, mbit=GIGABIT).seconds for v in ("tuned", "float16", "mxfp4")},
            "MiB sent a round": {v: run(v).mib for v in ("streamers", "plain", "tuned", "raw", "mxfp4")},
            "Server memory, MiB": {
                **{v: run(v).server_mib for v in ("streamers", "plain", "tuned", "raw")},
                "disk": run("mxfp4", disk=True).server_mib,
            },
        },
    )
    print(f"drew {PLOT}")
    return []


if __name__ == "__main__":
    sys.exit(main(__doc__, exact, packed, clients, drift, frozen, reporting, plot))
