"""A Client API trainer that adds a little noise to every tensor of any model."""

import nvflare.client as flare
import torch

if __name__ == "__main__":
    torch.set_num_threads(1)  # the sites share the cores
    flare.init()
    noise = 1e-4 * torch.randn(1 << 20)
    while flare.is_running():
        params = flare.receive().params
        for tensor in params.values():
            for part in tensor.view(-1).split(len(noise)):
                part += noise[: len(part)]
            noise = noise.roll(1)
        flare.send(flare.FLModel(params=params))
