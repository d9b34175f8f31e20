"""`plan`: what a job will cost with each codec, and which to choose."""

from __future__ import annotations

import argparse
import json
import math
import textwrap

from rich.console import Console
from rich.text import Text

from ...options import DTYPES
from ...planning.costs import PlannedJob
from ...planning.plan import Forecast
from ...planning.reading import HUB, PATH, Lora, kind_of, read_model
from ...reporting.grid import Grid, as_table
from ...system.text import printable
from .arguments import duration, positive, rate

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("model", metavar="MODEL", help="a Hub name, a folder, a checkpoint, or a size such as 7B, 350M or 14GB")
    add("--sites", metavar="N", type=positive, default=2, help="how many train in each round (default: 2)")
    add("--link", metavar="RATE", type=rate, default="100mbit", help="each site's, each way (default: 100mbit)")
    add("--server-link", metavar="RATE", type=rate, help="the server's, which the sites share (default: no limit)")
    add("--rounds", metavar="N", type=positive, default=10, help="the number of rounds (default: 10)")
    add("--dtype", type=_dtype, choices=DTYPES, help="the job's (default: the model's own, or float32 for a size)")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--lora", metavar="RANK", type=positive, help="train a new LoRA adapter of this rank")
    part.add_argument("--trained", metavar="SHARE", type=_share, default=1.0, help="how much changes, such as 10%%")
    add("--lora-targets", metavar="NAMES", type=_names, help="all-linear, or such as q_proj,v_proj (default: PEFT's)")
    add("--training-time", metavar="TIME", type=duration, default=0.0, help="of a round, such as 90s or 10min")
    add("--optimizer", type=str.lower, choices=("sgd", "adam", "adagrad"), help="the server's; sgd has momentum")
    add("--external", action="store_true", help="each trainer is a process of its own, as under torchrun")
    add("--ranks", metavar="N", type=positive, default=1, help="shard each site's model over this many processes")
    add("--fp32-results", action="store_true", help="the trainers return a 16-bit model in fp32")
    add("--cached", action=switch, help="whether the sites have the model already (default: only a Hub model)")
    add("--best-model", action=switch, help="whether the server keeps a best model (default: show both)")
    add("--keep-every", metavar="N", type=positive, help="the server also keeps the model of every Nth round")
    add("--json", action="store_true", help="print JSON instead of the tables")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    if args.lora_targets and not args.lora:
        args.refuse("--lora-targets needs --lora RANK")
    plan = make_plan(args)
    if args.json:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        _show(plan, Console())
    return 0


def make_plan(args: argparse.Namespace) -> Forecast:
    kind, lora = kind_of(args.model), Lora(args.lora, args.lora_targets or ()) if args.lora else None
    job = PlannedJob(
        read_model(args.model, args.dtype, lora),
        args.sites,
        args.rounds,
        args.link,
        args.server_link or math.inf,
        args.trained,
        args.training_time,
        new_adapter=bool(lora),
        cached=not lora and (kind == HUB if args.cached is None else args.cached),
        external=args.external or args.ranks > 1,
        optimizer=args.optimizer,
        fp32_results=args.fp32_results,
        best_model=args.best_model,
        carries_its_start=kind == PATH,
        ranks=args.ranks,
        keep_every=args.keep_every,
    )
    return Forecast(job, args.model, kind, args.dtype, lora)


def _show(plan: Forecast, console: Console) -> None:
    def say(text: str, style: str = "", first: str = "", later: str = "") -> None:
        wrapper = textwrap.TextWrapper(console.width, first, later, break_on_hyphens=False, break_long_words=False)
        console.print(Text(wrapper.fill(printable(text)), style), soft_wrap=True)

    for line in plan.headline():
        say(line)
    console.print()
    say(plan.recommendation(), "bold")
    for label, line in zip(("Add this to your job:", "Or start a new one:"), plan.lines(), strict=False):
        console.print(Text(f"\n{label}\n  {printable(line)}"), soft_wrap=True)
    for headers, rows in plan.tables():
        console.print()
        console.print(as_table(Grid(headers, rows)))
    console.print()
    say("A range depends on the data. This plan assumes:")
    for assumption in plan.assumptions():
        say(assumption, first="- ", later="  ")


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.1 or 10%, not {text!r}")
    return share
