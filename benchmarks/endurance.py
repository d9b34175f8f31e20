"""A link that goes down, and a long job: python -m benchmarks.endurance [PART ...]"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time

import psutil

from nvflare_tensor_stream.journal import Transfer

from .harness import MIB, Run, anonymous_bytes, folder_bytes, main, measure, verdict
from .workload import Case, loopback_bytes

OUTAGE_SECONDS = 45
# What may be added between the early and the late rounds. One model kept a round would add over 4,000 MiB.
MOST_GROWTH = {"MiB of memory": 32, "threads": 4, "descriptors": 4, "MiB of disk": 32}


def outage() -> list[bool]:
    return [met for codec, share in (("raw", 1), ("mxfp4", 0.115)) for met in _outage(codec, share)]


def _outage(codec: str, share: float) -> list[bool]:
    """The link goes down a third of the way through the second round's downloads."""
    case, cuts = Case(codec, mib=128, rounds=2, mbit=round(400 * share**0.5)), []
    download_bytes = case.clients * case.mib * MIB * share

    def cut(run: Run) -> None:
        starts = run.marks("start")
        if len(starts) == 2 and not cuts:
            done = (loopback_bytes(run.process.pid) - starts[1]["bytes"]) / download_bytes
            if done > 1 / 3:
                run.in_namespace("ip link set lo down")
                cuts.append(done)
                time.sleep(OUTAGE_SECONDS)
                run.in_namespace("ip link set lo up")

    steady, broken = measure(case), measure(case, cut)
    return [
        verdict("share of the downloads done as the link went down", cuts[0], at_most=0.9),
        verdict("bytes of that round over those with no outage", broken.mib / steady.mib, at_most=1.1),
        verdict("distance from exact over that with no outage", broken.distance / steady.distance, at_most=1.001),
    ]


def soak() -> list[bool]:
    cases = (Case(codec, mib=32, rounds=200, disk=codec != "raw") for codec in ("raw", "mxfp4", "compact"))
    return [met for case in cases for met in _soak(case)]


def _soak(case: Case) -> list[bool]:
    """Compares the medians of rounds 20 to 59 and of the last 40."""
    samples: dict[tuple[str, str], list[tuple[int, float]]] = {}
    transfers: list[Transfer] = []

    def sample(run: Run) -> None:
        round = len(run.marks("start")) - 1
        if not (run.server and run.clients):
            return
        for site, pid in (("server", run.server), ("site-1", min(run.clients))):
            with contextlib.suppress(psutil.Error):
                process, stores = psutil.Process(pid), run.folder.glob(f"workspace/{site}/tensor_stream_s*")
                disk = sum(map(folder_bytes, stores))
                values = anonymous_bytes(pid) / MIB, process.num_threads(), process.num_fds(), disk / MIB
                for what, value in zip(MOST_GROWTH, values, strict=True):
                    samples.setdefault((site, what), []).append((round, value))
        if round >= case.rounds - 10:
            transfers[:] = run.transfers()

    measure(case, sample)
    verdicts = []
    if case.variant != "raw":
        early, late = (
            statistics.median(t.error for t in transfers if t.direction == "up" and first <= t.round < first + 40)
            for first in (20, case.rounds - 40)
        )
        verdicts.append(verdict(f"an upload's error from {early:.3f} to {late:.3f}, ratio", late / early, at_most=1.01))
    for (site, what), values in samples.items():
        early, late = (
            statistics.median(value for round, value in values if first <= round < first + 40)
            for first in (20, case.rounds - 40)
        )
        claim = f"{site}, {what} from {early:.0f} to {late:.0f}, growth"
        if (site, what) == ("site-1", "threads"):  # NVFlare keeps a timer's thread for a minute after each message
            print(f"{claim}: {late - early:.0f}")
        else:
            verdicts.append(verdict(claim, late - early, at_most=MOST_GROWTH[what]))
    return verdicts


if __name__ == "__main__":
    sys.exit(main(__doc__, outage, soak))
