"""`enable_streaming`, the components' options, and what survives export."""

import inspect
import json
import subprocess
import sys
from pydoc import locate

import pytest
import torch
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.tensor_stream import client, server
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import ScriptRunner
from nvflare.recipe import set_per_site_config
from safetensors.torch import save_file

import nvflare_tensor_stream as package
from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming
from nvflare_tensor_stream.options import CODECS, OPTION_NAMES, Options

from .simulation import SITE, arithmetic

SCRIPT = str(SITE / "trainer.py")
EVERY_OPTION = {
    "codec": "compact",
    "tasks": ["fit", "val*"],
    "train_tasks": ["fit"],
    "exact": ["*.bias"],
    "timeout": 12.5,
    "folder": "/scratch/a b",
    "chunk_bytes": 65536,
    "window": 2,
    "max_bytes": 10**9,
    "max_tensors": 77,
    "eager": False,
    "max_disk_bytes": 1 << 34,
    "bits": 1.6,
    "resume": "/data/run 7",
    "cache": "~/models",
    "cache_bytes": 1 << 30,
    "threads": 3,
    "keep_every": 5,
}
COMPONENTS = ["TensorSender", "TensorReceiver", "ContextCleaner", "TensorServerStreamer", "TensorClientStreamer"]


def recipe(**arguments):
    return FedAvgRecipe(name="job", min_clients=2, train_script=SCRIPT, **(arguments or {"model": arithmetic.Net()}))


def fed_job(*sites):
    job = FedJob("job")
    job.to_server(FedAvg())
    for site in sites:
        job.to(ScriptRunner(SCRIPT), site)
    return job


def exported(job, folder):
    """Our classes and their arguments, by config file."""
    job.export_job(str(folder)) if isinstance(job, FedJob) else job.export(str(folder))
    assert not list(folder.rglob("nvflare_tensor_stream*"))
    found = {}

    def note(part):
        if str(part.get("path")).startswith("nvflare_tensor_stream"):
            found.setdefault(name, {})[part["path"].partition(".")[2]] = part.get("args", {})
        return part

    for path in folder.glob("job/*/config/config_fed_*.json"):
        name = f"{path.parts[-3]}/{path.stem.removeprefix('config_fed_')}"
        json.loads(path.read_text(), object_hook=note)
    return found


def test_every_option_survives_export_from_a_recipe(tmp_path):
    assert tuple(EVERY_OPTION) == OPTION_NAMES
    assert exported(enable_streaming(recipe(), **EVERY_OPTION), tmp_path) == {
        "app/server": {"TensorServerStreamer": EVERY_OPTION},
        "app/client": {
            "TensorClientStreamer": {k: v for k, v in EVERY_OPTION.items() if k not in ("resume", "keep_every")}
        },
    }


@pytest.mark.parametrize("name", COMPONENTS)
def test_every_option_survives_export_from_each_component(tmp_path, name):
    job = fed_job("site-1")
    job.to_server(getattr(package, name)(**EVERY_OPTION))
    assert exported(job, tmp_path) == {"app_server/server": {name: EVERY_OPTION}}


@pytest.mark.parametrize("stock", [server.TensorServerStreamer, client.TensorClientStreamer])
def test_the_streamers_take_nvflares_arguments_by_name_and_position(tmp_path, stock):
    names = list(inspect.signature(stock).parameters)
    arguments = dict(zip(names, ["numpy", ["fit"], 900.0, 60.0], strict=False))
    ours, job = getattr(package, stock.__name__), fed_job("site-1")
    job.to_server(ours(*arguments.values()))
    assert list(arguments) == names
    assert exported(job, tmp_path) == {"app_server/server": {stock.__name__: arguments}}
    assert Options.parse(ours(**arguments)._given()).timeout == 900
    assert Options.parse(ours(tensor_send_timeout=30)._given()).timeout == Options.timeout


def test_each_site_with_an_app_of_its_own_gets_the_components(tmp_path):
    apps = ["app_north/client", "app_server/server", "app_south/client"]
    assert sorted(exported(enable_streaming(fed_job("north", "south")), tmp_path / "job")) == apps
    per_site = recipe()
    set_per_site_config(per_site, {"north": {"train_args": "-n"}, "south": {"train_args": "-s"}})
    assert sorted(exported(enable_streaming(per_site), tmp_path / "recipe")) == apps


def test_the_disk_classes_survive_export_and_a_relative_checkpoint_is_packed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"w": torch.ones(2)}, "start.safetensors")
    arguments = {"aggregation_weights": {"site-1": 2.0}, "exclude_vars": "head", "folder": "/scratch"}
    job = recipe(aggregator=DiskAggregator(**arguments), model_persistor=SafetensorsPersistor("start.safetensors"))
    found = exported(enable_streaming(job), tmp_path / "out")["app/server"]
    assert found["DiskAggregator"] == arguments
    assert found["SafetensorsPersistor"] == {"checkpoint": "start.safetensors", "exchange_format": "numpy"}
    assert (tmp_path / "out/job/app/config/start.safetensors").is_file()
    with pytest.raises(ValueError, match=r"missing\.pt does not exist here"):
        recipe(model_persistor=SafetensorsPersistor("missing.pt"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "fp4"}, f"unknown codec 'fp4'; the codecs are {', '.join(CODECS)}"),
        ({"timout": 5}, "unknown option 'timout'. Did you mean 'timeout'?"),
        *(({"codec": "compact", "bits": bad}, "from 0.25 to 4") for bad in (0.2, 4.1, "1", True, float("nan"))),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"tasks": []}, "tasks is empty"),
        ({"exact": [1]}, "exact must be a list of names"),
        ({"chunk_bytes": 4 << 20}, "chunk_bytes must be a whole number from 16384 to 3686400"),
        ({"window": True}, "window must be a whole number"),
        ({"eager": "no"}, "eager must be true or false"),
        ({"folder": ""}, "folder must be a path"),
    ],
)
def test_a_bad_option_fails_as_the_job_is_built_and_leaves_it_unchanged(tmp_path, options, message):
    job = recipe()
    for build in (lambda: enable_streaming(job, **options), lambda: package.TensorSender(**options)):
        with pytest.raises(package.TensorStreamError) as raised:
            build()
        assert message in str(raised.value)
    assert exported(job, tmp_path) == {}


def test_what_enable_streaming_refuses():
    with pytest.raises(ValueError, match="bits applies only to the codec compact, and the codec is mxfp4"):
        enable_streaming(recipe(), "mxfp4", bits=1)
    with pytest.raises(TypeError, match="Recipe or FedJob, not str"):
        enable_streaming("job")
    with pytest.raises(ValueError, match="already enabled"):
        enable_streaming(enable_streaming(recipe()))
    job = fed_job("site-1")
    job.to_server(server.TensorServerStreamer())
    with pytest.raises(ValueError, match="NVFlare's own tensor streamers"):
        enable_streaming(job)


def test_a_sites_components_share_their_options():
    assert Options.merge([{"codec": "MXFP4"}, {"codec": "mxfp4", "window": 2}, {}]) == Options("mxfp4", window=2)
    with pytest.raises(ValueError, match="one component sets window to 2 and another to 3"):
        Options.merge([{"window": 2}, {"window": 3}])


@pytest.mark.slow
def test_public_names_resolve_and_exact_streaming_imports_nothing_heavy():
    assert all(locate(f"nvflare_tensor_stream.{name}") for name in package.__all__)
    code = "import sys, nvflare_tensor_stream as p; assert 'torch' not in sys.modules; p.TensorSender; p.DiskAggregator"
    code += "; assert not {'numba', 'pandas', 'matplotlib', 'tensorboard'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
