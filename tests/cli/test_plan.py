"""`plan`: what it reads, what it says, and its figures against real ends. benchmarks/plan.py has whole jobs."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file, save_model

from nvflare_tensor_stream import StreamingFedAvgRecipe, enable_streaming
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.system.units import parse_duration, parse_rate

from .. import tiny_gpt2
from ..aggregation import jobs
from ..ends import Federation, moved, random_model
from ..hub import revision

KEYS = {
    "round_bytes",
    "round_seconds",
    *(f"{end}_{room}_bytes" for end in ("server", "site") for room in ("memory", "disk")),
}


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        capsys.readouterr()
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return plan


@pytest.mark.parametrize("size", ["7e9", "7bn", "7 Billion", "7000M", "28GB"])
def test_a_size_may_be_spelt_in_any_usual_way(plan, size):
    assert plan(size)["model"]["parameters"] == 7_000_000_000


@pytest.mark.parametrize(
    ("model", "cause"),
    [("14G", "such as 7B"), ("7,5B", "such as 7B"), ("1e999", "such as 7B"), ("/dev/zero", "device")],
)
def test_what_is_no_size_and_no_model_is_refused_without_asking_the_hub(capsys, model, cause):
    assert main(["plan", model]) == 1
    assert model in (said := capsys.readouterr().err) and cause in said


def test_kept_models_are_counted_on_the_server_in_a_pod_and_in_the_resume_folder(plan):
    without, keeping = (plan("1B", "--rounds", 11, *flags) for flags in ((), ("--keep-every", 3)))
    for figure in (lambda it: it["codecs"]["raw"]["server_disk_bytes"], lambda it: it["resume_folder_bytes"]):
        assert figure(keeping) - figure(without) == pytest.approx(3 * 4e9, rel=0.04)
    assert keeping["server_pod_bytes"]["raw"] >= 3 * (3 + 2) * 4e9 and "keep_every=3" in keeping["lines"][0]


@pytest.mark.parametrize("codec", ["lossless", "raw", "mxint8", "mxfp4", "compact"])
@pytest.mark.parametrize("trained", [4, 1])
def test_bytes_and_a_sites_disk_are_those_of_real_ends(tmp_path, plan, codec, trained):
    save_file(model := random_model(count=4, size=300_000), tmp_path / "model.safetensors")
    planned = plan(tmp_path / "model.safetensors", "--sites", 1, "--link", "10gbit", "--trained", trained / 4)
    federation, sent = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20, threads=1), []
    for round in range(3):
        task = federation.fetch("a", model, audience="a", round=round)
        result = task.submit(moved(task.model, round, 0.001, list(model)[:trained]))
        model = {name: tensor.clone() for name, tensor in result.items()}
        sent.append(sum(meter.wire_bytes for meter in federation.meters[-2:]))
    figures = planned["codecs"][codec]
    for key, measured in (("first_round_bytes", sent[0]), ("round_bytes", sent[2])):
        least, most = figures["ranges"][key]
        assert 0.99 * least <= measured <= 1.01 * most
        assert figures[key] == pytest.approx(measured, rel=0.3 if codec in ("lossless", "compact") else 0.1)
    assert federation.meters[-1].site_disk_bytes <= figures["site_disk_bytes"]


def test_the_link_the_servers_link_and_training_set_the_time(plan):
    def seconds(*arguments):
        return plan("1GB", "--sites", 4, *arguments)["codecs"]["nvflare"]["round_seconds"]

    alone = seconds("--link", "10mbit")
    assert alone == pytest.approx(2 * 8e9 / 9.5e6, rel=0.01)
    assert seconds("--link", "1gbit", "--server-link", "40mbit") == pytest.approx(alone)
    assert seconds("--link", "10mbit", "--training-time", "10min") == pytest.approx(alone + 600)


def test_the_download_crosses_beside_the_upload_in_all_rounds_but_the_first(plan):
    figures, one_way = plan("1GB", "--link", "10mbit")["codecs"]["raw"], 8e9 / 9.5e6
    assert figures["round_seconds"] == pytest.approx(one_way, rel=0.01)
    assert figures["first_round_seconds"] == pytest.approx(2 * one_way, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "codec"),
    [
        ("7B --link 100mbit --sites 4", "compact"),
        ("7B --link 200mbit --sites 4", "mxfp4"),
        ("7B --link 250mbit --cached --training-time 5min", "mxfp4"),
        ("7B --link 500mbit --cached --training-time 5min", "mxint8"),
        ("7B --link 1gbit --cached --training-time 5min", "lossless"),
        ("7B --link 10gbit --training-time 1h", "lossless"),
        ("7B --link 200mbit --lora 8 --training-time 5min", "lossless"),
    ],
)
def test_the_most_exact_codec_that_costs_little_time_is_recommended(plan, capsys, arguments, codec):
    planned = plan(*arguments.split())
    assert planned["recommended"] == codec
    assert all(each.keys() >= KEYS for each in planned["codecs"].values())
    assert main(["plan", *arguments.split()]) == 0
    text = capsys.readouterr().out
    assert f"Use {codec}:" in text and f'  enable_streaming(recipe, codec="{codec}")\n' in text
    assert max(map(len, text.splitlines())) <= 80


def test_ranks_share_the_weights_and_write_a_whole_result(tmp_path, plan):
    save_file(random_model(count=4, size=300_000), path := tmp_path / "model.safetensors")
    one, four = (plan(path, "--trained", "25%", *how) for how in (["--external"], ["--ranks", 4]))
    assert 4 * four["rank_bytes"] == one["rank_bytes"] == one["model"]["bytes"]
    more = four["codecs"]["raw"]["site_disk_bytes"] - one["codecs"]["raw"]["site_disk_bytes"]
    assert more == pytest.approx(0.75 * one["model"]["bytes"], rel=0.05)
    assert 'launch_external_process=True, command="torchrun --standalone --nproc-per-node 4"' in four["lines"][1]


def test_a_size_loads_neither_torch_nor_nvflare():
    code = "import sys; from nvflare_tensor_stream.cli import main; main(['plan', '7B']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "nvflare_tensor_stream.planning.costs" in loaded and not {"torch", "nvflare"} & {*loaded}


@pytest.mark.parametrize("name", ["model.safetensors", 'my "model".pt'])
def test_a_tied_tensor_travels_once_and_the_printed_lines_run(tmp_path, plan, monkeypatch, name):
    net = torch.nn.Sequential(torch.nn.Linear(500, 500, bias=False), torch.nn.Linear(500, 500, bias=False))
    net[1].weight = net[0].weight
    monkeypatch.chdir(tmp_path)
    (tmp_path / "client.py").touch()
    torch.save({"model": net.state_dict()}, name) if name.endswith(".pt") else save_model(net, name)
    planned = plan(name, "--link", "10gbit", "--dtype", "bf16", "--external", "--optimizer", "adam")
    assert planned["model"] == {"parameters": 250_000, "bytes": 500_000, "dtype": "bfloat16"}
    assert planned["codecs"]["nvflare"]["round_bytes"] == pytest.approx(4 * 2 * 500_000, abs=50_000)
    exec(planned["lines"][1], names := {"StreamingFedAvgRecipe": StreamingFedAvgRecipe})
    with pytest.raises(ValueError, match="already enabled"):
        exec(planned["lines"][0], {**names, "enable_streaming": enable_streaming})
    assert names["recipe"].model_persistor.checkpoint.endswith(name)


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_a_config_alone_gives_the_model_and_its_adapter(tmp_path, plan, monkeypatch):
    import huggingface_hub.constants
    import peft
    from transformers import AutoModelForCausalLM

    folder = tiny_gpt2.build(revision(tmp_path, "some/model"))
    model, with_weights = AutoModelForCausalLM.from_pretrained(folder), plan(folder)
    assert with_weights["model"]["parameters"] == model.num_parameters()
    named = sum(tensor.nbytes for tensor in model.state_dict().values())  # the tied head has 64 KiB of that
    assert with_weights["codecs"]["nvflare"]["round_bytes"] / 4 == pytest.approx(named, abs=15_000)
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert plan(folder)["codecs"] == plan("some/model", "--no-cached")["codecs"] == with_weights["codecs"]

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=True))
    adapter = plan("some/model", "--lora", 4, "--lora-targets", "all-linear")
    assert adapter["model"]["parameters"] == adapted.get_nb_trainable_parameters()[0]


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("source", ["the Hub", "a folder in the job"])
def test_a_pod_has_room_for_the_start_and_for_nvflares_zip_of_the_result(tmp_path, plan, monkeypatch, source):
    import huggingface_hub.constants
    from nvflare.app_opt.job_launcher.workspace_cell_transfer import _zip_results_to_file

    folder = tiny_gpt2.build(revision(tmp_path, "some/model"), width=256)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def train(params, *_):
        return {name: each + torch.randn_like(each) for name, each in params.items()}

    job = jobs.run(tmp_path, folder, train, num_rounds=3, losses=[3, 2, 1])
    job.fire_event("_end_run", job.new_context())
    if source != "the Hub":
        shutil.copytree(folder, job.app / "config/start")
    _zip_results_to_file(str(job.app.parents[1]), "job", str(job.app.parents[1] / "result.zip"))
    files = [*job.app.parents[1].rglob("*"), *(folder.iterdir() if source == "the Hub" else ())]
    used = sum({path.stat().st_ino: path.stat().st_size for path in files if path.is_file()}.values())
    planned = plan("some/model" if source == "the Hub" else folder, "--link", "10gbit")
    assert planned["codecs"]["raw"]["ranges"]["server_disk_bytes"][1] < used
    assert used <= planned["server_pod_bytes"]["raw"] < 1.25 * used


def test_an_adapter_on_a_size_is_near_that_of_a_real_model(plan):
    # Llama 2 7B has 32 layers of width 4,096, and 11,008 in their middle.
    default, every = (
        plan("7B", "--lora", 8, *more)["model"]["parameters"] for more in ((), ("--lora-targets", "all-linear"))
    )
    assert default == pytest.approx(32 * 8 * 4 * 4096, rel=0.1)
    assert every == pytest.approx(32 * 8 * (8 * 4096 + 3 * (4096 + 11008)), rel=0.1)


def test_rates_and_times_as_people_write_them():
    same = ("200mbit", "200Mbit/s", "200 Mbps", "0.2gbit", "25MB/s", "200Mb", "25 MByte/s", "200000kbit")
    assert {parse_rate(text) for text in same} == {2e8}
    assert {parse_duration(text) for text in ("5400", "5400s", "90min", "90 m", "1.5h")} == {5400}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("7B --link 200", "with its unit"),
        ("7B --link 0mbit", "with its unit"),
        ("7B --trained 10", "such as 0.1 or 10%"),
        ("7B --trained nan", "such as 0.1 or 10%"),
        ("7B --sites 0", "at least 1"),
        ("7B --training-time soon", "such as 90s"),
        ("7B --lora 8 --trained 0.5", "not allowed with"),
        ("7B --lora-targets q_proj", "needs --lora"),
        ("0B", "from 1k to 100T"),
        ("7000000", "no size such as 7B"),
        ("missing.safetensors", "is no file or folder"),
        ("empty", "has no model.safetensors"),
        ("cut.safetensors", "not a whole safetensors file"),
        ("notes.txt", "neither a safetensors file nor a state dict"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    (tmp_path / "notes.txt").write_text("hello")
    try:
        status = main(["plan", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    assert status and message in capsys.readouterr().err
