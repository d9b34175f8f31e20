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
from functools import partial
from pathlib import Path
from statistics import mean

from nvflare_tensor_stream.data import load_from_json, save_to_json
from nvflare_tensor_stream.options import LOSSY_CODECS

JOBS = Path(__file__).resolve().parents[1] / "jobs"
SEEDS, DTYPES = (0, 1, 2), ("fp32", "bf16")
MODEL, ROUNDS, STEPS, LENGTH = "distilbert/distilgpt2", 5, 5, 64


def run(folder: Path, *arguments: object) -> None:
    with (folder / "output.log").open("w") as log:
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        status = subprocess.call([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment)
    if status:
        sys.exit(f"a run failed; see {log.name}")


def digits(seed: int, codec: str, folder: Path) -> dict[str, float]:
    import torch

    job = shutil.copytree(JOBS / "digits", folder / "digits")
    server_path, client_path = (job / f"app/config/config_fed_{side}.json" for side in ("server", "client"))
    server, client = load_from_json(server_path), load_from_json(client_path)
    next(part for part in server["components"] if part["id"] == "persistor")["args"]["model"]["args"]["seed"] = seed
    client["executors"][0]["executor"]["args"]["task_script_args"] += f" --seed {seed}"
    save_to_json(server, server_path)
    save_to_json(client, client_path)
    run(folder, "-m", "nvflare_tensor_stream.cli", "run", job, "--codec", codec, "--workspace", folder / "run")

    results = folder / "run/simulator/server/simulate_job"
    task = runpy.run_path(str(job / "app/custom/digits_task.py"))
    model = task["Net"]()
    model.load_state_dict(torch.load(results / "app_server/FL_global_model.pt", weights_only=True)["model"])
    return task["evaluate"](model, task["load_splits"]()[1])


def causal_lm(dtype: str, codec: str, folder: Path) -> dict[str, float]:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = {"model": MODEL, "dtype": dtype, "codec": codec, "rounds": ROUNDS, "steps": STEPS, "length": LENGTH}
    run(folder, JOBS / "causal_lm/job.py", "--workspace", folder, *(f"--{k}={v}" for k, v in options.items()))

    corpus, tokenizer = runpy.run_path(str(JOBS / "causal_lm/corpus.py")), AutoTokenizer.from_pretrained(MODEL)
    texts = (corpus["documents"](None, site, 2) for site in ("site-1", "site-2"))
    held_out = torch.cat([corpus["token_blocks"](text, tokenizer, LENGTH)[1][:] for text in texts])
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    @torch.no_grad()
    def loss() -> float:
        return mean(model(input_ids=tokens, labels=tokens).loss.item() for tokens in held_out.split(4))

    results, before = folder / "causal_lm/server/simulate_job", loss()
    model.load_state_dict(load_file(results / "app_server/FL_global_model.safetensors"), strict=False)
    return {"before": before, "loss": loss()}


def report(results: dict[str, dict[str, float]], codec: str) -> None:
    print(f"| Job and measure | `raw` | `{codec}` | Difference |\n" + "| --- " * 4 + "|")
    pairs = {f"seed {seed}": [results[f"digits-{seed}-{name}"] for name in ("raw", codec)] for seed in SEEDS}
    pairs["mean"] = [{key: mean(r[key] for r in runs) for key in runs[0]} for runs in zip(*pairs.values(), strict=True)]
    for label, (exact, lossy) in pairs.items():
        a, b = exact["accuracy"], lossy["accuracy"]
        print(f"| digits accuracy, {label} | {a:.2%} | {b:.2%} | {100 * (b - a):+.2f} points |")
    for dtype in DTYPES:
        exact, lossy = (results[f"causal_lm-{dtype}-{name}"] for name in ("raw", codec))
        a, b = exact["loss"], lossy["loss"]
        print(f"| distilgpt2 loss, {dtype} | {a:.4f} | {b:.4f} | {b / a - 1:+.2%} |")
    print(f"\nThe pretrained model's held-out loss is {exact['before']:.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", choices=LOSSY_CODECS, default="mxfp4")
    parser.add_argument("--workspace", type=Path, default=Path("workspace/accuracy"))
    parser.add_argument("--runs", type=int, help="stop after this many new simulations, of the ten")
    args = parser.parse_args()
    workspace = args.workspace.resolve()
    workspace.mkdir(parents=True, exist_ok=True)
    record = workspace / "results.json"
    results = load_from_json(record) if record.exists() else {}

    cases = [(causal_lm, dtype) for dtype in DTYPES] + [(digits, seed) for seed in SEEDS]
    runs = {f"{job.__name__}-{v}-{codec}": partial(job, v, codec) for job, v in cases for codec in ("raw", args.codec)}
    for name in [name for name in runs if name not in results][: args.runs]:
        folder = workspace / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        results[name] = runs[name](folder)
        save_to_json(results, record)
        print(name, json.dumps(results[name]), flush=True)
        shutil.rmtree(folder)  # a run leaves several copies of the model
    if runs.keys() <= results.keys():
        report(results, args.codec)


if __name__ == "__main__":
    main()
