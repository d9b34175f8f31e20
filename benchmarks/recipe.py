"""StreamingFedAvgRecipe with real models: python -m benchmarks.recipe [PART ...]. It downloads 600 MB of them."""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
import transformers
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

from nvflare_tensor_stream import StreamingFedAvgRecipe
from nvflare_tensor_stream.checkpoint.hub import download
from nvflare_tensor_stream.journal import JOURNAL_NAME, Metrics, parse_record

from .checkpoints import DISTILGPT2, OFFLINE
from .harness import MIB, Run, main, simulate, verdict
from .workload import SITE, Probe

CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
MODELS = {DISTILGPT2: CAUSAL, "distilbert/distilbert-base-uncased": CLASSIFIER}
STEPS = {CAUSAL: 4, CLASSIFIER: 16}  # a new head needs more before it does better than chance
TRAINER = str(SITE / "fine_tuner.py")


def variants() -> list[bool]:
    """Of a bf16 model, the external trainer holds it in bf16 and the other in fp32."""
    from fine_tuner import load, lora_config, rows_of

    verdicts = []
    for (name, kind), dtype, lora, external in itertools.product(
        MODELS.items(), ("float32", "bfloat16"), (False, True), (False, True)
    ):
        download(name)
        recipe = StreamingFedAvgRecipe(
            model=name,
            model_class=kind if kind == CLASSIFIER and not lora else None,
            dtype=dtype,
            lora=lora_config(kind) if lora else None,
            min_clients=2,
            num_rounds=2,
            train_script=TRAINER,
            train_args=f"{name} {kind} {dtype if external else 'float32'} {STEPS[kind]}" + " lora" * lora,
            launch_external_process=external,
            codec="compact",
        )
        with _simulated(recipe, 2) as run:
            (journal,) = run.folder.rglob(JOURNAL_NAME)
            records = map(parse_record, journal.read_text().splitlines())
            first = [each.values["eval_loss"] for each in records if isinstance(each, Metrics) and each.round == 0]
            loader = getattr(peft, kind.replace("Auto", "AutoPeft")) if lora else getattr(transformers, kind)
            model = loader.from_pretrained(saved := journal.parent / "app_server/model")
            rows = [row for site in ("site-1", "site-2") for row in rows_of(str(saved), kind, site)[:8]]
            after = _loss(model, rows)
            # A new head is the server's, so only the sites have measured it.
            before = statistics.mean(first) if kind == CLASSIFIER else _loss(load(name, kind, dtype), rows)
            wire = sum(each.wire_bytes for each in run.transfers()) / MIB
        label = f"{name}, {dtype}, {'LoRA' if lora else 'in full'}, {'external' if external else 'in process'}"
        figures = f"{wire:.1f} MiB sent, server {run.peaks[run.server] / MIB:.0f} MiB, loss {before:.3f} to {after:.3f}"
        verdicts.append(verdict(f"{label}; {figures}", after / before, at_most=0.999))
    return verdicts


def whole_job() -> list[bool]:
    """Ten rounds, with the model in the sites' Hub cache."""
    plain, ours = (_bytes(codec, "float32", rounds=10, steps=5) for codec in (None, "compact"))
    return [verdict("a whole job with compact, of plain NVFlare's bytes", sum(ours) / sum(plain), at_most=0.03)]


def exact_bf16() -> list[bool]:
    plain, ours = _bytes(None, "bfloat16", rounds=4, steps=10), _bytes("lossless", "bfloat16", rounds=4, steps=10)
    share = max(mine / theirs for mine, theirs in zip(ours, plain, strict=True))
    return [verdict("the largest exact bf16 round, of plain NVFlare's bytes", share, at_most=0.35)]


def large_folder() -> list[bool]:
    """A sharded Llama of 4 GiB, whose trainer adds noise."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 19, "num_attention_heads": 16}
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32000))
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.data.uniform_(-0.05, 0.05)
        model.save_pretrained(folder, max_shard_size="1GB")
        del model, parameter
        gib = sum(path.stat().st_size for path in Path(folder).iterdir()) / (1 << 30)
        for label, arguments in (("lossless", {}), ("compact", {"codec": "compact"}), ("LoRA", {"lora": {"r": 16}})):
            recipe = StreamingFedAvgRecipe(model=folder, min_clients=2, train_script=SITE / "nudge.py", **arguments)
            with _simulated(recipe, 2) as run:
                peak = run.peaks[run.server] / MIB
            verdicts.append(verdict(f"a folder of {gib:.1f} GiB, {label}: server MiB", peak, at_most=450))
    return verdicts


@torch.no_grad()
def _loss(model: torch.nn.Module, rows: list[dict]) -> float:
    return float(model.float().eval()(**torch.utils.data.default_collate(rows)).loss)


def _bytes(codec: str | None, dtype: str, rounds: int, steps: int) -> list[int]:
    """Each round's, by the kernel's counter. The first has all that came before it. No codec is plain NVFlare."""
    download(DISTILGPT2)
    common = {"min_clients": 2, "num_rounds": rounds, "train_script": TRAINER}
    common["train_args"] = f"{DISTILGPT2} {CAUSAL} {dtype} {steps}"
    if codec:
        recipe = StreamingFedAvgRecipe(model=DISTILGPT2, dtype=dtype, codec=codec, **common)
    else:
        model = {"class_path": "fine_tuner.Model", "args": {"source": DISTILGPT2, "kind": CAUSAL, "dtype": dtype}}
        recipe = FedAvgRecipe(model=model, server_expected_format="pytorch", **common)
    with _simulated(recipe, rounds) as run:
        marks = [*run.marks("start"), *run.marks("end")]
    sent = [end - start for start, end in itertools.pairwise([0, *(mark["bytes"] for mark in marks[1:])])]
    seconds = ", ".join(f"{end['time'] - start['time']:.0f}" for start, end in itertools.pairwise(marks))
    each = ", ".join(f"{nbytes / MIB:.1f}" for nbytes in sent)
    print(f"{codec or 'plain NVFlare'}, {dtype}: {sum(sent) / MIB:.1f} MiB; rounds of {each} MiB and {seconds} s")
    return sent


@contextmanager
def _simulated(recipe: FedAvgRecipe, rounds: int) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe._job.to_server(Probe(str(folder / "marks.jsonl")))
        recipe.export(name)
        run = simulate(folder / recipe.name, folder, 2, 0, OFFLINE)
        if len(run.marks("saved")) != rounds:
            raise RuntimeError(f"the job did not finish:\n{(folder / 'log.txt').read_text()[-6000:]}")
        yield run


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.exit(main(__doc__, variants, whole_job, exact_bf16, large_folder))
