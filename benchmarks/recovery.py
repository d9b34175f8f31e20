"""What faults and slow sites cost a job on a real federation. It runs in a process and network namespace of its own."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, StreamingFedAvgRecipe, enable_streaming
from nvflare_tensor_stream.checkpoint.resume_folder import RunFolder
from nvflare_tensor_stream.cli.processes.children import Processes
from nvflare_tensor_stream.reporting.summary import Summary, load_summary

from .driven import SERVER_JOB, SITE_JOB, DrivenFederation
from .harness import main, verdict
from .site.stepper import step

INSIDE, KEEP = "BENCHMARK_IS_IN_ITS_NAMESPACE", "BENCHMARK_KEEPS_FILES_IN"
TRAINER = Path(__file__).parent / "site" / "stepper.py"
SITES = ("site-1", "site-2", "site-3")
START = {f"layer{i}": torch.randn(1024, 1024, generator=torch.Generator().manual_seed(i)) for i in range(8)}


@contextlib.contextmanager
def federation(sites: tuple[str, ...] = SITES) -> Iterator[DrivenFederation]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(tempfile.mkdtemp(dir=os.environ.get(KEEP, temporary)))
        save_file(START, folder / "start.safetensors")
        with Processes(folder / "nvflare.log") as processes:
            processes.share_cores(len(SITES))
            (running := DrivenFederation(folder / "federation", sites, 8002, processes)).start()
            yield running


class Submission:
    """One `submit` command."""

    def __init__(self, place: DrivenFederation, name: str, train: str, *flags: str, stock: bool = False, **given: Any):
        folder = place.folder.parent
        self.workspace, self.resume = folder / f"{name}-workspace", folder / f"{name}-resume"
        start, given = folder / "start.safetensors", {"name": name, "min_clients": len(SITES), **given}
        given |= {"train_script": str(TRAINER), "train_args": train, "server_expected_format": "pytorch"}
        options = {name: given.pop(name) for name in ("timeout",) if name in given}
        if stock:
            recipe = FedAvgRecipe(model_persistor=SafetensorsPersistor(start), aggregator=DiskAggregator(), **given)
            enable_streaming(recipe, **options).export(str(folder))
        else:
            StreamingFedAvgRecipe(model=start, **given, **options).export(str(folder))
        command = [sys.executable, "-m", "nvflare_tensor_stream.cli", "submit", folder / name, *flags]
        command += ["--startup-kit", place.admin_kit, "--workspace", self.workspace, "--resume", self.resume]
        self.command = command
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stderr=subprocess.PIPE, text=True)

    def wait_for_round(self, number: int) -> None:
        """Until the resume folder has it."""
        while self.kept() < number:
            if self.process.poll() is not None:
                raise RuntimeError(f"submit ended before round {number}: {self.process.stderr.read()}")
            time.sleep(0.1)

    def kept(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            if (number := json.loads((self.resume / "resume.json").read_text())["round"]) is not None:
                return number
        return -1

    def finish(self) -> tuple[int, str]:
        error = self.process.communicate()[1]
        print(error, end="", flush=True)
        return self.process.returncode, error

    def model(self) -> dict[str, torch.Tensor]:
        if self.finish()[0]:
            raise RuntimeError("the job failed")
        return load_file(self.workspace / "result/workspace/app_server/FL_global_model.safetensors")


def restart(place: DrivenFederation, site: str) -> None:
    place.power_off(site)
    place.power_on(site)


def faults() -> list[bool]:
    """One `submit` of 12 rounds, with a fault in the middle of every second one."""
    with federation() as place:
        plan: dict[str, Callable[[], None]] = {
            "a killed trainer": lambda: place.kill("site-1", TRAINER.name),
            "a killed site job process": lambda: place.kill("site-2", SITE_JOB),
            "a restarted site": lambda: restart(place, "site-3"),
            "a killed server job process": lambda: place.kill("server", SERVER_JOB),
            "a restarted server": lambda: restart(place, "server"),
        }
        how = {"num_rounds": 12, "launch_external_process": True}
        clean = Submission(place, "clean", "3 3 -1", **how).model()
        job, struck, costs = Submission(place, "faults", "3 3 -1", **how), [], []
        for number, fault in zip(range(2, 12, 2), plan.values(), strict=True):
            job.wait_for_round(number - 1)
            time.sleep(2)
            began = time.monotonic()
            fault()
            struck.append(number)
            job.wait_for_round(number)
            costs.append(time.monotonic() - began)
        model = job.model()
        summary = load_summary(job.workspace)
    differing = sum(int((model[name] != clean[name]).sum()) for name in START)
    met = [verdict("values that differ from the run without faults", differing, at_most=0)]
    met.append(verdict("rounds in the report", len(summary.rounds), at_least=12))
    for name, number, seconds, resumed in zip(plan, struck, costs, summary.resumes, strict=True):
        met.append(verdict(f"{name}: seconds until its round was finished", seconds, at_most=180))
        met.append(verdict(f"{name}: rounds begun again", number - resumed.round + 1, at_most=1))
    return met


def short() -> list[bool]:
    """The case that the tests run: one site, an interrupted command and a restarted server."""
    with federation(SITES[:1]) as place:
        job = Submission(place, "short", "2 2 -1", num_rounds=4, min_clients=1)
        job.wait_for_round(0)
        job.process.terminate()
        place.power_off("server")
        job.finish()
        place.power_on("server")
        job.start()
        model, summary, submissions = job.model(), load_summary(job.workspace), len(place.job_command("list"))
    named = sum(each.why == "the server was restarted" for each in summary.resumes)
    return [
        verdict(
            "the largest distance from the mean of the results used, in steps", distance(model, summary), at_most=1e-3
        ),
        verdict("rounds in the report", len(summary.rounds), at_least=4),
        verdict("resumes that it gives the cause of", named, at_least=1),
        verdict("submissions", submissions, at_most=2),
    ]


def distance(model: dict[str, torch.Tensor], summary: Summary) -> float:
    expected = {name: value.double() for name, value in START.items()}
    for number, totals in summary.rounds.items():
        weights = {site: int(site[-1]) for site in totals.closed.used}
        for name, value in expected.items():
            steps = (weight * step(site, number, name, value) for site, weight in weights.items())
            value += sum(steps) / sum(weights.values())
    return max(float((model[name] - expected[name]).abs().max()) for name in START) / 0.01


def slow_site() -> list[bool]:
    """site-3 trains ten times as long as the others."""
    with federation() as place:
        seconds, rounds = {}, 16
        jobs = {"two": ("3 3 -1", 2, None), "three": ("3 3 -1", 3, None), "quorum": ("3 30 -1", 3, 2)}
        for name, (train, sites, quorum) in jobs.items():
            job = Submission(place, name, train, num_rounds=rounds, min_clients=sites, min_responses=quorum)
            model, summary = job.model(), load_summary(job.workspace)
            seconds[name] = statistics.mean(totals.round_seconds for totals in list(summary.rounds.values())[1:])
    print(", ".join(f"{name}: {value:.2f} s a round" for name, value in seconds.items()))
    return [
        verdict("a round's time, over that of two fast sites alone", seconds["quorum"] / seconds["two"], at_most=1.3),
        verdict(
            "the largest distance from the mean of the results used, in steps", distance(model, summary), at_most=1e-3
        ),
    ]


def same_failure() -> list[bool]:
    """site-2's trainer raises in round 2, each time."""
    with federation() as place:
        job = Submission(place, "failing", "0 0 2", num_rounds=4)
        status, error = job.finish()
        with contextlib.closing(RunFolder(job.resume)) as folder:
            folder.verify()
        submissions = len(place.job_command("list"))
    return [
        verdict("the exit status", status, at_least=1),
        verdict("mentions of the cause in its last line", error.count("site-2: ValueError"), at_least=1),
        verdict("rounds that the resume folder has, whole", folder.round + 1, at_least=2),
        verdict("submissions", submissions, at_most=6),
    ]


def absent_site() -> list[bool]:
    """NVFlare's own FedAvg with streaming. A site is silent for less than `timeout`, and later restarted."""
    with federation() as place:
        job = Submission(place, "stock", "3 3 -1", "--attempts", "1", stock=True, num_rounds=6, timeout=120)
        job.wait_for_round(0)
        family = place.family("site-2")
        for process in family:
            process.suspend()
        time.sleep(110)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        job.wait_for_round(3)
        began = time.time()
        restart(place, "site-2")
        job.model()
        (resumed,) = load_summary(job.workspace).resumes
    return [
        verdict("rounds finished by the job whose site was silent for 110 s", resumed.round, at_least=4),
        verdict("mentions of the restarted site in the cause", resumed.why.count("site-2"), at_least=1),
        verdict("seconds until the next job had started", resumed.time - began, at_most=120),
    ]


def frozen_site() -> list[bool]:
    """site-3 is frozen for good, and then the server's job process is killed. The job has a quorum of two."""
    with federation() as place:
        job = Submission(place, "frozen", "3 3 -1", num_rounds=6, min_responses=2)
        job.wait_for_round(0)
        for process in place.family("site-3"):
            process.suspend()
        place.kill("server", SERVER_JOB)
        began = time.time()
        job.model()
        (resumed,) = load_summary(job.workspace).resumes
    return [verdict("seconds until the next job had started", resumed.time - began, at_most=240)]


def two_commands() -> list[bool]:
    """Two commands submit one job at once. Later a person aborts another job."""
    with federation() as place:
        first = Submission(place, "twice", "1 1 -1", num_rounds=3)
        second = subprocess.Popen([*first.command, "--workspace", place.folder.parent / "another"])
        statuses, submissions = [first.finish()[0], second.wait()], len(place.job_command("list"))
        aborted = Submission(place, "aborted", "3 3 -1", num_rounds=20)
        aborted.wait_for_round(0)
        (running,) = (each for each in place.job_command("list") if each["status"] == "RUNNING")
        place.job_command("abort", running["job_id"], "--force")
        error, later = aborted.finish()[1], len(place.job_command("list")) - submissions
    return [
        verdict("the higher exit status", max(statuses), at_most=0),
        verdict("submissions", submissions, at_most=1),
        verdict("mentions of the abort", error.count("it was aborted"), at_least=1),
        verdict("submissions of the aborted job", later, at_most=1),
    ]


if __name__ == "__main__":
    if not os.environ.get(INSIDE):
        unshare = ["unshare", "-p", "-f", "--mount-proc", "--kill-child", "--net", *["-r"] * bool(os.geteuid())]
        again = shlex.join([sys.executable, "-m", __spec__.name, *sys.argv[1:]])
        environment = {**os.environ, INSIDE: "1", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        os.execvpe("unshare", [*unshare, "sh", "-c", f"ip link set lo up && {again}; exit $?"], environment)
    sys.exit(main(__doc__, faults, short, slow_site, same_failure, absent_site, frozen_site, two_commands))
