"""The reference workload's model and "training". Both are seeded, so the exact result can be worked out afterwards."""

import zlib

import torch

SIGMA = 0.001
SLICE = 1 << 20


def shapes(mib: int) -> dict[str, tuple[int, int]]:
    """One embedding that is a quarter of the model, and 48 equal layers."""
    layers = {f"layers.{index}": (mib * 4, 1024) for index in range(48)}
    return {"embedding": (mib * 64, 1024), **layers}


def initial(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape).normal_(0, 0.02, generator=_generator(name))


def trained_names(names: list[str], frozen: float) -> list[str]:
    """The last tensors; the others, a share `frozen` of them, are left as they are."""
    ordered = sorted(names, key=lambda name: int(name.partition(".")[2] or -1))
    return ordered[round(frozen * len(ordered)) :]


def add_noise(tensor: torch.Tensor, name: str, site: str, round: int, scale: float = 1.0) -> None:
    """In slices, so that the trainer itself needs no memory beyond the model."""
    generator, noise = _generator(f"{name} {site} {round}"), torch.empty(min(SLICE, tensor.numel()))
    for part in tensor.view(-1).split(SLICE):
        part.add_(noise[: len(part)].normal_(generator=generator).to(part.device), alpha=SIGMA * scale)


def weight(site: str, unequal: bool) -> int:
    return 3 + 4 * int(site.rpartition("-")[2]) if unequal else 1


def _generator(text: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(text.encode()))


class Model(torch.nn.Module):
    def __init__(self, mib: int = 512):
        super().__init__()
        tensors = [initial(name, shape) for name, shape in shapes(mib).items()]
        self.embedding = torch.nn.Parameter(tensors[0])
        self.layers = torch.nn.ParameterList(tensors[1:])
