"""The server with its model on disk: python -m benchmarks.large [PART ...]. It takes 70 GiB of disk."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from .harness import MIB, Run, folder_bytes, main, measure, verdict
from .workload import Case

MOST_SERVER_MIB = {"raw": 800, "mxfp4": 1000}


def most_disk(case: Case) -> tuple[float, float]:
    """The formulas of docs/large-models.md, for fp32: the server's and a client's, in MiB."""
    spare = psutil.virtual_memory().total / MIB / 8
    if case.variant == "raw":
        return (4 + case.clients) * case.mib + 2 * spare, case.mib + spare
    return (6.14 + case.clients) * case.mib + 2 * spare, 3.14 * case.mib + spare


def footprint(case: Case) -> list[bool]:
    peaks = {"server": 0.0, "site-1": 0.0}

    def watch(run: Run) -> None:
        for site, peak in peaks.items():
            peaks[site] = max(peak, folder_bytes(run.folder / "workspace" / site) / MIB)

    result = measure(case, watch)
    verdicts = [verdict("server MiB", result.server_mib, at_most=MOST_SERVER_MIB[case.variant])]
    for (site, peak), most in zip(peaks.items(), most_disk(case), strict=True):
        verdicts.append(verdict(f"{site}'s disk, in models", peak / case.mib, at_most=round(most / case.mib, 2)))
    return verdicts


def many() -> list[bool]:
    return [met for codec in MOST_SERVER_MIB for met in footprint(Case(codec, 256, clients=8, rounds=3, disk=True))]


def huge() -> list[bool]:
    return [met for codec in MOST_SERVER_MIB for met in footprint(Case(codec, 4096, rounds=3, disk=True))]


def speed() -> list[bool]:
    stock, disk = (measure(Case("raw", rounds=6, disk=on_disk)) for on_disk in (False, True))
    return [
        verdict("a round on disk over a stock one", disk.seconds / stock.seconds, at_most=1),
        verdict("the same with aggregation and saving", disk.whole_seconds / stock.whole_seconds, at_most=1),
        verdict("distance from exact over the stock aggregator's", disk.distance / stock.distance, at_most=1),
    ]


def limited() -> list[bool]:
    """The limit counts the server's page cache too. Clients are its children, and are moved out as they start."""
    case, limit_mib = Case("mxfp4", 2048, rounds=2, disk=True), 1024
    with _cgroup(limit_mib * MIB) as (group, outside, peak):
        moved: set[int] = set()

        def watch(run: Run) -> None:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                for process in [run.process, *run.process.children(recursive=True)]:
                    if process.pid not in moved:
                        home = group if process is run.process else outside
                        (home / "cgroup.procs").write_text(str(process.pid))
                        moved.add(process.pid)

        result = measure(case, watch)
        used = int(peak.read_text()) / MIB
    return [
        verdict(f"the cgroup's peak MiB with a model of {case.mib}", used, at_most=limit_mib),
        verdict("distance from exact", result.distance, at_most=0.1),
    ]


@contextlib.contextmanager
def _cgroup(limit: int) -> Iterator[tuple[Path, Path, Path]]:
    """A new memory cgroup, this process's own, and the file that has the new one's peak. It needs root."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        outside = parent = Path(f"/sys/fs/cgroup/memory{own['memory']}")
        names = "memory.limit_in_bytes", "memory.max_usage_in_bytes"
    else:
        outside, parent = Path(f"/sys/fs/cgroup{own['']}"), Path("/sys/fs/cgroup")
        names = "memory.max", "memory.peak"
    group = parent / f"tensor-stream-{os.getpid()}"
    group.mkdir()
    try:
        (group / names[0]).write_text(str(limit))
        yield group, outside, group / names[1]
    finally:
        group.rmdir()


if __name__ == "__main__":
    sys.exit(main(__doc__, speed, many, limited, huge))
