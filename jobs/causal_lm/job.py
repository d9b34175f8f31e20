"""Federated fine-tuning of a Hugging Face language model on each site's own text. Simulates the job, or exports it."""

import argparse
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from urllib.parse import quote

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.options import CODECS

NAME = "causal_lm"
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
OPTIMIZERS = {"sgd": {"lr": 0.7, "momentum": 0.9, "nesterov": True}, "adam": {"lr": 3e-4}, "adagrad": {"lr": 3e-4}}
TORCHRUN = "python3 -u -m torch.distributed.run --standalone --local-addr 127.0.0.1"
TRAINER_ARGS = "model data dtype learning_rate train_layers lora clients steps batch_size length seed"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def absolute(text: str) -> str:
    if (path := os.path.expanduser(text)).startswith("~"):
        raise argparse.ArgumentTypeError(f"{text} starts with no user's home on this machine")
    return os.path.abspath(path)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder (%(default)s)")
    add("--dtype", choices=DTYPES, type=str.lower, default="fp32", help="of the global model and a GPU's passes (fp32)")
    add("--data", type=absolute, metavar="DIR", help="text in DIR/SITE_NAME, or else DIR (Python's language reference)")
    add("--codec", choices=CODECS, type=str.lower, default="lossless", help="how tensors travel (lossless)")
    add("--bits", type=float, metavar="BITS", help="the fewest bits a value, with --codec compact")
    add("--train-layers", type=positive, metavar="N", help="freeze all but the last N transformer layers")
    add(
        "--lora",
        type=positive,
        metavar="RANK",
        help="train a PEFT adapter of this rank; each site loads --model itself",
    )
    add("--checkpoint", type=absolute, metavar="PATH", help="start from this on the server, not from --model")
    add("--optimizer", choices=OPTIMIZERS, type=str.lower, help="the server's; by default it only averages")
    add("--optimizer-args", type=json.loads, metavar="JSON", help="""changes to its settings, as in '{"lr": 0.5}'""")
    add("--resume", type=absolute, metavar="DIR", help="the server keeps each round here, and goes on from the last")
    add("--cache", type=absolute, metavar="DIR", help="sites keep the first model for later jobs that name this DIR")
    add("--ranks", type=positive, metavar="N", help="shard each site's model over N processes with FSDP2")
    add("--clients", type=positive, default=2, metavar="N", help="sites (%(default)s)")
    add("--rounds", type=positive, default=2, metavar="N", help="rounds (%(default)s)")
    add("--steps", type=positive, default=10, metavar="N", help="batches a round (%(default)s)")
    add("--batch-size", type=positive, default=4, metavar="N", help="blocks in a batch (%(default)s)")
    add("--length", type=positive, default=64, metavar="N", help="tokens in a block (%(default)s)")
    add("--learning-rate", type=float, metavar="RATE", help="AdamW's (0.0001, or 0.001 with --lora)")
    add("--seed", type=int, default=0, metavar="N", help="for batch order and dropout (%(default)s)")
    add("--workspace", type=absolute, default="workspace/recipes", metavar="DIR", help=f"simulate in DIR/{NAME}")
    add("--export", action="store_true", help="write the job folder instead of simulating")
    add("--export-dir", type=absolute, default="fl_job", metavar="DIR", help=f"export to DIR/{NAME} (fl_job)")
    args = parser.parse_args()
    del sys.argv[1:]  # keeps NVFlare's import from acting on --export a second time

    if args.lora and args.train_layers:
        parser.error("--lora trains no layer of the model itself; leave out --train-layers")
    if args.ranks and args.checkpoint and os.path.isfile(args.checkpoint):
        parser.error("with --ranks, --checkpoint must be a Hugging Face folder, such as an earlier job's model")
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if args.lora else 1e-4
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive, not {args.learning_rate}")
    if args.optimizer_args is not None and not (args.optimizer and isinstance(args.optimizer_args, dict)):
        parser.error("--optimizer-args takes a JSON object, and needs --optimizer")
    if args.length < 2:
        parser.error("--length must be at least 2")
    if not args.export and any(mark in args.workspace for mark in " \t\n'\"\\"):
        parser.error(f"NVFlare cannot simulate in {args.workspace!r}; choose a --workspace without spaces or quotes")
    # NVFlare empties the job's folder first.
    replaced = Path(args.export_dir if args.export else args.workspace, NAME).resolve()
    for path in filter(None, (__file__, args.model, args.data, args.checkpoint, args.resume, args.cache)):
        if Path(path).resolve().is_relative_to(replaced):
            parser.error(f"{path} is in {replaced}, which would be emptied; move it, or choose another folder")
    if os.path.isdir(os.path.expanduser(args.model)):
        args.model = absolute(args.model)
    return args


def check_inputs(args: argparse.Namespace) -> None:
    """Raises now for what would otherwise fail at a site, a minute later."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        raise ValueError(
            "this job needs transformers and accelerate: pip install 'nvflare-tensor-stream[transformers]'"
        )
    if args.lora and importlib.util.find_spec("peft") is None:
        raise ValueError("--lora needs PEFT: pip install 'nvflare-tensor-stream[lora]'")
    if not args.export:  # an exported job's files are on other machines
        import corpus

        for number in range(1, args.clients + 1) if args.data else ():
            corpus.text_files(args.data, f"site-{number}")
        if args.checkpoint and not os.path.exists(args.checkpoint):
            raise ValueError(f"--checkpoint {args.checkpoint} does not exist")

    from transformers import AutoConfig

    longest = getattr(AutoConfig.from_pretrained(args.model), "max_position_embeddings", None)
    if longest and args.length > longest:
        raise ValueError(f"--length is {args.length}, but {args.model} reads at most {longest} tokens")


def build_recipe(args: argparse.Namespace):
    from nvflare.recipe import add_experiment_tracking

    from nvflare_tensor_stream import StreamingFedAvgRecipe

    trainer = {name: getattr(args, name) for name in TRAINER_ARGS.split()}
    if args.checkpoint:  # a checkpoint is used as it is, in its own dtype
        start = {"model": args.checkpoint}
    else:
        from models import lora_config

        lora = lora_config(args.lora) if args.lora else None
        start = {"model": args.model, "model_class": "AutoModelForCausalLM", "dtype": DTYPES[args.dtype], "lora": lora}
        trainer["result_dtype"] = args.dtype
    flags = (f"--{name.replace('_', '-')}={quote(str(value))}" for name, value in trainer.items() if value is not None)

    recipe = StreamingFedAvgRecipe(
        name=NAME,
        **start,
        min_clients=args.clients,
        num_rounds=args.rounds,
        train_script="sharded.py" if args.ranks else "client.py",
        command=f"{TORCHRUN} --nproc-per-node {args.ranks}" if args.ranks else "python3 -u",
        train_args=" ".join(flags),
        launch_external_process=True,
        shutdown_timeout=30 if args.ranks else 0,  # gives the ranks time to end by themselves
        key_metric="eval_loss",
        codec=args.codec,
        bits=args.bits,
        optimizer=args.optimizer,
        optimizer_args={**OPTIMIZERS[args.optimizer], **(args.optimizer_args or {})} if args.optimizer else None,
        resume=args.resume,
        cache=args.cache,
    )
    add_experiment_tracking(recipe, "tensorboard")
    return recipe


def simulate(recipe, args: argparse.Namespace) -> None:
    from nvflare.recipe import SimEnv

    from nvflare_tensor_stream.data import parse_tensorboard_as_dict

    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // (args.clients * (args.ranks or 1)), 1)))
    # NVFlare starts `python3` for each trainer, and it has to be this environment's.
    os.environ["PATH"] = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", "")))
    result = recipe.trained_model(recipe.run(SimEnv(num_clients=args.clients, workspace_root=args.workspace)))

    events = result.parents[1] / "tb_events"
    if any(events.glob("site-*")):  # a resumed job may have had no round left
        for step, loss in parse_tensorboard_as_dict(events, ["loss"])["loss"].groupby("step")["value"].mean().items():
            print(f"Held-out loss at the start of round {step}: {loss:.4f}")
    print(f"The trained model is {result.with_name('FL_global_model.safetensors')}")
    if result.is_dir():
        print(f"from_pretrained opens {result}")


def main() -> None:
    args = parse_args()
    try:
        check_inputs(args)
        # NVFlare bundles the trainer by its path from the working folder.
        os.chdir(Path(__file__).resolve().parent)
        recipe = build_recipe(args)
        if args.export:
            recipe.export(args.export_dir)
            start = args.checkpoint or args.model
            print(f"Exported {Path(args.export_dir, NAME)}. Its server reads the first model from {start}")
        else:
            simulate(recipe, args)
    except (OSError, ValueError, RuntimeError, TensorStreamError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
