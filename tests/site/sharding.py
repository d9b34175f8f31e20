"""A small model with awkward tensors, the ways to spread it over ranks, and a trainer that takes another each round."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from nvflare.apis.filter import Filter
from torch import nn

ROWS = 12


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.up, self.down, self.head = (
            nn.Embedding(7, 6),
            nn.Linear(6, 12),
            nn.Linear(12, 6),
            nn.Linear(6, 7),
        )
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.ones(1, 7))  # most ranks' shards of it are empty
        self.narrow = nn.Embedding(1001, 600).bfloat16().requires_grad_(False)  # it gets a file of its own
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, tokens):
        self.steps += 1
        hidden = self.embedding(tokens) + self.narrow(tokens * 160)[:, -6:].float()
        return self.gain * self.head(self.down(self.up(hidden).tanh()))


class Noting(Filter):
    """Saves the result that a site's filter is given."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def process(self, shareable, fl_ctx):
        torch.save({name: tensor.clone() for name, tensor in shareable["DXO"]["data"].items()}, self.path)
        return shareable


def step(model, site, part=0, parts=1):
    tokens = ((torch.arange(ROWS) * site) % 7).chunk(parts)[part].to(next(model.parameters()).device)
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens), (tokens + site) % 7)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5, foreach=False).step()
    return loss


def spread(layout, device="cpu"):
    """Returns the model, this rank's part of a batch, and the count of such parts."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    rank, size = dist.get_rank(), dist.get_world_size()
    with torch.device("meta" if layout == "meta" else device):
        model = Net()
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model), rank, size
    shape = {"hybrid": (2, size // 2), "fsdp and tp": (size // 2, 2), "tp": (1, size)}.get(layout, (size, 1))
    mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
    if "tp" in layout:
        parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    by_columns = {"shard_placement_fn": lambda _: Shard(1)} if layout == "columns" else {}
    for part, how in ((model.narrow, by_columns), (model, {})) if layout != "tp" else ():
        fully_shard(part, mesh=mesh if layout == "hybrid" else mesh["data"], **how)
    return (model, rank, size) if layout == "hybrid" else (model, rank // shape[1], shape[0])


def train(layouts, device):
    from nvflare_tensor_stream import client

    site, round = int(client.site_name()[-1]), 0
    model, *part = spread(layouts[0], device)
    while task := client.receive(model):
        assert not task.is_training or (task.current_round, task.meta["site_name"]) == (round, f"site-{site}")
        loss = step(model, site, *part) if task.is_training else 0
        client.send(model, num_examples=site, metrics={"loss": loss})
        if task.is_training and (round := round + 1) < min(len(layouts), task.total_rounds):
            model, *part = spread(layouts[round], device)
    print(f"rank {dist.get_rank()} of site-{site} has seen the end", flush=True)


def fail(how):
    import nvflare.client as flare

    from nvflare_tensor_stream import client

    model, *part = spread("fsdp")
    client.receive(model)
    if how == "sends a shard" and dist.get_rank() == 0:
        flare.send(flare.FLModel(params=model.state_dict()))
    if how == "sends alone":
        client.receive(model) if dist.get_rank() else client.send(model, num_examples=1)
    if how == "is killed" and dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raises" and dist.get_rank() == dist.get_world_size() - 1:
        raise KeyError("patient 7")
    if how == "dies" and dist.get_rank() == 1:  # as it writes, so that the result's files exist
        os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    step(model, 1, *part)
    client.send(model, num_examples=1)


if __name__ == "__main__":
    mode, *words = (word.replace("_", " ") for word in sys.argv[1:])
    if mode == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if mode == "cuda" else "gloo")
    fail(*words) if mode == "fail" else train(words, mode)
    dist.destroy_process_group()
