"""Site N adds 4 ** (N - 1) to a model of the dtype that its argument names."""

import sys

import nvflare.client as flare
import torch

model = torch.nn.BatchNorm1d(4).to(getattr(torch, sys.argv[1]))
flare.init()
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    model.weight.data += 4 ** (int(flare.get_site_name()[-1]) - 1)
    flare.send(flare.FLModel(params=model.state_dict()))
