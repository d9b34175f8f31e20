"""The server with its model on disk: python -m benchmarks.large [PART ...]. It takes 64 GiB of disk."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nvflare_tensor_stream.planning.costs import PlannedJob, costs
from nvflare_tensor_stream.planning.sizes import typical_model

from .harness import MIB, Run, folder_bytes, main, measure, verdict
from .workload import Case

MOST_SERVER_MIB = {"raw": 500, "mxfp4": 500}


def most_disk(case: Case) -> tuple[float, float]:
    """The server's and a client's, in models, as `plan` gives them."""
    job = PlannedJob(typical_model(case.mib * MIB // 4, "float32"), case.clients, case.rounds, math.inf)
    planned = costs(job, case.variant)
    return planned.server_disk_bytes / MIB / case.mib, planned.site_disk_bytes / MIB / case.mib


def footprint(case: Case) -> list[bool]:
    peaks = {"server": 0.0, "site-1": 0.0}

    def watch(run: Run) -> None:
        for site, peak in peaks.items():
            peaks[site] = max(peak, folder_bytes(run.folder / "workspace" / site) / MIB)

    result = measure(case, watch)
    verdicts = [verdict("server MiB", result.server_mib, at_most=MOST_SERVER_MIB[case.variant])]
    for (site, peak), most in zip(peaks.items(), most_disk(case), strict=True):
        verdicts.append(verdict(f"{site}'s disk of {peak:.0f} MiB over the plan's", peak / case.mib / most, at_most=1))
    return verdicts


def many() -> list[bool]:
    return [met for codec in MOST_SERVER_MIB for met in footprint(Case(codec, 256, clients=8, rounds=3, disk=True))]


def huge() -> list[bool]:
    return [met for codec in MOST_SERVER_MIB for met in footprint(Case(codec, 4096, rounds=2, disk=True))]


def adam() -> list[bool]:
    result = measure(Case("raw", 4096, rounds=2, disk=True, optimizer="adam"))
    return [
        verdict("server MiB with Adam", result.server_mib, at_most=500),
        verdict("distance from torch.optim's", result.distance, at_most=0.01),
    ]


def limited() -> list[bool]:
    """The limit counts the server's page cache too. Clients start inside it, and are moved out at once."""
    case, limit_mib = Case("mxfp4", 2048, rounds=2, disk=True), 1024
    with _cgroup(limit_mib * MIB) as (group, outside, peak):
        inside: list[bool] = []

        def watch(run: Run) -> None:
            members = set(map(int, (group / "cgroup.procs").read_text().split()))
            with contextlib.suppress(ProcessLookupError):
                if not members and not run.server:
                    (group / "cgroup.procs").write_text(str(run.process.pid))
                for pid in members & run.clients:
                    (outside / "cgroup.procs").write_text(str(pid))
            if len(run.marks("start")) > len(run.marks("saved")):
                inside.append(run.server in members)

        result = measure(case, watch)
        used = int(peak.read_text()) / MIB
    return [
        verdict("share of the rounds that the server spent in the cgroup", sum(inside) / len(inside), at_least=1),
        verdict(f"the cgroup's peak over its limit of {limit_mib} MiB", used / limit_mib, at_least=0.99),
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
    sys.exit(main(__doc__, many, limited, huge, adam))
