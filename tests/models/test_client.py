"""`client.receive` and `client.send` with plain PyTorch models, and tensors that stay at the sites."""

import copy
import re
import shutil
import traceback
from collections import OrderedDict
from pathlib import Path

import nvflare.client as flare
import pytest
import torch
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import SafetensorsPersistor, TensorStreamError, client

from ..aggregation.jobs import first_model
from ..ends import assert_same
from .jobs import Job, play

NORM = {f"norm.{name}" for name in torch.nn.BatchNorm1d(1).state_dict()}


def net(**more):
    torch.manual_seed(0)
    return torch.nn.Sequential(OrderedDict(inner=torch.nn.Linear(3, 4), norm=torch.nn.BatchNorm1d(4), **more))


def step(model, site=1):
    model.train().zero_grad()
    model(site * torch.arange(12.0).view(4, 3)).tanh().sub(0.5).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def state_of(model):
    return copy.deepcopy(dict(sorted(model.state_dict().items())))


@pytest.fixture
def start(tmp_path):
    save_file(state_of(net()), tmp_path / "start.safetensors")
    return tmp_path / "start.safetensors"


def training(make=net, seen=None, **local):
    """Returns a script. `seen` gets the state that each site began each round with."""

    def script():
        model, site = make(), int(client.site_name()[-1])
        while task := client.receive(model, **local):
            (seen if seen is not None else {})[site, task.current_round] = state_of(model)
            step(model, site)
            client.send(model, num_examples=site, metrics={"loss": torch.tensor(1.5)})

    return script


def compiled_inside():
    model = net()
    model.inner = torch.compile(model.inner, backend="eager")
    return model


@pytest.mark.parametrize("transfer", ["FULL", "DIFF"])
@pytest.mark.parametrize(
    "make",
    [
        net,
        pytest.param(lambda: torch.compile(net(), backend="eager"), marks=pytest.mark.slow),
        pytest.param(compiled_inside, marks=pytest.mark.slow),
        lambda: torch.nn.DataParallel(net()),
        lambda: torch.nn.Sequential(OrderedDict(own=net())),
    ],
    ids=["plain", "compiled", "a part compiled", "data parallel", "in a wrapper"],
)
def test_the_result_is_the_weighted_mean_under_the_jobs_names(tmp_path, start, make, transfer):
    job = Job(tmp_path, start, sites=2, rounds=1, transfer=transfer).run(training(make))
    step(first := net(), 1), step(second := net(), 2)
    wanted = {name: ((it + 2 * second.state_dict()[name]) / 3).to(it.dtype) for name, it in state_of(first).items()}
    torch.testing.assert_close(job.saved(), wanted)
    assert job.results[0]["meta"] == {"initial_metrics": {"loss": 1.5}, "NUM_STEPS_CURRENT_ROUND": 1}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: net(head=torch.nn.Linear(4, 1)), "the job's model lacks 'head.weight', 'head.bias'.*name in local="),
        (lambda: net()[:1], "the trainer's model lacks 'norm.bias'"),
        (lambda: torch.nn.Linear(1, 1), "lacks 'inner.bias'"),
        (
            lambda: torch.nn.Sequential(OrderedDict(inner=torch.nn.Linear(2, 4), norm=net().norm)),
            "mismatch for inner.w",
        ),
        (lambda: net().state_dict(), "must be a torch.nn.Module, not a OrderedDict"),
    ],
)
def test_loading_is_strict(tmp_path, start, make, message):
    with pytest.raises(TensorStreamError, match=message):
        Job(tmp_path, start).run(training(make))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda model: client.send(model, num_examples=1), "call receive first"),
        (lambda model: (client.receive(model), client.receive(model)), "receive was called twice"),
        (lambda model: (client.receive(model), client.send(model, num_examples=0)), "must be a number above 0"),
        (lambda model: (client.receive(model), client.send(model, num_examples=[1])), "must be a number above 0"),
        (lambda model: (client.receive(model), client.send(model, num_examples=1, metrics=0.5)), "must be a dict"),
        (lambda model: client.receive(model, local=["norm.*", "nrom.*"]), r"local has 'nrom.\*', which matches none"),
        (lambda model: client.load_model(), "load_model needs a job whose model is one of transformers'"),
    ],
)
def test_a_mistake_is_named(tmp_path, start, script, message):
    with pytest.raises(TensorStreamError, match=message):
        Job(tmp_path, start).run(lambda: script(net()))


def tasks_of(*tasks):
    for name, params in tasks:
        task = FLModelUtils.to_shareable(FLModel(params=params or {}, current_round=0))
        if name == "submit_model":
            task.set_header("submit_model_name", "best_model")
        yield name, task


def test_an_evaluation_gets_metrics_and_leaves_the_trained_model_to_be_submitted():
    other, results, trained = {name: it * 0 for name, it in state_of(net()).items()}, [], net()

    def script():
        model = net()
        while task := client.receive(model):
            if task.is_training:
                step(model)
            client.send(model, num_examples=3, metrics={"size": model.inner.weight.abs().sum()})

    order = ("submit_model", None), ("validate", None), ("train", state_of(net())), ("validate", other)
    play(script, tasks_of(*order, ("submit_model", None)), lambda result: results.append(result["DXO"]))
    step(trained)
    assert [results[at]["data"] for at in (0, 1, 3)] == [{}, {}, {"size": 0}] and results[3]["kind"] == "METRICS"
    assert_same(dict(sorted(results[4]["data"].items())), state_of(trained))


def test_without_streaming_nothing_can_be_local():
    with pytest.raises(TensorStreamError, match="local needs a job with streaming"):
        play(training(local="norm.*"), tasks_of(("train", state_of(net()))), pytest.fail)


def test_nor_can_a_job_without_streaming_promise_it(tmp_path, start):
    with pytest.raises(TensorStreamError, match="local needs a workflow on the server, and enable_streaming"):
        first_model(tmp_path, SafetensorsPersistor(start, local="norm.*"))


def unchanged_script(seen, loads=lambda name: True, sends=lambda name, round: True):
    def script():
        flare.init()
        model, site = net(), int(flare.get_site_name()[-1])
        while flare.is_running():
            task = flare.receive()
            model.load_state_dict({name: it for name, it in task.params.items() if loads(name)}, strict=False)
            seen[site, task.current_round] = state_of(model)
            step(model, site)
            params = {name: it for name, it in model.state_dict().items() if sends(name, task.current_round)}
            flare.send(FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": site}))

    return script


def fedbn(rounds):
    """Returns each site's model after FedBN, and the mean of the shared tensors."""
    models, mean = {1: net(), 2: net()}, {}
    for _ in range(rounds):
        for site, model in models.items():
            model.load_state_dict(mean, strict=False)
            step(model, site)
        mean = {
            name: (it + 2 * state_of(models[2])[name]) / 3
            for name, it in state_of(models[1]).items()
            if name not in NORM
        }
    return models, mean


@pytest.mark.parametrize("transfer", ["FULL", "DIFF"])
@pytest.mark.parametrize("disk", [True, False], ids=["disk", "stock"])
@pytest.mark.parametrize("way", ["the job", "the site", "the job, with an unchanged script", "exclude_vars"])
def test_local_norms_stay_at_their_sites_and_the_saved_model_lacks_them(tmp_path, start, way, disk, transfer):
    persistor = SafetensorsPersistor(start, local=["norm.*"] if "job" in way else None)
    script = training(local="norm.*" if way == "the site" else ()) if "," not in way else unchanged_script({})
    script = unchanged_script({}) if way == "exclude_vars" else script
    excluded = "norm" if way == "exclude_vars" else None
    job = Job(tmp_path, persistor, 2, 3, disk=disk, transfer=transfer, exclude_vars=excluded).run(script)
    models, mean = fedbn(3)
    torch.testing.assert_close(job.saved(), mean, atol=1e-4, rtol=1e-4)
    for site, model in models.items():
        torch.testing.assert_close(job.own_model(f"site-{site}"), state_of(model), atol=1e-4, rtol=1e-4)
    assert not any(NORM & result["data"].keys() for result in job.results)
    assert "The saved model is not whole: site-1, site-2 kept 5 local tensors" in job.verdict()


@pytest.mark.parametrize("loads_them", [False, True])
def test_norms_that_a_script_leaves_out_are_not_saved_either(tmp_path, start, loads_them):
    script = unchanged_script({}, lambda name: loads_them or name not in NORM, lambda name, _: name not in NORM)
    job = Job(tmp_path, start).run(script)
    assert job.saved().keys() == {"inner.weight", "inner.bias"} and "is not whole" in job.verdict()


def test_what_is_left_out_unchanged_or_sent_in_another_round_is_saved(tmp_path):
    def script():
        flare.init()
        model = torch.nn.ParameterDict({name: torch.zeros(2) for name in "abc"})
        while flare.is_running():
            model.load_state_dict((task := flare.receive()).params)
            model["a"].data += 1
            model["b"].data += 1
            flare.send(FLModel(params={(name := "ab"[task.current_round]): model[name].data}))

    save_file({name: torch.full((2,), 5.0) for name in "abc"}, start := tmp_path / "start.safetensors")
    job = Job(tmp_path, start, exclude_vars="c").run(script)
    assert {name: it[0].item() for name, it in job.saved().items()} == {"a": 6, "b": 6, "c": 5}
    assert "is not whole" not in job.verdict()


def test_a_head_that_only_the_site_has_is_not_even_named_to_the_server(tmp_path, start):
    job = Job(tmp_path, start).run(training(lambda: net(secret=torch.nn.Linear(4, 1)), local="secret.*"))
    assert "secret.weight" in job.own_model("site-1") and job.saved().keys() == state_of(net()).keys()
    assert "secret" not in repr(job.results) + (job.folder / "tensor_stream.jsonl").read_text()


def test_a_pattern_of_the_job_that_matches_nothing_stops_it(tmp_path, start):
    job = Job(tmp_path, SafetensorsPersistor(start, local=["bn.*"])).run(training())
    assert not job.results and "local has 'bn.*', which matches none of" in job.failure


@pytest.mark.parametrize("by_the_job", [True, False])
def test_a_resumed_run_goes_on_with_the_sites_own_norms_or_not_at_all(tmp_path, start, by_the_job):
    def run(rounds):
        persistor = SafetensorsPersistor(start, local="norm.*" if by_the_job else None)
        return Job(tmp_path, persistor, 2, rounds, tmp_path / "run").run(training(local=() if by_the_job else "norm.*"))

    run(1)
    shutil.copytree(tmp_path / "run", tmp_path / "after one")
    run(2)
    shutil.rmtree(tmp_path / "run")  # as if the server had crashed before it kept round 1
    shutil.move(tmp_path / "after one", tmp_path / "run")
    job, (models, mean) = run(3), fedbn(3)
    torch.testing.assert_close(job.saved(), mean)
    torch.testing.assert_close(job.own_model("site-2"), state_of(models[2]))

    shutil.rmtree(tmp_path / "tensor_stream_local")
    with pytest.raises(TensorStreamError, match="its local tensors are no longer in"):
        run(4)


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_from_pretrained_does_not_open_a_folder_that_lacks_local_tensors(tmp_path):
    from transformers import AutoModelForImageClassification as Auto

    from .kinds import saved, train

    def script():
        model = client.load_model()
        while client.receive(model):
            train(model)
            client.send(model, num_examples=1)

    start = SafetensorsPersistor(saved(tmp_path / "start", "ResNetForImageClassification"), local="*.normalization.*")
    folder = Job(tmp_path, start).run(script).app / "model"
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        Auto.from_pretrained(folder)
    assert "classifier.1.weight" in load_file(folder / "model.shared.safetensors")


@pytest.mark.parametrize("disk", [True, False], ids=["disk", "stock"])
def test_nvflares_own_persistor_leaves_them_out_too(tmp_path, disk):
    persistor = PTFileModelPersistor(model=net(), allow_numpy_conversion=False)
    job = Job(tmp_path, persistor, 2, 3, disk=disk, exclude_vars="norm", keep_every=2).run(unchanged_script({}))
    for name, rounds in (("FL_global_model.pt", 3), ("round_1_FL_global_model.pt", 2)):
        (saved,) = job.root.rglob(name)
        torch.testing.assert_close(torch.load(saved)["model"], fedbn(rounds)[1])


@pytest.mark.slow
def test_lightning_is_asked_for_its_state_only_where_every_rank_asks(tmp_path, start):
    """A sharded model's `state_dict()` waits for all ranks, and only rank 0 receives."""
    import nvflare.app_opt.hf.api  # noqa: F401  (a script may import both integrations)
    import nvflare.client.lightning as lightning
    import pytorch_lightning as pl

    asked, losses = [], []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.own = net()

        def state_dict(self, *args, **kwargs):
            asked.append("receive" in (frame.name for frame in traceback.extract_stack()))
            return super().state_dict(*args, **kwargs)

        def training_step(self, batch):
            losses.append(self.own(batch).sub(1).square().mean())
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def script():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        module, trainer = Module(), pl.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        lightning.patch(trainer)
        while lightning.is_running():
            trainer.fit(module, torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3), 4))

    job = Job(tmp_path, start).run(script)
    assert asked and not any(asked) and losses[1] < losses[0]
    assert job.saved().keys() == state_of(net()).keys() and "could not be checked" not in job.verdict()


def test_no_code_searches_the_heap():
    searches = re.compile(r"get_objects|get_referrers|get_referents|__subclasses__")
    assert not [path for path in Path(client.__file__).parent.rglob("*.py") if searches.search(path.read_text())]


def aliased():
    model = net()
    model.again = torch.nn.ModuleList([model.norm])
    model.forward = lambda batch: model.norm(model.inner(batch))
    return model


@pytest.mark.parametrize("way", ["the job", "the site", "the job, whose file does not show the tie"])
def test_a_local_tensor_does_not_leave_under_another_name(tmp_path, way):
    def script():
        flare.init()
        while flare.is_running():
            flare.send(FLModel(params={name: it + 1 for name, it in flare.receive().params.items()}))

    save_file(
        {name: it.clone() for name, it in aliased().state_dict().items()}, start := tmp_path / "start.safetensors"
    )
    persistor = SafetensorsPersistor(start if "file" in way else aliased(), local="norm.*" if "job" in way else None)
    job = Job(tmp_path, persistor).run(
        script if way == "the job" else training(aliased, local="norm.*" * ("site" in way) or ())
    )
    assert [sorted(result["data"]) for result in job.results] == [["inner.bias", "inner.weight"]] * 2


@pytest.mark.parametrize("rename", ["module.{}".format, str.upper])
def test_nor_in_a_result_whose_names_are_not_the_jobs(tmp_path, start, rename):
    def script():
        flare.init()
        flare.send(FLModel(params={rename(name): it for name, it in flare.receive().params.items()}))

    with pytest.raises(TensorStreamError, match="could be local tensors under other names"):
        Job(tmp_path, SafetensorsPersistor(start, local="norm.*")).run(script)


def test_the_resume_folders_model_lacks_the_local_tensors_too(tmp_path, start):
    Job(tmp_path, start, resume=tmp_path / "run").run(training(local="norm.*"))
    assert load_file(tmp_path / "run/round-1.model.safetensors").keys() == {"inner.weight", "inner.bias"}


def test_a_bf16_model_answers_a_task_of_arrays():
    results = []

    def script():
        client.receive(model := net().bfloat16())
        client.send(model, 1)

    arrays = {name: it.numpy() for name, it in state_of(net()).items()}
    play(script, tasks_of(("train", arrays)), results.append)
    assert results[0]["DXO"]["data"]["inner.bias"].tolist() == net().inner.bias.bfloat16().tolist()
