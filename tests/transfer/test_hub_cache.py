"""A site takes the first model's tensors from its own Hub cache."""

import pytest
import torch
from safetensors.torch import save_file

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.site_settings import variable
from nvflare_tensor_stream.transfer.server.download import ServedDownload

from ..command import snapshot
from ..ends import Federation, assert_same, moved
from ..hub import revision

constants = pytest.importorskip("huggingface_hub.constants")
NAME, TENSOR = "lab/model", 400_000
MODEL = {f"h.{n}.w": torch.randn(100_000, generator=torch.Generator().manual_seed(n)) for n in range(3)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    save_file(MODEL, revision(tmp_path / "hub", NAME) / "model.safetensors")
    return tmp_path / "hub"


@pytest.fixture
def job(tmp_path, hub):
    def job(name=NAME, site=None, **options):
        federation = Federation(tmp_path / "job", **options)
        federation.hub_model, federation.environment = name, site or {}
        return federation

    return job


def tensors_sent(federation, model=MODEL):
    task = federation.fetch("a", model)
    assert_same(task.model, model)
    return round(task.down.wire_bytes / next(iter(model.values())).nbytes)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    "sent",
    [
        MODEL,
        {f"transformer.{name}": tensor for name, tensor in MODEL.items()},
        dict(zip(MODEL, reversed(MODEL.values()), strict=True)),
        {name.upper(): tensor.bfloat16() for name, tensor in MODEL.items()},
        {name: tensor.half().numpy() for name, tensor in MODEL.items()},
    ],
    ids=["as it is", "with a prefix", "under each other's names", "renamed and in bf16", "as fp16 arrays"],
)
def test_the_model_is_found_however_the_job_sends_it(job, hub, sent, external):
    before, federation = snapshot(hub), job()
    federation.external = external
    assert tensors_sent(federation, sent) == 0
    assert snapshot(hub) == before


@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4", "compact"])
def test_later_rounds_build_on_it_and_look_no_more(job, codec, monkeypatch):
    federation = job(codec=codec)
    task = federation.fetch("a", MODEL)
    following = task.submit(moved(task.model, 1))
    monkeypatch.delattr(ServedDownload, "identify")
    later = federation.fetch("a", following)
    assert not task.down.frame_bytes
    assert codec in ("raw", "zstd") or task.up.wire_bytes + later.down.wire_bytes < TENSOR
    assert_same(federation.fetch("a", following, training=False).model, following)


def test_only_what_differs_is_sent(job, hub):
    assert tensors_sent(job(), moved(MODEL, 1, only=["h.1.w"])) == 1


def test_a_changed_bit_costs_one_tensor(job, hub):
    (file,) = hub.rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1000] ^= 1
    file.write_bytes(data)
    assert tensors_sent(job()) == 1


@pytest.mark.parametrize("spoil", [lambda file: file.write_bytes(file.read_bytes()[:-9]), lambda file: file.unlink()])
def test_a_revision_that_cannot_be_read_is_passed_over(job, hub, spoil):
    save_file(moved(MODEL, 2), (other := revision(hub, NAME, "b")) / "model.safetensors")
    spoil(other / "model.safetensors")
    assert tensors_sent(job()) == 0


def test_shards_and_torch_files_of_any_revision_serve(job, hub):
    first, second = moved(MODEL, 1), moved(MODEL, 2)
    torch.save(first, revision(hub, NAME, "b") / "pytorch_model.bin")
    save_file(second, (sharded := revision(hub, NAME, "c")) / "part.safetensors")
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {"h.0.w": "part.safetensors"}}')
    assert tensors_sent(job(), {"a": first["h.0.w"], "b": second["h.1.w"], "c": MODEL["h.2.w"]}) == 0


@pytest.mark.parametrize(
    "how",
    [
        {"name": ""},
        {"name": "lab/other"},
        {"name": "lab/other/../../models--lab--model"},
        {"site": {variable("hub_cache"): "OFF"}},
        {"site": {variable("cache"): "off"}},
        {"cache": False},
    ],
    ids=str,
)
def test_the_site_looks_only_at_the_named_model_and_only_if_it_may(job, hub, how, monkeypatch):
    (hub / "models--lab--other").mkdir()
    monkeypatch.delattr(ServedDownload, "identify")
    assert tensors_sent(job(**how)) == 3


def test_a_site_may_allow_the_hubs_cache_alone(job):
    assert tensors_sent(job(site={variable("cache"): "off", variable("hub_cache"): "on"})) == 0
    with pytest.raises(TensorStreamError, match='NVFLARE_TENSOR_STREAM_HUB_CACHE must be "on" or "off", not \'0\''):
        tensors_sent(job(site={variable("hub_cache"): "0"}))
