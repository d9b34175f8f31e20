"""The model and trainer of benchmarks/federation.py. Each update is seeded, so the right result can be computed."""

import zlib

import torch

LAYER_MIB = 8


class Model(torch.nn.ParameterList):
    def __init__(self, mib: int) -> None:
        generator = torch.Generator().manual_seed(0)
        super().__init__(0.02 * torch.randn(2048, 1024, generator=generator) for _ in range(mib // LAYER_MIB))


def update(site: str, round_number: int, key: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{site} {round_number} {key}".encode()))
    return 0.001 * torch.randn(2048, 1024, generator=generator)


def main() -> None:
    import nvflare.client as flare

    flare.init()
    while flare.is_running():
        task = flare.receive()
        params = {
            key: value + update(flare.get_site_name(), task.current_round, key) for key, value in task.params.items()
        }
        flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": 1}))


if __name__ == "__main__":
    main()
