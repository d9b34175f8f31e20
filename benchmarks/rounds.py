"""The reference workload, ours beside NVFlare's in one run: python -m benchmarks.rounds [PART ...]"""

import argparse
import sys
from functools import cache
from pathlib import Path

from .harness import Result, measure, verdict
from .plot import draw
from .workload import Case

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
    growth = run("raw", clients=8).server_mib / run("raw").server_mib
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
    early, late = run("mxfp4").distance, run("mxfp4", rounds=20).distance
    return [
        verdict("mxfp4, distance from exact after 4 rounds", early, at_most=0.075),
        verdict("mxfp4, that after 20 rounds over that after 4", late / early, at_most=1),
    ]


def frozen() -> list[bool]:
    plain, raw = (run(variant, clients=3, frozen=0.9) for variant in ("plain", "raw"))
    return [verdict("raw with 90% frozen, bytes over plain's", raw.mib / plain.mib, at_most=0.15)]


def plot(path: Path) -> None:
    draw(
        path,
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


PARTS = {part.__name__: part for part in (exact, clients, packed, drift, frozen)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--plot", type=Path, help="draw the README's plot there")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    met = [outcome for name in arguments.parts or PARTS for outcome in PARTS[name]()]
    if arguments.plot:
        plot(arguments.plot)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
