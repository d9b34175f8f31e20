"""`plan` against real runs: python -m benchmarks.plan [PART ...]. It downloads distilgpt2."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from nvflare_tensor_stream import StreamingFedAvgRecipe
from nvflare_tensor_stream.checkpoint.hub import download
from nvflare_tensor_stream.cli import parse_arguments
from nvflare_tensor_stream.cli.commands.plan import make_plan
from nvflare_tensor_stream.reporting.summary import load_summary

from .harness import MIB, Run, main, simulate, verdict
from .workload import SITE, Case, Probe, export

DISTILGPT2 = "distilbert/distilgpt2"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
ROUNDS = 4
_BURST_BYTES = MIB  # what the shaped link lets through at once

# Nothing is sent ahead of the second round, whose server has the probe, and nothing during the last.
_USUAL = slice(2, -1)


def raw() -> list[bool]:
    return _of_noise(Case("raw", 192, mbit=1000, disk=True, own_model=True))


def lossless() -> list[bool]:
    case = Case("lossless", 64, clients=3, mbit=150, disk=True, frozen=0.5, own_model=True)
    return _of_noise(case, "--trained 37.5%")


def mxfp4() -> list[bool]:
    return _of_noise(Case("mxfp4", 128, clients=4, mbit=200, disk=True, external=True), "--external")


def adam() -> list[bool]:
    return _of_noise(Case("compact", 64, mbit=50, disk=True, optimizer="adam", own_model=True), "--optimizer adam")


def plain() -> list[bool]:
    return _of_noise(Case("plain", 64, clients=4, mbit=500))


def compact() -> list[bool]:
    return _of_fine_tuning("compact", 15, "")


def bf16() -> list[bool]:
    """The sites train in fp32. A higher loss counts as better, so the best model stays the first."""
    return _of_fine_tuning(
        "mxfp4",
        100,
        "--dtype bf16 --fp32-results --best-model",
        dtype="bfloat16",
        key_metric="eval_loss",
        key_metric_mode="max",
    )


def lora() -> list[bool]:
    return _of_fine_tuning("mxint8", 2, "--lora 8", lora={"task_type": "CAUSAL_LM", "r": 8})


def external() -> list[bool]:
    return _of_fine_tuning("lossless", 2000, "--external", launch_external_process=True)


def _of_noise(case: Case, flags: str = "") -> list[bool]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = export(case, folder)
        model = folder / "initial.safetensors" if case.disk else f"{case.mib}MiB"
        codec = "nvflare" if case.variant == "plain" else case.variant
        return _compare(job, codec, case.clients, case.mbit, f"{model} {flags}")


def _of_fine_tuning(codec: str, mbit: int, flags: str, **arguments: object) -> list[bool]:
    download(DISTILGPT2)
    recipe = StreamingFedAvgRecipe(
        model=DISTILGPT2,
        min_clients=2,
        num_rounds=ROUNDS,
        train_script=SITE / "fine_tuner.py",
        train_args=f"{DISTILGPT2} AutoModelForCausalLM float32 3" + " lora" * ("lora" in arguments),
        codec=codec,
        **arguments,
    )
    with tempfile.TemporaryDirectory() as name:
        recipe._job.to_server(Probe(f"{name}/marks.jsonl"))
        recipe.export(name)
        return _compare(Path(name, recipe.name), codec, 2, mbit, f"{DISTILGPT2} {flags}")


def _compare(job: Path, codec: str, sites: int, mbit: int, arguments: str) -> list[bool]:
    """All the sites share the one slow link, as they would share the server's."""
    disk = {"server": 0, "site": 0}
    run = simulate(job, job.parent, sites, mbit, OFFLINE, _noting_disk(disk))
    marks = [*run.marks("start"), *run.marks("end")]
    if len(marks) != ROUNDS + 1:
        raise RuntimeError(f"the job did not finish:\n{(job.parent / 'log.txt').read_text()[-4000:]}")
    sent, took = ([end[key] - start[key] for start, end in itertools.pairwise(marks)] for key in ("bytes", "time"))
    training = 0.0
    if codec != "nvflare":
        summary = load_summary(job.parent / "workspace")
        training = statistics.mean(each.time_by_part["training"] for each in list(summary.rounds.values())[2:])
        reported = {"server": summary.server_disk_bytes, "site": summary.total.site_disk_bytes}
        print(
            "disk in MiB, seen and reported:",
            *(f"{end} {disk[end] / MIB:.1f}, {reported[end] / MIB:.1f};" for end in disk),
        )
        disk = {end: max(disk[end], reported[end]) for end in disk}
    arguments += f" --sites {sites} --rounds {ROUNDS} --link {mbit}mbit --server-link {mbit}mbit"
    arguments += f" --training-time {training:.1f}"
    plan = make_plan(parse_arguments(["plan", *shlex.split(arguments)])).to_json()["codecs"][codec]
    print(f"{codec}: plan {arguments}")

    def judge(name: str, measured: float, tolerance: float) -> bool:
        least, most = plan["ranges"][name]
        text = f"{name} {measured / MIB:.1f}, planned {plan[name] / MIB:.1f} ({least / MIB:.1f} to {most / MIB:.1f})"
        off = 0 if least <= measured <= most else abs(plan[name] / measured - 1)
        return verdict(f"  {text}, outside the range and off by", off, at_most=tolerance)

    verdicts = [
        judge("first_round_bytes", sent[0], 0.1),
        judge("round_bytes", statistics.mean(sent[_USUAL]), 0.1),
        judge("job_bytes", sum(sent), 0.1),
        judge("server_memory_bytes", run.peaks[run.server], 0.3),
    ]
    seconds, on_link = statistics.mean(took[_USUAL]), 8 * (statistics.mean(sent[_USUAL]) - _BURST_BYTES) / (1e6 * mbit)
    claim = f"  round_seconds {seconds:.1f}, planned {plan['round_seconds']:.1f}"
    if on_link > seconds / 2:
        verdicts.append(verdict(f"{claim}, off by", abs(plan["round_seconds"] / seconds - 1), at_most=0.3))
    else:
        print(f"      {claim}; the link did not set the pace")
    for end, measured in disk.items() if codec != "nvflare" else ():
        planned = plan[f"{end}_disk_bytes"]
        claim = f"  {end}_disk_bytes {measured / MIB:.1f}, planned {planned / MIB:.1f}, a ratio of"
        verdicts += [verdict(claim, planned / measured, at_least=1), verdict(claim, planned / measured, at_most=1.2)]
    return verdicts


def _noting_disk(peaks: dict[str, int]) -> Callable[[Run], None]:
    def watch(run: Run) -> None:
        for end, pids, name in (("server", [run.server], "server"), ("site", run.clients, "site-1")):
            folder = run.folder / "workspace" / name
            files = [*folder.glob("tensor_stream_*/*"), *folder.glob("*/app_server/*.safetensors")]
            peaks[end] = max(peaks[end], _blocks([*files, *(file for pid in pids for file in _deleted(pid, folder))]))

    return watch


def _deleted(pid: int | None, folder: Path) -> list[Path]:
    """A deleted file takes its room for as long as it is mapped. Only root may look."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        spans = (line.split()[0] for line in lines if f"{folder}/" in line and line.endswith("(deleted)"))
        return [Path(f"/proc/{pid}/map_files", span) for span in spans]
    return []


def _blocks(files: list[Path]) -> int:
    blocks = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


if __name__ == "__main__":
    sys.exit(main(__doc__, raw, lossless, mxfp4, adam, plain, compact, bf16, lora, external))
