"""Trainers in a process of their own: python -m benchmarks.trainers [PART ...]. It downloads distilgpt2."""

from __future__ import annotations

import socket
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

from nvflare_tensor_stream import enable_streaming
from nvflare_tensor_stream.checkpoint.hub import download
from nvflare_tensor_stream.cli.processes.children import Processes
from nvflare_tensor_stream.reporting.summary import load_summary

from .checkpoints import DISTILGPT2, OFFLINE
from .driven import DrivenFederation
from .harness import MIB, main, measure, simulate, verdict
from .workload import SITE, Case, Probe

SITES, ROUNDS = ["site-1", "site-2"], 3
MOST_JOB_MIB = 350


def huge() -> list[bool]:
    results = {codec: measure(Case(codec, 4096, 1, rounds=2, disk=True, external=True)) for codec in ("raw", "mxfp4")}
    return [
        verdict(f"{codec}, a site's job process with a 4 GiB model, MiB", result.client_mib, at_most=MOST_JOB_MIB)
        for codec, result in results.items()
    ]


def simulator() -> list[bool]:
    def run(job: Path, folder: Path) -> Path:
        run = simulate(job, folder, variables=OFFLINE)
        peak = max(run.peaks[pid] for pid in run.clients)
        print(f"  a site's job process took {peak / MIB:.0f} MiB, and {run.site_peak / MIB:.0f} with its trainer")
        return folder / "workspace"

    return _same_losses("in the simulator", run)


def poc() -> list[bool]:
    with tempfile.TemporaryDirectory() as name, Processes(Path(name, "nvflare.log")) as processes:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (federation := DrivenFederation(Path(name, "federation"), SITES, port, processes)).start()
        return _same_losses("in a POC", partial(_submit, federation))


def _submit(federation: DrivenFederation, job: Path, folder: Path) -> Path:
    federation.wait(job_id := federation.submit(job))
    federation.download(job_id, folder / "result")
    return folder / "result"


def _same_losses(where: str, run: Callable[[Path, Path], Path]) -> list[bool]:
    verdicts = []
    for lora in (False, True):
        label = f"distilgpt2 {'with LoRA' if lora else 'in full'} {where}"
        plain, ours = (_losses(label, lora, streamed, run) for streamed in (False, True))
        verdicts += [
            verdict(f"{label}: losses unlike plain NVFlare's", sum(map(float.__ne__, plain, ours)), at_most=0),
            verdict(f"{label}: the last loss over the first", ours[ROUNDS - 1] / ours[0], at_most=0.999),
        ]
    return verdicts


def _losses(label: str, lora: bool, streamed: bool, run: Callable[[Path, Path], Path]) -> list[float]:
    """Each site's held-out loss of each round's global model."""
    source, _ = download(DISTILGPT2)
    print(f"{label}, {'raw' if streamed else 'plain NVFlare'}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = FedAvgRecipe(
            name="job",
            model={"class_path": "hugging_face.Model", "args": {"folder": str(source), "lora": lora}},
            min_clients=len(SITES),
            num_rounds=ROUNDS,
            train_script=str(SITE / "hugging_face.py"),
            train_args=f"{source} {folder}" + " lora" * lora,
            launch_external_process=True,
            server_expected_format="pytorch",
        )
        recipe._job.to_server(Probe(str(folder / "marks.jsonl")))
        (enable_streaming(recipe) if streamed else recipe).export(name)
        workspace = run(folder / "job", folder)
        losses = [float(line) for site in SITES for line in (folder / site).read_text().split()]
        ways = load_summary(workspace).total.handover_ways if streamed else ["files"]
    if len(losses) != ROUNDS * len(SITES) or ways != ["files"]:
        raise RuntimeError(f"the job gave the losses {losses}, and handed over by {ways}")
    print(f"  losses {', '.join(f'{loss:.4f}' for loss in losses)}", flush=True)
    return losses


if __name__ == "__main__":
    sys.exit(main(__doc__, huge, simulator, poc))
