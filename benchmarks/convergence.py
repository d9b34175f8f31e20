"""What the lossy codecs cost training, in one process: python -m benchmarks.convergence

Each workload runs FedAvg through the real transfer ends and the real mean, once with `raw` and once with a lossy codec.
"Lost" is the share of `raw`'s gain in held-out loss that the codec gave up. Bytes are those after the first round.
"""

from __future__ import annotations

import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.fold.samples import Bearings
from nvflare_tensor_stream.journal import Update
from nvflare_tensor_stream.reporting.outliers import Outlier, Outliers
from nvflare_tensor_stream.scratch.folder import Folder
from tests.ends import Federation

from .harness import main, verdict

MOST_LOST, MOST_BYTES = 1, 2.2  # per cent
DISTILGPT2 = "distilbert/distilgpt2"


class Workload(NamedTuple):
    model: nn.Module  # its parameters that need a gradient travel
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    loss: Callable[[int], Tensor]  # of a site's next batch, which it draws from torch's generator
    held_out: Callable[[], Tensor]  # one loss, or one for each group of weights
    sites: int
    rounds: int
    steps: int
    dtype: torch.dtype = torch.float32  # of the global model and the results. Training is in fp32
    counts: Sequence[int] = ()  # each site's weight. By default they are equal


class Outcome(NamedTuple):
    gain: Tensor
    share: float  # of fp32's bytes, in per cent
    outliers: list[Outlier]  # that the report would name


def federate(
    make: Callable[[], Workload], codec: str, seed: int = 0, scale: Callable[[int, int], float] = lambda *_: 1
) -> Outcome:
    """Runs a workload. Each update is multiplied by `scale(round, site)` before it is sent."""
    torch.manual_seed(seed)
    job = make()
    weights = {name: each for name, each in job.model.named_parameters() if each.requires_grad}
    sites = [f"site-{number}" for number in range(job.sites)]

    @torch.no_grad()
    def load(model: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            weight.copy_(model[name])

    @torch.no_grad()
    def held_out(model: dict[str, Tensor]) -> Tensor:
        load(model)
        return job.held_out()

    def current() -> dict[str, Tensor]:
        return {name: weight.detach().to(job.dtype, copy=True) for name, weight in weights.items()}

    def train(model: dict[str, Tensor], site: int) -> dict[str, Tensor]:
        load(model)
        optimizer = job.optimizer(weights.values())
        for _ in range(job.steps):
            job.loss(site).backward()
            optimizer.step()
            optimizer.zero_grad()
        return current()

    with tempfile.TemporaryDirectory(prefix="tensor-stream-bench-") as root:
        federation = Federation(Path(root), codec=codec, chunk_bytes=1 << 20, threads=1, timeout=600)
        sums = Folder(Path(root, "sums"))
        model, remainders = Mean(current(), sums).result(Output({})), {}
        before = held_out(model)
        counts, bearings, judge, outliers = (
            dict(zip(sites, job.counts or [1] * job.sites, strict=True)),
            Bearings(),
            Outliers(),
            [],
        )
        for round in range(job.rounds):
            fold = Mean(model, sums, threads=1)
            fold.remainders = remainders
            for number, site in enumerate(sites):
                task = federation.fetch(site, model, audience=sites, packed=True)
                trained = train(task.model, number)
                if (factor := scale(round, number)) != 1:
                    trained = {name: old + factor * (trained[name] - old) for name, old in task.model.items()}
                result = task.submit(trained)
                fold.add(fold.check(result, lambda _: True, is_difference=False, weight=counts[site]), site)
            model, remainders = fold.result(Output({})), fold.remainders
            found = bearings.of(fold.samples, counts)
            outliers += judge.among(round, {site: Update(None, counts[site], *each) for site, each in found.items()})
        later = [meter.wire_bytes for meter in federation.meters[2 * job.sites :]]
        share = 100 * mean(later) / (4 * sum(map(torch.numel, weights.values())))
        return Outcome(before - held_out(model), share, outliers)


def lost(exact: Outcome, lossy: Outcome) -> float:
    """Returns the per cent of the gain that was lost, by the group of weights that lost most."""
    return 100 * float((1 - lossy.gain / exact.gain).max())


def compare(
    name: str, make: Callable[[], Workload], codecs: Iterable[str] = ("compact",), seeds: int = 1
) -> list[bool]:
    """Judges each codec by the mean of the seeds."""
    exact, verdicts = [federate(make, "raw", seed) for seed in range(seeds)], []
    for codec in codecs:
        runs = [federate(make, codec, seed) for seed in range(seeds)]
        losses, share = list(map(lost, exact, runs)), mean(run.share for run in runs)
        print(f"{name}, {codec}: lost {', '.join(f'{each:.2f}%' for each in losses)}; {share:.2f}% of fp32's bytes")
        verdicts.append(verdict(f"{name}, {codec}, % of the gain lost", mean(losses), at_most=MOST_LOST))
        verdicts.append(
            verdict(f"{name}, updates that are named", sum(len(run.outliers) for run in exact + runs), at_most=0)
        )
    return verdicts


def regression(shape: tuple[int, ...], axis: int, sizes: tuple[float, ...]) -> Workload:
    """Makes a tensor whose slices along an axis have these sizes in turn. Each size's error is scored on its own."""
    group = torch.arange(shape[axis]) % len(sizes)
    scale = torch.tensor(sizes)[group].view(-1, *[1] * (len(shape) - axis - 1))
    model = nn.ParameterList([torch.randn(shape) * scale])
    target = model[0].detach() + 0.3 * torch.randn(shape) * scale

    def loss(_: int) -> Tensor:
        return (model[0] - target - 0.1 * torch.randn(shape) * scale).square().sum() / 2

    def held_out() -> Tensor:
        errors = ((model[0] - target) / scale).square().movedim(axis, 0)
        return torch.stack([errors[group == each].mean() for each in range(len(sizes))])

    return Workload(model, partial(torch.optim.SGD, lr=0.1), loss, held_out, sites=3, rounds=20, steps=1)


def experts(share: float) -> Workload:
    """Makes one tensor of eight linear experts, the last of which gets this share of the tokens. Each is scored."""
    model = nn.ParameterList([torch.randn(8, 96, 128)])
    target, shares = model[0].detach() + 0.3 * torch.randn(8, 96, 128), torch.tensor([(1 - share) / 7] * 7 + [share])

    def loss(_: int) -> Tensor:
        counts = torch.multinomial(shares, 512, replacement=True).bincount(minlength=8).tolist()
        errors = (torch.randn(count, 96) @ each for count, each in zip(counts, model[0] - target, strict=True))
        return sum(each.square().sum() for each in errors) / 1024

    def held_out() -> Tensor:
        return (model[0] - target).square().mean((1, 2))

    return Workload(model, partial(torch.optim.SGD, lr=1), loss, held_out, sites=3, rounds=20, steps=2)


def byte_transformer() -> Workload:
    """Makes a model of two layers that learns from scratch, at each site from one package of Python's library."""
    library, length, width = Path(sysconfig.get_path("stdlib")), 32, 128
    files = (sorted((library / name).rglob("*.py"))[:30] for name in ("asyncio", "email", "pydoc_data"))
    texts = (b" ".join(b"".join(map(Path.read_bytes, each)).split())[:200_000] for each in files)
    data = [_shuffled_blocks(torch.tensor(list(text)), length + 1) for text in texts]
    tables = [nn.Embedding.from_pretrained(0.1 * torch.randn(count, width), freeze=False) for count in (256, length)]
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)]
    head, mask = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256)), torch.ones(length, length).triu(1).bool()

    def loss(tokens: Tensor) -> Tensor:
        hidden = tables[0](tokens[:, :-1]) + tables[1].weight
        for layer in layers:
            hidden = layer(hidden, mask, is_causal=True)
        return cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten())

    return Workload(
        nn.ModuleList([*tables, *layers, head]),
        partial(torch.optim.AdamW, lr=2e-3, fused=True),
        lambda site: loss(data[site][torch.randint(256, len(data[site]), (8,))]),
        lambda: loss(torch.cat([blocks[:256] for blocks in data])),
        sites=3,
        rounds=30,
        steps=8,
    )


def whole_distilgpt2() -> Workload:
    model, data = _distilgpt2(), _reference()

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    return Workload(
        model,
        partial(torch.optim.AdamW, lr=1e-4, fused=True),
        lambda site: loss(data[site][torch.randint(2, len(data[site]), (2,))]),
        lambda: loss(torch.cat([blocks[:2] for blocks in data])),
        sites=2,
        rounds=3,
        steps=5,
    )


def last_block(rate: float) -> Workload:
    """Makes distilgpt2's last block train in bf16. The softmax is over only the tokens that the text has."""
    body, data = _distilgpt2().transformer.requires_grad_(False), [blocks[:64] for blocks in _reference()]
    vocabulary, labels = torch.stack(data).unique(return_inverse=True)
    block, head, inputs = body.h[-1].requires_grad_(), body.wte.weight[vocabulary], _last_inputs()
    body.h = body.h[-1:]
    body.wpe.weight.zero_()

    def loss(site: int, at: Tensor) -> Tensor:
        hidden = body(inputs_embeds=inputs[site][at], use_cache=False).last_hidden_state
        return cross_entropy((hidden[:, :-1] @ head.T).flatten(0, 1), labels[site, at, 1:].flatten())

    return Workload(
        block,
        partial(torch.optim.AdamW, lr=rate, fused=True),
        lambda site: loss(site, torch.randint(16, 64, (2,))),
        lambda: (loss(0, torch.arange(16)) + loss(1, torch.arange(16))) / 2,
        sites=2,
        rounds=15,
        steps=3,
        dtype=torch.bfloat16,
    )


def _shuffled_blocks(tokens: Tensor, length: int) -> Tensor:
    blocks = tokens.unfold(0, length, length)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]


def _distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DISTILGPT2).eval()


@cache
def _reference() -> list[Tensor]:
    """Returns each of two sites' blocks of tokens, from the language reference that ships with Python."""
    from transformers import AutoTokenizer

    from jobs.causal_lm.corpus import documents

    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2)
    texts = (documents(None, site, 2)[0] for site in ("site-1", "site-2"))
    return [_shuffled_blocks(torch.tensor(tokenizer(text, verbose=False).input_ids), 64) for text in texts]


@cache
@torch.no_grad()
def _last_inputs() -> list[Tensor]:
    with torch.random.fork_rng():  # only the first run gets here, and it must draw the same batches as the others
        body = _distilgpt2().transformer
        return [body(blocks[:64], output_hidden_states=True).hidden_states[-2] for blocks in _reference()]


UNEVEN = {
    "rows of 1, 0.1 and 0.01": partial(regression, (384, 256), 0, (1, 0.1, 0.01)),
    "rows of 1 and 0.4": partial(regression, (384, 256), 0, (1, 0.4)),
    "columns of 1 to 0.0001": partial(regression, (384, 256), 1, (1, 0.1, 0.01, 0.001, 0.0001)),
    "input channels of 1 to 0.001": partial(regression, (128, 64, 3, 3), 1, (1, 0.1, 0.01, 0.001)),
    "an expert with 1.5% of the tokens": partial(experts, 0.015),
}


def uneven() -> list[bool]:
    return [met for name, make in UNEVEN.items() for met in compare(name, make, ("compact", "mxfp4"))]


def bf16() -> list[bool]:
    return [met for rate in (1e-5, 3e-5, 1e-4) for met in compare(f"bf16 at {rate}", partial(last_block, rate))]


def scratch() -> list[bool]:
    return compare("a byte-level transformer", byte_transformer, seeds=4)


def size() -> list[bool]:
    run = federate(whole_distilgpt2, "compact")
    return [
        verdict("distilgpt2, compact, % of fp32's bytes", run.share, at_most=MOST_BYTES),
        verdict("distilgpt2, updates that are named", len(run.outliers), at_most=0),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(__doc__, uneven, bf16, scratch, size))
