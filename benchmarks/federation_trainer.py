"""The model and trainer of the benchmarks on a POC. Each update is seeded, so the right result can be computed."""

import zlib

import torch

LAYER_MIB, ROWS = 8, 2048


class Model(torch.nn.ParameterList):
    def __init__(self, mib: int, rows: int = ROWS) -> None:
        """With fewer rows, each layer is that much smaller than `LAYER_MIB`."""
        generator = torch.Generator().manual_seed(0)
        super().__init__(0.02 * torch.randn(rows, 1024, generator=generator) for _ in range(mib // LAYER_MIB))


def update(site: str, round_number: int, key: str, rows: int = ROWS) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{site} {round_number} {key}".encode()))
    return 0.001 * torch.randn(rows, 1024, generator=generator)


def main() -> None:
    import nvflare.client as flare

    flare.init()
    while flare.is_running():
        task = flare.receive()
        params = {
            key: value + update(flare.get_site_name(), task.current_round, key, len(value))
            for key, value in task.params.items()
        }
        flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": 1}))


if __name__ == "__main__":
    main()
