"""`StreamingFedAvgRecipe` as it is built and exported. tests/test_tutorial.py and tests/test_jobs.py run it."""

import inspect
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import ProdEnv, SimEnv, add_experiment_tracking, set_per_site_config
from nvflare.recipe.utils import add_cross_site_evaluation, add_final_global_evaluation
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import (
    DiskAggregator,
    SafetensorsPersistor,
    StreamingFedAvgRecipe,
    TensorStreamError,
    enable_streaming,
    journal,
)
from nvflare_tensor_stream.cli import main

from . import tiny_gpt2
from .aggregation import jobs
from .ends import assert_same
from .hub import revision
from .simulation import SITE
from .test_recipe import EVERY_OPTION

with_transformers = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]


class OwnAggregator(ModelAggregator):
    accept_model = aggregate_model = reset_stats = None


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"w": torch.ones(3)}, "start.safetensors")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tiny_gpt2.build(revision(tmp_path / "hub", "lab/tiny"))


def build(model="start.safetensors", **arguments):
    return StreamingFedAvgRecipe(model=model, min_clients=2, train_script=SITE / "trainer.py", **arguments)


def exported(recipe, folder, app="app"):
    """The arguments of each of the server's parts, and of a client's, by class."""
    recipe.export(str(folder / "out"))
    assert main(["check", str(folder / "out/fedavg")]) == 0

    def parts(value):
        if isinstance(value, dict) and "path" in value:
            yield value["path"].rpartition(".")[2], value.get("args", {})
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from parts(item)

    (server,) = folder.glob("out/fedavg/*/config/config_fed_server.json")
    client = folder / f"out/fedavg/{app}/config/config_fed_client.json"
    return (dict(parts(json.loads(path.read_text()))) for path in (server, client))


def test_it_needs_no_decisions(tmp_path):
    server, client = exported(build(), tmp_path)
    assert server["SafetensorsPersistor"] == {"checkpoint": "start.safetensors"}
    assert server["DiskAggregator"] == {}
    assert server["TensorServerStreamer"] == client["TensorClientStreamer"] == {"codec": "lossless"}
    assert client["ClientAPIExecutor"]["server_expected_format"] == "pytorch"
    assert (tmp_path / "out/fedavg/app/config/start.safetensors").is_file()
    assert not list(tmp_path.glob("out/**/nvflare_tensor_stream"))


def test_each_argument_reaches_its_part(tmp_path):
    optimizer = {"optimizer": "sgd", "optimizer_args": {"lr": 0.5}, "averaged": ["a"], "parameters": ["w"]}
    stock = {"num_rounds": 7, "exclude_vars": "x", "aggregation_weights": {"site-1": 2.0}}
    stock |= {"min_responses": 1, "wait_time_after_min_received": 2.5, "round_timeout": 60}
    recipe = build(
        None, checkpoint="/on/server", dtype="bfloat16", exchange_format="numpy", **EVERY_OPTION, **optimizer, **stock
    )
    server, client = exported(recipe, tmp_path)
    assert server["TensorServerStreamer"] == EVERY_OPTION
    assert client["TensorClientStreamer"] == {
        k: v for k, v in EVERY_OPTION.items() if k not in ("resume", "keep_every")
    }
    assert server["SafetensorsPersistor"] == {
        "checkpoint": "/on/server",
        "exchange_format": "numpy",
        "dtype": "bfloat16",
    }
    assert server["DiskAggregator"] == optimizer
    assert server["QuorumFedAvg"].items() >= stock.items()


@pytest.mark.parametrize("kind", [FedAvgRecipe, DiskAggregator, SafetensorsPersistor])
def test_it_takes_every_argument_of_its_parts(kind):
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    optional = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
    assert isinstance(build(**{**optional, "model": "start.safetensors"}).aggregator, DiskAggregator)


def test_it_takes_nvflares_dict_for_a_model(tmp_path):
    server, _ = exported(build({"class_path": "arithmetic.Net"}), tmp_path)
    assert {"PTFileModelPersistor", "DiskAggregator", "TensorServerStreamer"} <= server.keys()


class Unbuildable(torch.nn.Module):
    """As with MONAI's networks, its attributes do not say how it was built."""

    def __init__(self, channels, *, act):
        super().__init__()
        self.first, self.norm, self.last = (
            torch.nn.Linear(*channels),
            torch.nn.BatchNorm1d(2),
            torch.nn.Linear(*channels),
        )
        self.last.weight, self.act = self.first.weight, act


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["plain", "wrapped"])
@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_module_keeps_its_weights_needs_no_constructor_and_is_saved_as_nvflare_does(tmp_path, wrap, from_a_file):
    model, other = (Unbuildable((3, 2), act=torch.tanh) for _ in range(2))
    torch.save(model.state_dict(), "trained.pt")
    recipe = build(wrap(other), initial_ckpt="trained.pt") if from_a_file else build(wrap(model))
    arguments = next(exported(recipe, tmp_path))["SafetensorsPersistor"]
    arguments["checkpoint"] = tmp_path / "out/fedavg/app/config" / arguments["checkpoint"]
    del recipe

    aggregator = DiskAggregator(optimizer="sgd", optimizer_args={"lr": 2})
    job = jobs.run(tmp_path, SafetensorsPersistor(**arguments), jobs.adding(1), aggregator, losses=[2, 1])
    for name, rounds in (("FL_global_model.pt", 2), ("best_FL_global_model.pt", 1)):
        wanted = {key: it + rounds * (1 + it.requires_grad) for key, it in model.state_dict(keep_vars=True).items()}
        torch.testing.assert_close(torch.load(job.app / name)["model"], wanted)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.nn.LazyLinear(2), "has no values for 'weight'"),
        (torch.nn.Linear(2, 2, device="meta"), "has no values for 'weight'"),
        (torch.nn.ReLU(), "has no tensors"),
    ],
)
def test_a_module_without_weights_is_refused(model, message):
    with pytest.raises(TensorStreamError, match=message):
        build(model)


@pytest.mark.parametrize("evaluate", [add_cross_site_evaluation, add_final_global_evaluation])
def test_nvflares_helpers_work_on_it(tmp_path, evaluate):
    set_per_site_config(recipe := build(codec="mxfp4"), {"a": {"train_args": "--a"}, "b": {}})
    add_experiment_tracking(recipe, "tensorboard")
    evaluate(recipe)
    for app in ("app_a", "app_b"):
        server, client = exported(recipe, tmp_path, app)
        assert {"TBAnalyticsReceiver", "PTFileModelLocator", "CrossSiteModelEval"} <= server.keys()
        assert client["TensorClientStreamer"] == {"codec": "mxfp4"}
        assert (tmp_path / f"out/fedavg/{app}/config/config_fed_client.json").read_text().count("Streamer") == 1


@pytest.mark.parametrize(
    ("arguments", "mode"),
    [
        ({"key_metric": "eval_loss"}, "min"),
        ({"key_metric": "loss", "key_metric_mode": "max"}, "max"),
        ({"key_metric": "neg_loss"}, "max"),
        ({"key_metric": "loss", "stop_cond": "val_loss > 1"}, "min"),
        ({"key_metric": "loss", "stop_cond": "loss > 1"}, "max"),
        ({"key_metric": "loss", "stop_cond": ""}, "min"),
        ({}, "max"),
    ],
)
def test_the_best_loss_is_the_lowest(arguments, mode):
    assert build(**arguments).key_metric_mode == mode


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_round": 3}, "no argument 'num_round'. Did you mean 'num_rounds'"),
        ({"optimiser": "sgd"}, "Did you mean 'optimizer'"),
        ({"codec": "compat"}, "unknown codec 'compat'"),
        ({"bits": 1}, "bits applies only to the codec compact"),
        ({"dtype": "bf16"}, "dtype must be one of"),
        ({"model": None}, "give the recipe a model"),
        ({"model": "absent.safetensors"}, "absent.safetensors does not exist here"),
        ({"model": "."}, "has no model or adapter"),
        ({"initial_ckpt": "/other.pt"}, "model and initial_ckpt say the same thing"),
        ({"model_persistor": SafetensorsPersistor("/a")}, "model and model_persistor say the same thing"),
        ({"model_class": "BertModel"}, "need a whole model's folder"),
        ({"model": {"class_path": "arithmetic.Net"}, "dtype": "float16"}, "dtype needs model to be a Hub name"),
        ({"aggregator": DiskAggregator(), "optimizer": "sgd"}, "optimizer is for the recipe's own aggregator"),
        ({"aggregator": OwnAggregator(), "resume": "run"}, "cannot restore the state of the aggregator OwnAggregator"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_mistake_is_an_error_as_the_job_is_built(arguments, message):
    with pytest.raises(TensorStreamError, match=message):
        build(**arguments)


@pytest.mark.parametrize("again", [enable_streaming, StreamingFedAvgRecipe.enable_tensor_streaming])
def test_streaming_is_not_added_twice(again):
    with pytest.raises(TensorStreamError, match="already enabled"):
        again(build())


def test_a_local_server_reads_the_model_where_it_lies_and_another_gets_it_in_the_job(tmp_path, monkeypatch):
    def deploy(env, job):
        job.export_job(str(tmp_path / type(env).__name__))
        return "id"

    for env in (SimEnv(num_clients=2), ProdEnv(str(tmp_path))):
        monkeypatch.setattr(type(env), "deploy", deploy)
        build().run(env)
    assert [path.parts[-5] for path in tmp_path.glob("*Env/**/start.safetensors")] == ["ProdEnv"]
    assert str(tmp_path / "start.safetensors") in next(tmp_path.glob("SimEnv/**/config_fed_server.json")).read_text()
    with pytest.raises(TensorStreamError, match="the model /absent does not exist"):
        build("/absent").run(SimEnv(num_clients=2))
    (tmp_path / "fedavg").mkdir()
    with pytest.raises(TensorStreamError, match="the simulator would delete"):
        build((tmp_path / "start.safetensors").rename(tmp_path / "fedavg/last")).run(
            SimEnv(num_clients=2, workspace_root=".")
        )


def test_only_a_finished_job_has_a_trained_model(tmp_path):
    (app := tmp_path / "job/app_server").mkdir(parents=True)
    (app / "FL_global_model.safetensors").touch()
    (app / "model").mkdir()  # the job's own
    recipe, run = build(), SimpleNamespace(get_result=lambda clean_up: str(tmp_path))
    with pytest.raises(TensorStreamError, match=r"did not finish\. Its logs are under"):
        recipe.trained_model(run)
    notes = journal.Journal(app.with_name(journal.JOURNAL_NAME))
    notes.add(journal.Failure(0, "site-1", "train", 1, "the disk is full", True))
    with pytest.raises(TensorStreamError, match="did not finish: the disk is full"):
        recipe.trained_model(run)
    notes.add(journal.Ended(1, "finished"))
    assert recipe.trained_model(run) == app / "FL_global_model.safetensors"


def test_a_failed_simulation_raises_with_the_trainers_error(tmp_path, monkeypatch):
    def deploy(env, job):
        (folder := tmp_path / "runs/fedavg/server").mkdir(parents=True)
        notes = journal.Journal(folder / journal.JOURNAL_NAME)
        notes.add(journal.Failure(0, "site-2", "train", 1, "KeyError: 'x'", False))
        notes.add(journal.Failure(1, "server", "", None, "site-2: KeyError: 'x'", True))
        raise RuntimeError("Simulation failed with return code 2")

    monkeypatch.setattr(SimEnv, "deploy", deploy)
    with pytest.raises(TensorStreamError, match="did not finish: site-2: KeyError: 'x'"):
        build().run(SimEnv(num_clients=2, workspace_root=str(tmp_path / "runs")))


class TestWithTransformers:
    pytestmark = with_transformers

    def test_a_hub_model_is_not_packed(self, hub, tmp_path):
        import peft

        config = peft.LoraConfig(r=2, target_modules={"c_fc", "c_attn"}, task_type=peft.TaskType.CAUSAL_LM)
        server, _ = exported(build("lab/tiny", lora=config), tmp_path)
        lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "target_modules": ["c_attn", "c_fc"]}
        assert server["SafetensorsPersistor"] == {"checkpoint": "lab/tiny", "lora": lora}
        assert not list(tmp_path.glob("out/**/*.safetensors"))

    def test_an_adapter_on_a_packed_folder_names_the_original(self, tmp_path):
        tiny_gpt2.build(tmp_path / "base")
        server, _ = exported(build("base", lora={}), tmp_path)
        assert server["SafetensorsPersistor"]["lora"]["base_model_name_or_path"] == str(tmp_path / "base")

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"model": "lab/tinny"}, "lab/tinny does not exist on this machine, and cannot be fetched from the Hub"),
            ({"model_class": "GPT2ForNothing"}, "transformers has no model 'GPT2ForNothing'"),
            ({"model_args": {"num_label": 3}}, "model_args has 'num_label'"),
            ({"lora": {"rank": 8}}, "not a PEFT config.*'rank'"),
            ({"lora": 8}, "lora must be a PEFT config, or a dict"),
            ({"lora": {"target_modules": ["q_proj"]}}, "PEFT cannot put this adapter on GPT2LMHeadModel.*q_proj"),
            ({"lora": {"init_lora_weights": "pissa"}}, "changes the base"),
            ({"lora": {}, "model": "start.safetensors"}, "needs the folder of one of transformers' models"),
        ],
        ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
    )
    def test_a_mistake_is_an_error_as_the_job_is_built(self, hub, arguments, message):
        with pytest.raises(TensorStreamError, match=message):
            build(**{"model": "lab/tiny", **arguments})

    @pytest.mark.parametrize(
        ("package", "extra"), [("peft", "lora"), ("transformers", "transformers"), ("huggingface_hub", "transformers")]
    )
    def test_a_missing_extra_is_named(self, hub, monkeypatch, package, extra):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(TensorStreamError, match=rf"pip install 'nvflare-tensor-stream\[{extra}\]'"):
            build("lab/tiny", lora={} if extra == "lora" else None)

    def test_a_loaded_model_goes_into_the_job_as_its_folder(self, hub, tmp_path):
        from transformers import AutoModelForCausalLM

        server, _ = exported(build(AutoModelForCausalLM.from_pretrained(hub)), tmp_path)
        packed = tmp_path / "out/fedavg/app/config" / server["SafetensorsPersistor"]["checkpoint"]
        assert_same(load_file(packed / "model.safetensors"), load_file(hub / "model.safetensors"))
