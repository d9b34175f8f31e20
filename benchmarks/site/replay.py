"""A model of real tensors, and "training" that adds recorded updates to them. `workload.record` makes the files."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

SITES, ROUNDS = ("site-1", "site-2"), 4
# For each size of model in MiB, which of distilgpt2's six blocks it has. Rows of the embedding make up the rest.
BLOCKS = {128: (0, 2, 3, 5), 256: (0, 1, 2, 3, 4, 5)}


class Recording:
    def __init__(self, folder: str | Path):
        self.folder = Path(folder)
        self.initial_file = self.folder / "initial.safetensors"

    def update_file(self, site: str, round: int) -> Path:
        return self.folder / f"{site}-round-{round}.safetensors"

    def files(self) -> list[Path]:
        return [self.initial_file, *(self.update_file(site, round) for site in SITES for round in range(ROUNDS))]

    def add_update(self, tensor: torch.Tensor, name: str, site: str, round: int, scale: float = 1.0) -> None:
        """One tensor is read at a time, so that the trainer itself needs little memory beyond the model."""
        with safe_open(self.update_file(site, round), "pt") as file:
            tensor.add_(file.get_tensor(name).to(tensor.device), alpha=scale)


class Model(torch.nn.Module):
    def __init__(self, folder: str = "", dtype: str = "float32"):
        super().__init__()
        self.folder, self.dtype = folder, dtype
        for name, tensor in load_file(Recording(folder).initial_file).items():
            self.register_parameter(name, torch.nn.Parameter(tensor.to(getattr(torch, dtype), copy=True)))
