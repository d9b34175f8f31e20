"""Runs a job in the simulator, in a network namespace of its own, and watches it from outside."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

import psutil

from nvflare_tensor_stream.flare.job.folders import STORE
from nvflare_tensor_stream.journal import JOURNAL_NAME, Transfer, parse_record

from .workload import Case, distance_from_exact, export

MIB = 1 << 20
RUNS = 3  # a time is the median of this many
_SAMPLE_SECONDS = 0.02


@dataclass
class Run:
    """A simulation under way."""

    folder: Path
    process: psutil.Popen
    server: int | None = None
    clients: set[int] = field(default_factory=set)
    trainers: dict[int, set[int]] = field(default_factory=dict)  # the processes that each client has started
    peaks: dict[int, int] = field(default_factory=dict)
    site_peak: int = 0  # of any one client and its trainer, at one moment
    client_folder_peak: int = 0  # the most bytes seen in any one client's working folder

    def marks(self, kind: str) -> list[dict]:
        path = self.folder / "marks.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [mark for mark in map(json.loads, lines) if mark["mark"] == kind]

    def transfers(self) -> list[Transfer]:
        lines = [
            line for path in self.folder.glob(f"*/server/*/{JOURNAL_NAME}") for line in path.read_text().splitlines()
        ]
        return [record for record in map(parse_record, lines) if isinstance(record, Transfer)]

    def in_namespace(self, command: str) -> str:
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        entering = ["nsenter", "-t", str(self.process.pid), *user, "--net"]
        return subprocess.run([*entering, *shlex.split(command)], check=True, stdout=subprocess.PIPE, text=True).stdout

    def shape_link(self, mbit: int) -> None:
        """Gives the server's connections this rate in each direction. Other sockets, such as a trainer's, stay fast."""
        sockets = [line for line in self.in_namespace("ss -ltnpH").splitlines() if f"pid={self.server}," in line]
        if not sockets:
            raise RuntimeError("the server listens on no port, so there is no link to shape")
        self.in_namespace("tc qdisc add dev lo root handle 1: htb")
        for number, end in enumerate(("sport", "dport"), 1):
            rate = f"rate {mbit}mbit burst 256kb cburst 256kb quantum 65536"
            self.in_namespace(f"tc class add dev lo parent 1: classid 1:{number} htb {rate}")
            for port in (line.split()[3].rpartition(":")[2] for line in sockets):
                match = f"protocol ip prio 1 u32 match ip {end} {port} 0xffff"
                self.in_namespace(f"tc filter add dev lo parent 1: {match} flowid 1:{number}")


@dataclass(frozen=True)
class Result:
    """Medians of the rounds after the first."""

    seconds: float  # from a round's start to the next one's
    mib: float
    server_mib: float
    client_mib: float  # its job process
    site_mib: float  # that and its trainer's
    server_cpu: float  # seconds
    client_cpu: float
    server_written: float  # in models, by /proc/PID/io
    client_written: float
    client_kept: float  # in models: the peak of a client's working folder, over the whole run
    distance: float
    later_share: float  # of the tensors' bytes, over all the rounds that are no site's first
    reported_mib: float  # the bytes in our journal
    updates_seconds: float  # spent on comparing the sites' updates: the mean of all rounds

    def __str__(self) -> str:
        return (
            f"{self.seconds:.2f} s and {self.mib:.1f} MiB a round, {self.distance:.2e} from exact; "
            f"server {self.server_mib:.0f} MiB, {self.server_cpu:.2f} CPU s, {self.server_written:.2f} models written; "
            f"client {self.client_mib:.0f} MiB, {self.site_mib:.0f} with its trainer, {self.client_cpu:.2f} CPU s, "
            f"{self.client_written:.2f} models written, {self.client_kept:.2f} kept"
        )


def anonymous_bytes(pid: int) -> int:
    """With shared memory, which the kernel cannot take back either."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(int(status.partition(label)[2].split()[0]) for label in ("RssAnon:", "RssShmem:")) * 1024
    return 0


def folder_bytes(folder: Path) -> int:
    """A file that has two names counts once."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def measure(case: Case, watch: Callable[[Run], None] | None = None) -> Result:
    """`watch` is called a few times a second."""
    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as name:
        folder = Path(name)
        run = simulate(export(case, folder), folder, case.clients, case.mbit, case.environment, watch)
        starts, gathered, saved = (run.marks(kind) for kind in ("start", "gathered", "saved"))
        if len(saved) != case.rounds:
            raise RuntimeError(f"{case} finished {len(saved)} rounds:\n{(folder / 'log.txt').read_text()[-4000:]}")
        if not all(mark["offloaded"] for mark in run.marks("result")):
            raise RuntimeError("disk offload did not take effect, so this is not the tuned baseline")

        ends = [*starts[1:], *run.marks("end")]

        def median(key: str, since: list[dict] = starts, until: list[dict] = ends) -> float:
            spans = [end[key] - start[key] for start, end in zip(since, until, strict=True)]
            return statistics.median(spans[1:] or spans)

        transfers = run.transfers()
        reported = [sum(t.wire_bytes for t in transfers if t.round == round) for round in range(case.rounds)]
        sites = [{t.site for t in transfers if t.round == round} for round in range(case.rounds)]
        later = [n for n in range(1, case.rounds) if sites[n] <= set().union(*sites[:n])]
        later_mib = sum(ends[n]["bytes"] - starts[n]["bytes"] for n in later) / MIB
        result = Result(
            seconds=median("time"),
            mib=median("bytes") / MIB,
            server_mib=run.peaks[run.server] / MIB,
            client_mib=max(run.peaks[pid] for pid in run.clients) / MIB,
            site_mib=run.site_peak / MIB,
            server_cpu=median("server_cpu"),
            client_cpu=median("client_cpu"),
            server_written=median("server_written") / MIB / case.model_mib,
            client_written=median("client_written") / MIB / case.model_mib,
            client_kept=run.client_folder_peak / MIB / case.model_mib,
            distance=distance_from_exact(case, folder / "workspace", sites),
            later_share=later_mib / (2 * (case.sampled or case.clients) * case.model_mib * len(later) or 1),
            reported_mib=statistics.median(reported[1:] or reported) / MIB,
            updates_seconds=sum(mark["seconds"] for mark in run.marks("updates")) / case.rounds,
        )
    rounds = [f"{end['time'] - start['time']:.1f}" for start, end in zip(starts, ends, strict=True)]
    print(
        f"{case}: {result}\n  rounds of {', '.join(rounds[:8])} s, "
        f"{median('time', gathered, saved):.2f} s of each in aggregating and saving",
        flush=True,
    )
    return result


def median_of(results: Sequence[Result]) -> Result:
    return Result(*map(statistics.median, zip(*map(astuple, results), strict=True)))


def rate(work: Callable[[], object], nbytes: int, repeats: int) -> float:
    """GB/s of unpacked data: the median of several runs, after one that compiles and touches the pages."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return nbytes / statistics.median(seconds[1:]) / 1e9


def verdict(claim: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = value >= at_least if at_least is not None else value <= at_most
    goal = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"{'met   ' if met else 'MISSED'} {claim}: {value:.4g} ({goal})", flush=True)
    return met


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def main(
    description: str,
    *parts: Callable[[], list[bool]],
    flags: argparse.ArgumentParser | None = None,
    settings: argparse.Namespace | None = None,
) -> int:
    """Runs the parts that the command line names, or all. The exit status says whether every goal was met.

    A command's own `flags` are parsed into its `settings` before any part runs.
    """
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, parents=[flags] if flags else [])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(by_name)}; all by default")
    names = parser.parse_args(namespace=settings).parts or by_name
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(by_name)}")
    print(f"{processor_name()}, {os.cpu_count()} cores", flush=True)
    verdicts = [met for name in names for met in by_name[name]()]
    return int(not all(verdicts))


def simulate(
    job: Path,
    folder: Path,
    clients: int = 2,
    mbit: int = 0,
    variables: dict[str, str] | None = None,
    watch: Callable[[Run], None] | None = None,
) -> Run:
    """The link is shaped, and the server's memory is watched, only in a job that has a `Probe`."""
    os.sync()  # so that no run pays for writing out the one before
    simulator = [sys.executable, "-m", "nvflare.private.fed.app.simulator.simulator", str(job)]
    simulator += ["-w", str(folder / "workspace"), "-n", str(clients), "-t", str(clients)]
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    with (folder / "log.txt").open("w") as log:
        command = [*unshare, "sh", "-c", f"ip link set lo up && exec {shlex.join(simulator)}"]
        process = psutil.Popen(command, stdout=log, stderr=log, cwd=folder, env={**environment, **(variables or {})})
    try:
        _follow(run := Run(folder, process), mbit, watch)
        return run
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in [*process.children(recursive=True), process]:
                child.kill()


def _follow(run: Run, mbit: int, watch: Callable[[Run], None] | None) -> None:
    for tick in itertools.count():
        if run.process.poll() is not None:
            return
        if tick % 10 == 0:
            if not run.server:
                run.server = next((mark["pid"] for mark in run.marks("server")), None)
                if run.server and mbit:
                    run.shape_link(mbit)
            if not run.marks("gathered"):
                with contextlib.suppress(psutil.Error):
                    children = run.process.children(recursive=True)
                    workers = [child for child in children if "simulator_worker" in " ".join(child.cmdline())]
                    # A trainer has its site's command line for a moment after it is forked.
                    run.clients |= {worker.pid for worker in workers if worker.parent() not in workers}
                    run.trainers = {pid: {each.pid for each in psutil.Process(pid).children()} for pid in run.clients}
            if watch:
                watch(run)
        if tick % 5 == 0:
            folders = run.folder.glob(f"workspace/site-*/{STORE}-*/")
            run.client_folder_peak = max([run.client_folder_peak, *map(folder_bytes, folders)])
        for pid in filter(None, (run.server, *run.clients)):
            run.peaks[pid] = max(run.peaks.get(pid, 0), nbytes := anonymous_bytes(pid))
            if pid != run.server:
                run.site_peak = max(run.site_peak, nbytes + sum(map(anonymous_bytes, run.trainers.get(pid, ()))))
        time.sleep(_SAMPLE_SECONDS)
