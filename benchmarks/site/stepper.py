"""Adds a seeded step to every tensor, and takes its time. Arguments: seconds, site-3's seconds, a round that raises."""

import sys
import time
import zlib

import nvflare.client as flare
import torch


def step(site: str, round: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{site} {round} {name}".encode()))
    return 0.01 * torch.randn(tensor.shape, generator=generator)


if __name__ == "__main__":
    seconds, seconds_of_the_third, bad_round = map(float, sys.argv[1:])
    flare.init()
    site = flare.get_site_name()
    while flare.is_running():
        task = flare.receive()
        if (site, task.current_round) == ("site-2", bad_round):
            raise ValueError("this site's data are damaged")
        time.sleep(seconds_of_the_third if site == "site-3" else seconds)
        params = {name: value + step(site, task.current_round, name, value) for name, value in task.params.items()}
        flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": int(site[-1])}))
