"""FSDP2 with `receive` and `send`, beside torch's broadcast and gather: python -m benchmarks.shards [PART ...]"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

from nvflare_tensor_stream import StreamingFedAvgRecipe

from .harness import MIB, main, simulate, verdict
from .workload import SITE, Probe

ROUNDS = 3


def _measure(way: str, mib: int, ranks: int) -> tuple[float, float, float]:
    """Returns the seconds of the two calls, the most that a rank grew in one, and the job process's peak, in MiB."""
    import sharded

    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as name:
        folder = Path(name)
        job = {"name": "job", "min_clients": 1, "num_rounds": ROUNDS, "launch_external_process": True}
        job |= {"train_script": str(SITE / "sharded.py"), "train_args": f"{way} {mib} {folder / 'notes'}"}
        job["command"] = (
            f"python3 -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        )
        if way == "ours":
            recipe = StreamingFedAvgRecipe(model=sharded.Layers(mib), **job)
        else:
            model = {"class_path": "sharded.Layers", "args": {"mib": mib}}
            recipe = FedAvgRecipe(model=model, server_expected_format="pytorch", server_memory_gc_rounds=1, **job)
        recipe._job.to_server(Probe(str(folder / "marks.jsonl")))
        recipe.export(name)
        run = simulate(folder / "job", folder, clients=1, variables={"GLOO_SOCKET_IFNAME": "lo"})
        if len(run.marks("saved")) != ROUNDS:
            raise RuntimeError(f"the job did not finish:\n{(folder / 'log.txt').read_text()[-4000:]}")
        saved = torch.load(next(folder.glob("workspace/server/*/app_server/FL_global_model.pt")), mmap=True)["model"]
        if any(abs(tensor.mean() - ROUNDS) > 0.01 for tensor in saved.values()):
            raise RuntimeError("the saved model lacks some of the ranks' steps")
        notes = [json.loads(line) for line in (folder / "notes").read_text().splitlines()]
        times = [mark["time"] for mark in (*run.marks("start"), *run.marks("end"))]
    calls = [call for call in ("receive", "send", "nvflare") if call in notes[0]]
    seconds = {call: statistics.median(each[call][0] for each in notes if each["rank"] == 0) for call in calls}
    grown = {call: max(each[call][1] for each in notes) for call in calls}
    job_mib = max(run.peaks[pid] for pid in run.clients) / MIB
    print(
        f"{way}, {mib} MiB on {ranks} ranks: "
        + "; ".join(f"{call} {seconds[call]:.2f} s and {grown[call]:.0f} MiB" for call in calls)
        + f"; a rank held {max(each['waiting_mib'] for each in notes):.0f} MiB before it received; "
        f"the job process {job_mib:.0f} MiB; the last round {times[-1] - times[-2]:.1f} s",
        flush=True,
    )
    return seconds["receive"] + seconds["send"], max(grown.values()), job_mib


def _compare(mib: int, ranks: int) -> list[bool]:
    (plain, *_), (ours, grown, job) = (_measure(way, mib, ranks) for way in ("plain", "ours"))
    return [
        verdict("receive and send, over torch's broadcast and gather alone", ours / plain, at_most=0.5),
        verdict("the most MiB that a rank grew in either", grown, at_most=100),
        verdict("the job process's MiB", job, at_most=350),
    ]


def large() -> list[bool]:
    return _compare(2048, 4)


def small() -> list[bool]:
    return _compare(128, 3)


if __name__ == "__main__":
    sys.exit(main(__doc__, large, small))
