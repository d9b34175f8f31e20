"""Jobs that start from real checkpoints: python -m benchmarks.checkpoints [PART ...]. It downloads 2 GB of models."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from safetensors.torch import save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming
from nvflare_tensor_stream.checkpoint.hub import download
from nvflare_tensor_stream.cli import main as command
from nvflare_tensor_stream.journal import JOURNAL_NAME, Metrics, parse_record
from nvflare_tensor_stream.site_settings import variable

from .harness import MIB, Run, main, simulate, verdict
from .workload import SITE, Probe, noise

DISTILGPT2 = "distilbert/distilgpt2"
MODELS = (
    ("openai-community/gpt2", "GPT2LMHeadModel", False),
    (DISTILGPT2, "GPT2LMHeadModel", False),
    ("google-t5/t5-small", "T5ForConditionalGeneration", False),
    ("google-bert/bert-base-uncased", "BertForMaskedLM", False),
    ("distilbert/distilbert-base-uncased", "DistilBertForMaskedLM", False),
    ("distilbert/distilbert-base-uncased", "DistilBertForSequenceClassification", True),
)
# The simulation's network namespace reaches no Hub, so a name is found in the Hub's cache.
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def hub() -> list[bool]:
    verdicts = []
    for name, kind, chosen in MODELS:
        start = SafetensorsPersistor(name, model_class=kind if chosen else None)
        verdicts += _trains_and_reloads(name, download(name)[0], kind, start)
    return verdicts


def conversion() -> list[bool]:
    """A Mixtral of 1.1 GiB, whose experts transformers fuses into tensors of 96 and 48 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 3072, "num_hidden_layers": 7, "vocab_size": 8000}
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_attention_heads=8))
        model.save_pretrained(folder, max_shard_size="300MB")
        del model
        return _trains_and_reloads("Mixtral", Path(folder), "MixtralForCausalLM", SafetensorsPersistor(folder))


def evaluation() -> list[bool]:
    """Every site submits a model of 512 MiB, and evaluates the others' and the server's."""
    verdicts = []
    for newer, clients in ((False, 2), (False, 4), (True, 4)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            save_file({key: noise.initial(key, shape) for key, shape in noise.shapes(512).items()}, folder / "start")
            recipe = _recipe(folder, "trainer.py", "", SafetensorsPersistor(folder / "start"), clients, 1)
            if newer:
                workflow = CrossSiteEval(server_models=["FL_global_model.safetensors"])
            else:
                workflow = CrossSiteModelEval(model_locator_id=recipe._job.to_server(PTFileModelLocator("persistor")))
            recipe._job.to_server(workflow, id="evaluation")
            run = _run(recipe, folder, clients)
            scores = list(folder.rglob("cross_site_val/*/site-*_*"))
        label = f"{type(workflow).__name__} on {clients} sites"
        verdicts += [
            verdict(f"{label}: server MiB", run.peaks[run.server] / MIB, at_most=600),
            verdict(f"{label}: evaluations", len(scores), at_least=clients * (clients + 1)),
        ]
    return verdicts


def first_download() -> list[bool]:
    """Of distilgpt2, as a share of the model's bytes. Its tied head counts once."""
    source, _ = download(DISTILGPT2)
    nbytes = sum(each.nbytes for each in transformers.GPT2LMHeadModel.from_pretrained(source).parameters())

    def share(
        label: str, at_most: float, dtype: str | None = None, mbit: int = 0, cache: str = "off", hub: str = "off"
    ) -> bool:
        with tempfile.TemporaryDirectory() as name:
            start = SafetensorsPersistor(DISTILGPT2, dtype=dtype)
            recipe = _recipe(Path(name), "pretrained.py", f"{source} GPT2LMHeadModel", start, 1, 1)
            run = _run(
                recipe, Path(name), 1, mbit, {variable("cache"): cache, variable("hub_cache"): hub}, codec="mxfp4"
            )
            (first,) = (each for each in run.transfers() if each.direction == "down")
        label = f"{label}, {first.wire_bytes / MIB:.2f} MiB in {first.seconds:.1f} s"
        return verdict(label, first.wire_bytes / (nbytes / 2 if dtype else nbytes), at_most=at_most)

    with tempfile.TemporaryDirectory() as added, tempfile.TemporaryDirectory() as filled:
        command(["cache", "add", str(source), "--cache", added])
        return [
            share("from the Hub's cache, converted to bf16", 0.01, "bfloat16", hub="on"),
            share("with the Hub's folder added", 0.01, cache=added),
            share("with an empty cache", 1.01, cache=filled),
            share("a second job with that cache", 0.01, cache=filled),
            share("at 1 Gbit/s", 1.01, mbit=1000),
            share("at 100 Mbit/s", 0.95, mbit=100),
            share("at 100 Mbit/s in bf16", 0.95, "bfloat16", mbit=100),
        ]


def _trains_and_reloads(label: str, source: Path, kind: str, start: SafetensorsPersistor) -> list[bool]:
    """The best folder's model must have the very loss that the site measured, and the last folder's a lower one."""
    from pretrained import loss_of

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = _run(_recipe(folder, "pretrained.py", f"{source} {kind}", start, 1, 2), folder, 1)
        (journal,) = folder.rglob(JOURNAL_NAME)
        records = map(parse_record, journal.read_text().splitlines())
        first, second = (each.values["loss"] for each in records if isinstance(each, Metrics))
        losses, faults = [], 0
        for saved in (journal.parent / "app_server" / each for each in ("best_model", "model")):
            model, report = getattr(transformers, kind).from_pretrained(saved, output_loading_info=True)
            with torch.no_grad():
                losses.append(float(loss_of(model)))
            faults += sum(map(len, report.values()))
            if (source / "tokenizer.json").exists():
                tokenizers = map(transformers.AutoTokenizer.from_pretrained, (source, saved))
                faults += len({str(tokenizer("Federated learning").input_ids) for tokenizer in tokenizers}) - 1
    label = f"{label} as {kind}"
    print(f"{label}: loss {first:.4f}, {second:.4f}, {losses[1]:.4f}; server {run.peaks[run.server] / MIB:.0f} MiB")
    return [
        verdict(f"{label}: faults in loading the results", faults, at_most=0),
        verdict(f"{label}: the best model's loss, off the site's", abs(losses[0] / second - 1), at_most=1e-4),
        verdict(f"{label}: the last model's loss over the first's", losses[1] / first, at_most=0.999),
    ]


def _recipe(
    folder: Path, script: str, arguments: str, start: SafetensorsPersistor, clients: int, rounds: int
) -> FedAvgRecipe:
    recipe = FedAvgRecipe(
        name="job",
        min_clients=clients,
        num_rounds=rounds,
        train_script=str(SITE / script),
        train_args=arguments,
        aggregator=DiskAggregator(),
        model_persistor=start,
        server_expected_format="pytorch",
        key_metric="loss",
        key_metric_mode="min",
    )
    recipe._job.to_server(Probe(str(folder / "marks.jsonl")))
    return recipe


def _run(
    recipe: FedAvgRecipe, folder: Path, clients: int, mbit: int = 0, site: dict | None = None, **options: object
) -> Run:
    enable_streaming(recipe, **options).export(str(folder))
    run = simulate(folder / "job", folder, clients, mbit, {**OFFLINE, variable("cache"): "off", **(site or {})})
    if not run.marks("saved"):
        raise RuntimeError(f"the job saved no model:\n{(folder / 'log.txt').read_text()[-4000:]}")
    return run


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.exit(main(__doc__, hub, conversion, evaluation, first_download))
