"""The reference workload as an NVFlare job, in each of the forms that are compared."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import add_experiment_tracking
from safetensors import safe_open
from safetensors.torch import save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming
from nvflare_tensor_stream.options import CODECS

SITE = Path(__file__).parent / "site"
sys.path.insert(0, str(SITE))

import noise  # noqa: E402
from probe import Probe, loopback_bytes  # noqa: E402

__all__ = ["SITE", "Case", "Probe", "distance_from_exact", "export", "loopback_bytes", "noise"]

_OPTIMIZERS = {"adam": torch.optim.Adam}
PEERS = ("plain", "tuned", "streamers", "float16")


@dataclass(frozen=True)
class Case:
    variant: str  # one of PEERS, or one of our codecs
    mib: int = 512
    clients: int = 2
    rounds: int = 4
    mbit: int = 0  # the link's rate, shared by all sites; 0 leaves loopback as it is
    frozen: float = 0.0  # with any frozen, the clients' weights are unequal too
    sampled: int = 0  # how many of the clients take part in a round, if not all
    disk: bool = False  # DiskAggregator and SafetensorsPersistor
    device: str = "cpu"  # where the trainers keep their model, and return it from
    optimizer: str | None = None  # DiskAggregator's
    tracked: bool = False  # with a TensorBoard receiver, and with the time spent on reporting noted

    def __str__(self) -> str:
        extras = {f"{self.mbit} Mbit/s": self.mbit, f"{self.frozen:.0%} frozen": self.frozen, "on disk": self.disk}
        extras[f"{self.sampled} sampled"] = self.sampled
        extras[f"trained on {self.device}"] = self.device != "cpu"
        extras[f"with {self.optimizer}"] = self.optimizer
        words = [self.variant, f"{self.mib} MiB", f"{self.clients} clients", f"{self.rounds} rounds"]
        return ", ".join(words + [text for text, present in extras.items() if present])

    @property
    def environment(self) -> dict[str, str]:
        return {"MALLOC_ARENA_MAX": "4"} if self.variant == "tuned" else {}


def export(case: Case, folder: Path) -> Path:
    if case.variant not in (*PEERS, *CODECS):
        raise ValueError(f"unknown variant {case.variant!r}")
    arguments = {"model": {"class_path": "noise.Model", "args": {"mib": case.mib}}}
    if case.disk:
        checkpoint = folder / "initial.safetensors"
        save_file({name: noise.initial(name, shape) for name, shape in noise.shapes(case.mib).items()}, checkpoint)
        with checkpoint.open() as file:  # the server reads it from the disk, on its own account
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        aggregator = DiskAggregator(optimizer=case.optimizer)
        arguments = {"aggregator": aggregator, "model_persistor": SafetensorsPersistor(checkpoint)}
    if case.variant == "tuned":
        arguments.update(enable_tensor_disk_offload=True, server_memory_gc_rounds=1, client_memory_gc_rounds=1)
    recipe = FedAvgRecipe(
        name="job",
        min_clients=case.sampled or case.clients,
        num_rounds=case.rounds,
        train_script=str(SITE / "trainer.py"),
        train_args=f"--frozen {case.frozen} --device {case.device}",
        server_expected_format="pytorch",
        **arguments,
    )
    recipe._job.to_server(Probe(str(folder / "marks.jsonl"), case.variant == "tuned", case.tracked))
    if case.variant == "tuned":
        recipe._job.to_server({"server": {"task_request_interval": 0.1}})
    if case.tracked:
        add_experiment_tracking(recipe, "tensorboard")
    if case.variant == "streamers":
        recipe.enable_tensor_streaming()
    elif case.variant == "float16":
        from nvflare.app_opt.pt.quantization.dequantizer import ModelDequantizer
        from nvflare.app_opt.pt.quantization.quantizer import ModelQuantizer

        recipe.add_server_output_filter(ModelQuantizer(quantization_type="float16"), tasks=["train"])
        recipe.add_client_input_filter(ModelDequantizer(), tasks=["train"])
        recipe.add_client_output_filter(ModelQuantizer(quantization_type="float16"), tasks=["train"])
        recipe.add_server_input_filter(ModelDequantizer(), tasks=["train"])
    elif case.variant in CODECS:
        enable_streaming(recipe, codec=case.variant)
    recipe.export(str(folder))
    return folder / "job"


def distance_from_exact(case: Case, workspace: Path, sites: list[set[str]]) -> float:
    """How far the saved model is from exact FedAvg, over how far exact FedAvg moved. `sites` are each round's."""
    (path,) = workspace.glob("server/*/app_server/FL_global_model.*")
    load = safe_open(path, "pt").get_tensor if case.disk else torch.load(path, mmap=True)["model"].get
    weights = {f"site-{n}": noise.weight(f"site-{n}", case.frozen > 0) for n in range(1, case.clients + 1)}
    trained = noise.trained_names(list(noise.shapes(case.mib)), case.frozen)
    wrong = moved = 0.0
    for name, shape in noise.shapes(case.mib).items():
        change = torch.zeros(shape)
        optimizer = _OPTIMIZERS[case.optimizer]([change]) if case.optimizer else None
        for round in range(case.rounds if name in trained else 0):
            present, step = sites[round] or weights, torch.zeros(shape) if optimizer else change
            for site in present:
                noise.add_noise(step, name, site, round, weights[site] / sum(weights[each] for each in present))
            if optimizer:
                change.grad = step.neg_()
                optimizer.step()
        moved += _squares(change)
        wrong += _squares(change.add_(noise.initial(name, shape)).sub_(load(name)))
    return math.sqrt(wrong / moved)


def _squares(tensor: torch.Tensor) -> float:
    return sum(float(part.double().square().sum()) for part in tensor.view(-1).split(noise.SLICE))
