"""The reference workload as an NVFlare job, in each of the forms that are compared."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import add_experiment_tracking
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import StreamingFedAvgRecipe, enable_streaming
from nvflare_tensor_stream.data import InfiniteDataLoader
from nvflare_tensor_stream.options import CODECS

SITE = Path(__file__).parent / "site"
sys.path.insert(0, str(SITE))

import noise  # noqa: E402
import replay  # noqa: E402
from probe import Probe, loopback_bytes  # noqa: E402

__all__ = ["SITE", "Case", "Probe", "distance_from_exact", "export", "loopback_bytes", "noise", "record"]

_OPTIMIZERS = {"adam": torch.optim.Adam}
PEERS = ("plain", "tuned", "streamers", "float16")

_CAUSAL_LM = Path(__file__).resolve().parents[1] / "jobs" / "causal_lm"
_RECORDED_MODEL = "distilbert/distilgpt2"
# The settings of the accuracy benchmark's distilgpt2 jobs.
_STEPS, _BATCH_SIZE, _LENGTH, _LEARNING_RATE = 5, 4, 64, 1e-4


@dataclass(frozen=True)
class Case:
    variant: str  # one of PEERS, or one of our codecs
    mib: int = 512  # in fp32
    clients: int = 2
    rounds: int = 4
    mbit: int = 0  # the link's rate in each direction, shared by all sites; 0 leaves loopback as it is
    frozen: float = 0.0  # with any frozen, the clients' weights are unequal too
    sampled: int = 0  # how many of the clients take part in a round, if not all
    disk: bool = False  # StreamingFedAvgRecipe with the model in a file, and not the one line in NVFlare's recipe
    device: str = "cpu"  # where the trainers keep their model, and return it from
    external: bool = False  # each trainer is a process of its own
    own_model: bool = False  # the trainers copy the model into one of their own, as with load_state_dict
    optimizer: str | None = None  # DiskAggregator's
    tracked: bool = False  # with a TensorBoard receiver, and with the time spent on comparing updates noted
    replay: Path | None = None  # the absolute path of the recordings, whose model and updates replace the noise
    dtype: str = "float32"  # of a replayed model

    def __post_init__(self) -> None:
        fits = self.mib in replay.BLOCKS and self.clients <= len(replay.SITES) and self.rounds <= replay.ROUNDS
        if self.replay and (self.frozen or not fits):
            raise ValueError(
                f"a recording has one of {list(replay.BLOCKS)} MiB with nothing frozen, {len(replay.SITES)} sites and "
                f"{replay.ROUNDS} rounds, so it cannot serve {self}"
            )

    def __str__(self) -> str:
        extras = {f"{self.mbit} Mbit/s": self.mbit, f"{self.frozen:.0%} frozen": self.frozen, "on disk": self.disk}
        extras[f"{self.sampled} sampled"] = self.sampled
        extras[f"trained on {self.device}"] = self.device != "cpu"
        extras[f"with {self.optimizer}"] = self.optimizer
        extras |= {"external trainers": self.external, "trainers with their own model": self.own_model}
        extras[f"replayed in {self.dtype}"] = self.replay
        words = [self.variant, f"{self.model_mib} MiB", f"{self.clients} clients", f"{self.rounds} rounds"]
        return ", ".join(words + [text for text, present in extras.items() if present])

    @property
    def model_mib(self) -> int:
        return self.mib * getattr(torch, self.dtype).itemsize // 4

    @property
    def recording(self) -> replay.Recording:
        return replay.Recording(self.replay / str(self.mib))

    @property
    def environment(self) -> dict[str, str]:
        return {"MALLOC_ARENA_MAX": "4"} if self.variant == "tuned" else {}


def record(folder: Path) -> None:
    """Fine-tunes distilgpt2 by FedAvg and saves each site's update of each round, unless the folder has them all."""
    recordings = {mib: replay.Recording(folder / str(mib)) for mib in replay.BLOCKS}
    if all(path.exists() for recording in recordings.values() for path in recording.files()):
        return
    print(f"recording the updates of {_RECORDED_MODEL} in {folder}", flush=True)
    for update, tensors in _fine_tune():
        for mib, recording in recordings.items():
            path = recording.update_file(*update) if update else recording.initial_file
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(_replayed_part(tensors, mib), unfinished := path.with_suffix(".part"))
            unfinished.replace(path)


def _fine_tune() -> Iterator[tuple[tuple[str, int] | None, dict[str, torch.Tensor]]]:
    """Yields the first model, and then each update with its site and round. It trains on the text of jobs/causal_lm."""
    sys.path.insert(0, str(_CAUSAL_LM))
    import corpus
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer, batches = AutoTokenizer.from_pretrained(_RECORDED_MODEL), {}
    for site in replay.SITES:
        blocks, _ = corpus.token_blocks(corpus.documents(None, site, len(replay.SITES)), tokenizer, _LENGTH)
        batches[site] = InfiniteDataLoader(torch.utils.data.DataLoader(blocks, _BATCH_SIZE, shuffle=True))

    model = AutoModelForCausalLM.from_pretrained(_RECORDED_MODEL).float()
    local = model.transformer.state_dict()  # shares the model's memory; the head is tied to the embedding
    weights = {name: tensor.clone() for name, tensor in local.items()}
    yield None, weights
    for round in range(replay.ROUNDS):
        updates = []
        for site in replay.SITES:
            model.transformer.load_state_dict(weights)
            _train(model, batches[site])
            updates.append({name: local[name] - tensor for name, tensor in weights.items()})
            yield (site, round), updates[-1]
        for name, tensor in weights.items():
            tensor += sum(update[name] for update in updates) / len(updates)


def _train(model: torch.nn.Module, batches: InfiniteDataLoader) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=_LEARNING_RATE, fused=True)
    for _ in range(_STEPS):
        tokens = next(batches)
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _replayed_part(tensors: dict[str, torch.Tensor], mib: int) -> dict[str, torch.Tensor]:
    """Returns whole blocks, and as many rows of the embedding as bring them to that size.

    The rows are evenly spaced, since the vocabulary has its frequent tokens first. A parameter's name can have no dot.
    """
    prefixes = tuple(f"h.{index}." for index in replay.BLOCKS[mib])
    part = {name.replace(".", "_"): tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
    embedding = tensors["wte.weight"]
    rows = ((mib << 20) - sum(tensor.nbytes for tensor in part.values())) // embedding[0].nbytes
    return {**part, "wte_weight": embedding[torch.arange(rows) * len(embedding) // rows]}


def _initial_tensors(case: Case) -> Iterator[tuple[str, torch.Tensor]]:
    if case.replay:
        tensors = load_file(case.recording.initial_file)
        return ((name, tensor.to(getattr(torch, case.dtype))) for name, tensor in tensors.items())
    return ((name, noise.initial(name, shape)) for name, shape in noise.shapes(case.mib).items())


def _read_into_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass


def export(case: Case, folder: Path) -> Path:
    if case.variant not in (*PEERS, *CODECS):
        raise ValueError(f"unknown variant {case.variant!r}")
    arguments = {"model": {"class_path": "noise.Model", "args": {"mib": case.mib}}}
    train_args = f"--frozen {case.frozen} --device {case.device}" + " --own-model" * case.own_model
    if case.replay:
        given = {"folder": str(case.recording.folder), "dtype": case.dtype}
        arguments = {"model": {"class_path": "replay.Model", "args": given}}
        train_args += f" --replay {quote(given['folder'])}"
        for path in case.recording.files():  # so that no timed round waits for the disk to read one
            _read_into_page_cache(path)
    if case.disk:
        checkpoint = folder / "initial.safetensors"
        save_file(dict(_initial_tensors(case)), checkpoint)
        with checkpoint.open() as file:  # the server reads it from the disk, on its own account
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        arguments = {"model": checkpoint, "optimizer": case.optimizer, "codec": case.variant}
    if case.variant == "tuned":
        arguments.update(enable_tensor_disk_offload=True, server_memory_gc_rounds=1, client_memory_gc_rounds=1)
    recipe = (StreamingFedAvgRecipe if case.disk else FedAvgRecipe)(
        name="job",
        min_clients=case.sampled or case.clients,
        num_rounds=case.rounds,
        train_script=str(SITE / "trainer.py"),
        train_args=train_args,
        launch_external_process=case.external,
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
    elif case.variant in CODECS and not case.disk:
        enable_streaming(recipe, codec=case.variant)
    recipe.export(str(folder))
    return folder / "job"


def distance_from_exact(case: Case, workspace: Path, sites: list[set[str]]) -> float:
    """How far the saved model is from exact FedAvg, over how far exact FedAvg moved. `sites` are each round's."""
    (path,) = workspace.glob("server/*/app_server/FL_global_model.*")
    load = safe_open(path, "pt").get_tensor if case.disk else torch.load(path, mmap=True)["model"].get
    weights = {f"site-{n}": noise.weight(f"site-{n}", case.frozen > 0) for n in range(1, case.clients + 1)}
    add_update = case.recording.add_update if case.replay else noise.add_noise
    names = list(noise.shapes(case.mib))
    frozen = set(names) - set(noise.trained_names(names, case.frozen))
    wrong = moved = 0.0
    for name, initial in _initial_tensors(case):
        change = torch.zeros_like(initial := initial.float())
        optimizer = _OPTIMIZERS[case.optimizer]([change]) if case.optimizer else None
        for round in range(0 if name in frozen else case.rounds):
            present, step = sites[round] or weights, torch.zeros_like(initial) if optimizer else change
            for site in present:
                add_update(step, name, site, round, weights[site] / sum(weights[each] for each in present))
            if optimizer:
                change.grad = step.neg_()
                optimizer.step()
        moved += _squares(change)
        wrong += _squares(change.add_(initial).sub_(load(name)))
    return math.sqrt(wrong / moved)


def _squares(tensor: torch.Tensor) -> float:
    return sum(float(part.double().square().sum()) for part in tensor.view(-1).split(noise.SLICE))
