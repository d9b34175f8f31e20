"""Fine-tunes a causal language model that no process holds whole, with FSDP2. torchrun starts it on every rank."""

import argparse
import itertools
import os

import corpus
import models
import torch
import torch.distributed as dist
from flags import parser
from nvflare.client.tracking import SummaryWriter
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from nvflare_tensor_stream import client
from nvflare_tensor_stream.mx import set_seed


def sharded_model(args: argparse.Namespace, device: torch.device) -> torch.nn.Module:
    """Returns the job's model, sharded and without values. `client.receive` fills each rank's own shards."""
    model = client.load_model(device_map="meta", torch_dtype=torch.float32)  # in bf16, small steps would be lost
    if args.train_layers:
        models.freeze_all_but_last(model, args.train_layers)
    in_bf16 = args.dtype == "bf16" and device.type == "cuda"  # most CPUs emulate bf16, many times slower
    for part in (*models.layers_of(model), model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if in_bf16 else None, torch.float32))
    return model


def main(args: argparse.Namespace) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group()
    site, rank, ranks = client.site_name(), dist.get_rank(), dist.get_world_size()
    set_seed((args.seed * args.clients + corpus.site_index(site, args.clients)) * ranks + rank)

    texts = corpus.documents(args.data, site, args.clients)
    train_set, held_out = corpus.token_blocks(texts, AutoTokenizer.from_pretrained(args.model), args.length)
    batches = iter(DataLoader(corpus.Endless(train_set), args.batch_size))  # each rank shuffles in its own order
    model = sharded_model(args, device)

    def loss_of(blocks: torch.Tensor) -> torch.Tensor:
        return model(input_ids=blocks.to(device), labels=blocks.to(device)).loss

    while task := client.receive(model):
        with torch.no_grad():  # every rank has to take part in each pass, so all measure the same blocks
            model.eval()
            loss = sum(loss_of(it).item() * len(it) for it in DataLoader(held_out, args.batch_size)) / len(held_out)
        if rank == 0:
            SummaryWriter().add_scalar("loss", loss, task.current_round)
        optimizer = torch.optim.AdamW([it for it in model.train().parameters() if it.requires_grad], args.learning_rate)
        for blocks in itertools.islice(batches, args.steps if task.is_training else 0):
            loss_of(blocks).backward()
            optimizer.step()
            optimizer.zero_grad()
        client.send(model, num_examples=len(train_set), metrics={"eval_loss": loss})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(parser.parse_args())
