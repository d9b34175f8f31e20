"""What a lossy codec costs the bundled jobs, through real simulations: python -m benchmarks.accuracy

Each finished run is recorded in the workspace's results.json, and a second call goes on from there. After a change to
a codec, `--again --variants CODEC` repeats its runs and keeps those of `raw`.
"""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean

from nvflare_tensor_stream.data import load_from_json, save_to_json
from nvflare_tensor_stream.journal import JOURNAL_NAME, Transfer, parse_record
from nvflare_tensor_stream.reporting.summary import load_summary

from .harness import verdict

ROOT = Path(__file__).resolve().parents[1]
JOBS, LENGTH = ROOT / "jobs", 64
DISTILGPT2 = "distilbert/distilgpt2"
SEEDS, VARIANTS = (0, 1), ("raw", "mxfp4", "compact")
Figures = dict[str, float]


def run(folder: Path, *arguments: object) -> None:
    with (folder / "output.log").open("w") as log:
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        status = subprocess.call([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment)
    if status:
        sys.exit(f"a run failed; see {log.name}")


def read_transfers(results: Path) -> list[Transfer]:
    records = map(parse_record, (results / JOURNAL_NAME).read_text().splitlines())
    return [record for record in records if isinstance(record, Transfer) and record.round is not None]


def share(transfers: list[Transfer]) -> float:
    """The bytes that were sent, in per cent of the tensors' bytes."""
    return 100 * sum(each.wire_bytes for each in transfers) / sum(each.raw_bytes for each in transfers)


def shares_after_first_round(results: Path) -> Figures:
    later = [each for each in read_transfers(results) if each.round > 0]
    apart = {way: share([each for each in later if each.direction == way]) for way in ("up", "down")}
    return {"share": share(later), **apart, "named": len(load_summary(results).outliers)}


def digits(seed: int, variant: str, folder: Path, **optimizer: object) -> Figures:
    """`optimizer` has the arguments of a `DiskAggregator`. Without any, the job keeps FedAvg's own aggregator."""
    import torch

    job = shutil.copytree(JOBS / "digits", folder / "digits")
    server_path, client_path = (job / f"app/config/config_fed_{side}.json" for side in ("server", "client"))
    server, client = load_from_json(server_path), load_from_json(client_path)
    next(part for part in server["components"] if part["id"] == "persistor")["args"]["model"]["args"]["seed"] = seed
    trainer = client["executors"][0]["executor"]["args"]
    trainer["task_script_args"] += f" --seed {seed}"
    if optimizer:
        # With the job's own 100 steps a round, momentum overshoots into chaos: an error of 0.1% in each update then
        # moves the result by up to 6% of the gain, either way, and so hides what a codec costs.
        trainer["task_script_args"] += " --steps 10"
        aggregator = {"path": "nvflare_tensor_stream.DiskAggregator", "args": optimizer}
        server["workflows"][0]["args"] |= {"aggregator": aggregator, "num_rounds": 12}
    save_to_json(server, server_path)
    save_to_json(client, client_path)
    run(folder, "-m", "nvflare_tensor_stream.cli", "run", job, "--codec", variant, "--workspace", folder / "run")

    task = runpy.run_path(str(job / "app/custom/digits_task.py"))
    _, validation, test = task["load_splits"]()
    held_out = torch.utils.data.Subset(test.dataset, validation.indices + test.indices)
    model = task["Net"](seed)
    results, before = folder / "run/simulator/server/simulate_job", task["evaluate"](model, held_out)["loss"]
    model.load_state_dict(torch.load(results / "app_server/FL_global_model.pt", weights_only=True)["model"])
    return {"before": before, **task["evaluate"](model, held_out), **shares_after_first_round(results)}


def simulate_causal_lm(seed: int, variant: str, folder: Path, **options: object) -> Path:
    """Returns the server's folder of results."""
    options |= {"seed": seed, "codec": variant, "length": LENGTH, "workspace": folder}
    texts = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    run(folder, JOBS / "causal_lm/job.py", *(f"--{name.replace('_', '-')}={text}" for name, text in texts.items()))
    return folder / "causal_lm/server/simulate_job"


def causal_lm(seed: int, variant: str, folder: Path, **options: object) -> Figures:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    results = simulate_causal_lm(seed, variant, folder, **options)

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

    before = loss()
    model.load_state_dict(load_file(results / "app_server/FL_global_model.safetensors"), strict=False)
    return {"before": before, "loss": loss(), **shares_after_first_round(results)}


def scratch(seed: int, variant: str, folder: Path, **optimizer: object) -> Figures:
    model = runpy.run_path(str(ROOT / "tests/tiny_gpt2.py"))["build"](folder / "model", width=128, seed=seed)
    training = {"rounds": 30, "steps": 8, "batch_size": 8, "learning_rate": 0.001}
    return causal_lm(seed, variant, folder, model=model, **training, **optimizer)


def new_adapter(seed: int, variant: str, folder: Path) -> Figures:
    """The bytes of the first two rounds. The job has a third, since a codec may treat a last round specially."""
    results = simulate_causal_lm(seed, variant, folder, model=DISTILGPT2, lora=8, rounds=3, steps=5)
    early = [each for each in read_transfers(results) if each.round < 2]
    coded = [each for each in early if (each.round, each.direction) != (0, "down")]
    return {"early": share(coded), "early_with_download": share(early)}


# The figures that are reported, all in per cent.
LABELS = {
    "lost": "lost of raw's gain",
    "share": "bytes after the first round over raw's",
    "up": "those up",
    "down": "those down",
    "journal_share": "both over the journal's tensor bytes",
    "early": "bytes of the first two rounds without the first download",
    "early_with_download": "the same with it",
}


@dataclass(frozen=True)
class Workload:
    job: Callable[[int, str, Path], Figures]
    variants: tuple[str, ...] = VARIANTS
    goals: Mapping[tuple[str, str], float] = field(default_factory=dict)  # the most for a variant's figure


def with_optimizers(name: str, job: Callable[..., Figures], adam_rate: float) -> dict[str, Workload]:
    """The server's Adam moves each weight by about its rate in a round, so every job needs a rate of its own."""
    optimizers = {
        "nesterov": {"optimizer": "sgd", "optimizer_args": {"lr": 0.7, "momentum": 0.9, "nesterov": True}},
        "adam": {"optimizer": "adam", "optimizer_args": {"lr": adam_rate}},
    }
    return {
        f"{name}-{label}": Workload(partial(job, **optimizer), ("raw", "compact"), {("compact", "lost"): 2})
        for label, optimizer in optimizers.items()
    }


distilgpt2 = partial(causal_lm, model=DISTILGPT2, rounds=5, steps=5, dtype="fp32")
MOST_LOST = {("compact", "lost"): 1, ("mxfp4", "lost"): 0.5}
WORKLOADS = {
    "distilgpt2-fp32": Workload(distilgpt2, goals={**MOST_LOST, ("compact", "share"): 3}),
    **with_optimizers("distilgpt2", distilgpt2, adam_rate=3e-4),
    "distilgpt2-bf16": Workload(partial(distilgpt2, dtype="bf16")),
    "scratch": Workload(scratch, goals={**MOST_LOST, ("compact", "share"): 4.5}),
    **with_optimizers("scratch", scratch, adam_rate=3e-3),
    "digits": Workload(digits),
    **with_optimizers("digits", digits, adam_rate=1e-2),
    "lora": Workload(new_adapter, ("mxfp4",), {("mxfp4", "early"): 30}),
}


def against_raw(exact: Figures, lossy: Figures) -> Figures:
    """Per cent of what the exact run gained in held-out loss, and of the bytes that it sent.

    The journal's own share would flatter a codec: it counts a tied tensor under each name, though `raw` sends it once.
    """
    shares = {key: 100 * lossy[key] / exact[key] for key in ("share", "up", "down")}
    lost = 100 * (lossy["loss"] - exact["loss"]) / (exact["before"] - exact["loss"])
    return {"lost": lost, **shares, "journal_share": lossy["share"]}


def figures_by_seed(name: str, variant: str, results: dict[str, Figures]) -> dict[str, list[float]]:
    """Empty if the workload is compared with `raw`, and a seed lacks that run."""
    runs = [results[f"{name} {seed} {variant}"] for seed in SEEDS]
    if "raw" in WORKLOADS[name].variants:
        exact = [results.get(f"{name} {seed} raw") for seed in SEEDS]
        if not all(exact):
            return {}
        runs = list(map(against_raw, exact, runs))
    return {key: [each[key] for each in runs] for key in LABELS if key in runs[0]}


def report(name: str, variant: str, results: dict[str, Figures]) -> list[bool]:
    """A goal is judged by the mean of the seeds."""
    if variant == "raw":
        runs = (results[f"{name} {seed} raw"] for seed in SEEDS)
        print(f"{name}, raw: held-out loss", ", ".join(f"{each['before']:.3f} to {each['loss']:.3f}" for each in runs))
        return []
    if not (figures := figures_by_seed(name, variant, results)):
        print(f"MISSED {name}, {variant}: there is no run to compare it with; add raw to --variants")
        return [False]
    texts = (f"{LABELS[key]} {', '.join(f'{value:.2f}%' for value in values)}" for key, values in figures.items())
    print(f"{name}, {variant}:", "; ".join(texts))
    return [
        verdict(f"{name}, {variant}, {LABELS[key]}, %", mean(figures[key]), at_most=most)
        for (judged, key), most in WORKLOADS[name].goals.items()
        if judged == variant
    ]


def timed_run(name: str, seed: int, variant: str, folder: Path) -> Figures:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    start = time.monotonic()
    figures = WORKLOADS[name].job(seed, variant, folder)
    shutil.rmtree(folder)  # a run leaves several copies of the model
    return {**figures, "seconds": round(time.monotonic() - start)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="to run and report")
    parser.add_argument("--again", action="store_true", help="forget the recorded runs of those workloads and variants")
    parser.add_argument("--workspace", type=Path, default=Path("workspace/accuracy"))
    args = parser.parse_args()
    workspace = args.workspace.resolve()
    workspace.mkdir(parents=True, exist_ok=True)
    record = workspace / "results.json"
    results = load_from_json(record) if record.exists() else {}

    chosen = [(name, each) for name in args.workloads for each in WORKLOADS[name].variants if each in args.variants]
    if not chosen:
        parser.error("none of those workloads has any of those variants")
    cases = {f"{name} {seed} {variant}": (name, seed, variant) for name, variant in chosen for seed in SEEDS}
    if args.again:
        results = {key: figures for key, figures in results.items() if key not in cases}
    for key, case in cases.items():
        if key not in results:
            results[key] = timed_run(*case, workspace / "run")
            save_to_json(results, record)
            print(key, json.dumps(results[key]), flush=True)

    verdicts = [met for name, variant in chosen for met in report(name, variant, results)]
    named = sum(results[key].get("named", 0) for key in cases)
    verdicts.append(verdict("updates that the reports name", named, at_most=0))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
