"""A stock trainer that loads a transformers model strictly, and takes one step on a fixed batch."""

import sys

import nvflare.client as flare
import torch
import transformers


def loss_of(model: torch.nn.Module) -> torch.Tensor:
    tokens = torch.arange(1000, 1032).reshape(2, 16)
    labels = torch.tensor([0, 1]) if "Classification" in type(model).__name__ else tokens
    return model.eval()(input_ids=tokens, labels=labels).loss


if __name__ == "__main__":
    flare.init()
    model = getattr(transformers, sys.argv[2]).from_pretrained(sys.argv[1])
    while flare.is_running():
        model.load_state_dict(flare.receive().params, strict=True)
        model.zero_grad()
        (loss := loss_of(model)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters(), 0.01).step()
        flare.send(flare.FLModel(params=model.state_dict(), metrics={"loss": loss.item()}))
