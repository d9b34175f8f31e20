"""A stock Client API trainer that adds Gaussian noise, or a recorded update, to what it is given or to its own copy."""

import argparse
from collections.abc import Callable
from urllib.parse import unquote

import nvflare.client as flare
import torch
from noise import add_noise, initial, shapes, trained_names, weight
from replay import Recording


def train_one_round(add_update: Callable[..., None], frozen: float, device: str, mib: int, own: dict | None) -> None:
    model, site = flare.receive(), flare.get_site_name()
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"sum": sum(float(tensor.sum()) for tensor in model.params.values())}))
        return
    if flare.is_submit_model():
        flare.send(flare.FLModel(params={name: initial(name + site, shape) for name, shape in shapes(mib).items()}))
        return
    if own is None:
        params = model.params = {name: tensor.to(device) for name, tensor in model.params.items()}
    else:
        own.update({name: torch.empty_like(t, device=device) for name, t in model.params.items() if name not in own})
        params = {name: own[name].copy_(tensor) for name, tensor in model.params.items()}
    for name in trained_names(list(params), frozen):
        add_update(params[name], name, site, model.current_round)
    flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": weight(site, frozen > 0)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--frozen", type=float, default=0.0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=512, help="of the model that it submits for evaluation")
    parser.add_argument("--own-model", action="store_const", const={}, help="keep a model, and load each task into it")
    # The path comes percent-encoded, because NVFlare splits a script's arguments at every space.
    parser.add_argument("--replay", type=unquote, help="a folder of recorded updates, to add in place of noise")
    arguments = parser.parse_args()
    add_update = Recording(arguments.replay).add_update if arguments.replay else add_noise
    torch.set_num_threads(1)  # the sites share the cores
    flare.init()
    while flare.is_running():
        train_one_round(add_update, arguments.frozen, arguments.device, arguments.mib, arguments.own_model)
