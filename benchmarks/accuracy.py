"""What a lossy codec costs the bundled jobs, through real simulations: python -m benchmarks.accuracy

Each finished run is recorded in the workspace, and a second call goes on from there. Delete it to start over.
"""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from nvflare_tensor_stream.data import load_from_json, save_to_json
from nvflare_tensor_stream.journal import JOURNAL_NAME, Transfer, parse_record

from .harness import verdict
from .plot import draw_loss

ROOT = Path(__file__).resolve().parents[1]
JOBS, LENGTH = ROOT / "jobs", 64
# A variant is a codec, and for `compact` its bits.
USUAL = ("raw", "mxfp4", "compact", "compact 1.6")
Figures = dict[str, float]


def run(folder: Path, *arguments: object) -> None:
    with (folder / "output.log").open("w") as log:
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        status = subprocess.call([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment)
    if status:
        sys.exit(f"a run failed; see {log.name}")


def flags(variant: str) -> list[str]:
    return [f"--{name}={value}" for name, value in zip(("codec", "bits"), variant.split(), strict=False)]


def share_sent(results: Path) -> float:
    """From the third round on, since a model trained from scratch may travel exactly until then."""
    records = map(parse_record, (results / JOURNAL_NAME).read_text().splitlines())
    transfers = [record for record in records if isinstance(record, Transfer) and (record.round or 0) > 1]
    return sum(each.wire_bytes for each in transfers) / sum(each.raw_bytes for each in transfers)


def digits(seed: int, variant: str, folder: Path) -> Figures:
    import torch

    job = shutil.copytree(JOBS / "digits", folder / "digits")
    server_path, client_path = (job / f"app/config/config_fed_{side}.json" for side in ("server", "client"))
    server, client = load_from_json(server_path), load_from_json(client_path)
    next(part for part in server["components"] if part["id"] == "persistor")["args"]["model"]["args"]["seed"] = seed
    client["executors"][0]["executor"]["args"]["task_script_args"] += f" --seed {seed}"
    save_to_json(server, server_path)
    save_to_json(client, client_path)
    run(folder, "-m", "nvflare_tensor_stream.cli", "run", job, *flags(variant), "--workspace", folder / "run")

    results = folder / "run/simulator/server/simulate_job"
    task = runpy.run_path(str(job / "app/custom/digits_task.py"))
    model = task["Net"]()
    model.load_state_dict(torch.load(results / "app_server/FL_global_model.pt", weights_only=True)["model"])
    _, validation, test = task["load_splits"]()
    held_out = torch.utils.data.Subset(test.dataset, validation.indices + test.indices)
    return {**task["evaluate"](model, held_out), "share": share_sent(results)}


def causal_lm(seed: int, variant: str, folder: Path, **options: object) -> Figures:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in {**options, "seed": seed}.items()]
    run(folder, JOBS / "causal_lm/job.py", "--workspace", folder, "--length", LENGTH, *flags(variant), *arguments)

    corpus, tokenizer = (
        runpy.run_path(str(JOBS / "causal_lm/corpus.py")),
        AutoTokenizer.from_pretrained(options["model"]),
    )
    texts = (corpus["documents"](None, site, 2) for site in ("site-1", "site-2"))
    held_out = torch.cat([corpus["token_blocks"](text, tokenizer, LENGTH)[1][:] for text in texts])
    model = AutoModelForCausalLM.from_pretrained(options["model"]).eval()

    @torch.no_grad()
    def loss() -> float:
        return mean(model(input_ids=tokens, labels=tokens).loss.item() for tokens in held_out.split(4))

    results, before = folder / "causal_lm/server/simulate_job", loss()
    model.load_state_dict(load_file(results / "app_server/FL_global_model.safetensors"), strict=False)
    return {"before": before, "loss": loss(), "share": share_sent(results)}


def scratch(seed: int, variant: str, folder: Path) -> Figures:
    model = runpy.run_path(str(ROOT / "tests/tiny_gpt2.py"))["build"](folder / "model", width=128, seed=seed)
    return causal_lm(seed, variant, folder, model=model, rounds=30, steps=8, batch_size=8, learning_rate=0.001)


class Workload(NamedTuple):
    job: Callable[[int, str, Path], Figures]
    most_lost: float  # by `compact`: points of accuracy, or per cent of what `raw` gains in held-out loss
    seeds: tuple[int, ...] = (0, 1)
    variants: tuple[str, ...] = USUAL


distilgpt2 = partial(causal_lm, model="distilbert/distilgpt2", rounds=5, steps=5)
WORKLOADS = {
    "distilgpt2-bf16": Workload(partial(distilgpt2, dtype="bf16"), 2),
    "distilgpt2-fp32": Workload(partial(distilgpt2, dtype="fp32"), 1),
    "scratch": Workload(scratch, 1, variants=(*USUAL, "compact 0.25", "compact 0.5")),
    "digits": Workload(digits, 0.5, seeds=(0, 1, 2)),
}


def lost(exact: Figures, lossy: Figures) -> float:
    if "accuracy" in exact:
        return 100 * (exact["accuracy"] - lossy["accuracy"])
    return 100 * (lossy["loss"] - exact["loss"]) / (exact["before"] - exact["loss"])


def report(name: str, results: dict[str, Figures]) -> dict[str, tuple[float, float]]:
    """Each lossy variant's share of the bytes and what it lost, as means over the seeds."""
    workload, points = WORKLOADS[name], {}
    exact, *others = ([results[f"{name} {seed} {variant}"] for seed in workload.seeds] for variant in workload.variants)
    print(name, "raw", *exact)
    for variant, runs in zip(workload.variants[1:], others, strict=True):
        losses = list(map(lost, exact, runs))
        share, _ = points[variant] = mean(each["share"] for each in runs), mean(losses)
        print(f"{name}, {variant}: {share:.1%} of the bytes; lost", ", ".join(f"{each:.2f}" for each in losses))
    return points


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workspace", type=Path, default=Path("workspace/accuracy"))
    args = parser.parse_args()
    workspace = args.workspace.resolve()
    workspace.mkdir(parents=True, exist_ok=True)
    record = workspace / "results.json"
    results = load_from_json(record) if record.exists() else {}

    cases = [
        (n, seed, variant) for n in args.workloads for seed in WORKLOADS[n].seeds for variant in WORKLOADS[n].variants
    ]
    for name, seed, variant in cases:
        if (key := f"{name} {seed} {variant}") not in results:
            folder = workspace / "run"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            results[key] = WORKLOADS[name].job(seed, variant, folder)
            save_to_json(results, record)
            print(key, json.dumps(results[key]), flush=True)
            shutil.rmtree(folder)  # a run leaves several copies of the model

    points = {name: report(name, results) for name in args.workloads}
    draw_loss(workspace / "loss.png", {name: each for name, each in points.items() if name != "digits"})
    verdicts = [
        verdict(f"{name}, lost by {variant}", points[name][variant][1], at_most=WORKLOADS[name].most_lost * part)
        for name in points
        for variant, part in (("compact", 1), ("compact 1.6", 0.5))
    ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
