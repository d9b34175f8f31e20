"""A model of real tensors, and "training" that adds recorded updates to them. `workload.record` makes the files."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

MIB, SITES, ROUNDS = 128, ("site-1", "site-2"), 4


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
    def __init__(self, folder: str = ""):
        super().__init__()
        self.folder = folder
        for name, tensor in load_file(Recording(folder).initial_file).items():
            self.register_parameter(name, torch.nn.Parameter(tensor.clone()))
