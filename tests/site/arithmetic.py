"""A model and a kind of training whose outcome a test can work out."""

import zlib

import torch

SIZE = 30_000
WEIGHTS = {"site-1": 1, "site-2": 2, "site-3": 4}


def noise(*seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode())))


def step(site, round):
    return 0.01 * noise(site, round)


def mean_step(round, sites):
    return sum(WEIGHTS[site] * step(site, round) for site in sites) / sum(WEIGHTS[site] for site in sites)


class Net(torch.nn.Module):
    """Its two tensors are named after the workflow that trains it. Nobody changes the second."""

    def __init__(self, name="plain"):
        super().__init__()
        self.name = name
        self.register_parameter(name, torch.nn.Parameter(noise(name)))
        self.register_parameter(f"{name}_frozen", torch.nn.Parameter(noise(name, "frozen")))
