"""A trainer's side and a job process's side in one process, between real ends."""

import gc
import multiprocessing
import os
import resource
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from nvflare.apis.dxo import DXO, from_shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.decomposers import common_decomposers
from nvflare.fuel.utils import fobs

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.messages.envelope import HANDOVER, content_of
from nvflare_tensor_stream.flare.trainer.handover.job_side import give, take
from nvflare_tensor_stream.flare.trainer.handover.trainer_side import TrainerSide
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.scratch.quota import Quota
from nvflare_tensor_stream.transfer.client.client import Client

from ..ends import Federation, assert_same, distance, moved, random_model
from ..site.awkward import awkward_payload

LARGE = 300_000  # values of a tensor that gets a file of its own


def big_model():
    return {**random_model(count=2, size=LARGE), "small": torch.randn(3000, generator=torch.Generator().manual_seed(9))}


def file_of(tensor):
    """The file that the system says a tensor's memory is a mapping of."""
    address = tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, name = (*line.split(maxsplit=5), "")[:6]
        if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return Path(name) if name.startswith("/") else None
    raise AssertionError("not mapped")


def copied(params):
    return {name: tensor.clone() for name, tensor in params.items()}


class Site:
    def __init__(self, root, external=True, cap=None, **options):
        common_decomposers.register()
        self.federation = federation = Federation(root, chunk_bytes=1 << 20, **options)
        self.path = root / "a"
        self.client = Client(Folder(self.path, cap and Quota(cap)), federation.options)
        federation.external, federation.lasting = external, {"a": self.client}
        self.client.folder.prepare()
        self.trainer, self.crossed = TrainerSide(), []
        self.trainer._introduce(lambda **_: {"folder": self.path, "max_disk_bytes": cap, "threads": None})

    def receive(self, params, data_filter=None, meta=None, **how):
        self.task = self.federation.assign("a", {"params": params, "meta": meta or {}}, audience=["a"], **how)
        content = self.task.download()
        self.data = DXO("WEIGHTS", content["params"], content["meta"]).to_shareable()
        if data_filter:
            data_filter(self.data["DXO"]["data"])
        return self.trainer.from_shareable(self.cross(give(self.data, self.client)))

    def fetch(self, params):
        """With the names that a lossy codec knows for weights."""
        self.task = self.federation.fetch("a", params, audience=["a"])
        self.data = DXO("WEIGHTS", vars(self.task).pop("model")).to_shareable()
        return self.trainer.from_shareable(self.cross(give(self.data, self.client))).params

    def hand_back(self, params, **fields):
        result = self.cross(self.trainer.to_shareable(FLModel(params=params, **fields)))
        take(result, self.client, self.task.client)
        return result

    def send(self, params, kind="WEIGHTS"):
        data = self.hand_back(params)["DXO"]["data"]
        result, self.data = copied(self.task.submit(data, kind)), None
        return result

    def cross(self, shareable):
        self.crossed.append(len(message := fobs.dumps(shareable)))
        return fobs.loads(message)

    def disk_bytes(self):
        return sum(path.stat().st_size for path in self.path.iterdir())


def nbytes(model):
    return sum(tensor.nbytes for tensor in model.values())


@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4", "mxint8", "compact"])
@pytest.mark.slow
def test_rounds_through_files_give_the_bits_and_bytes_of_rounds_in_memory(tmp_path, codec, dtype, kind):
    site, plain = (
        Site(tmp_path / "files", codec=codec),
        Federation(tmp_path / "plain", codec=codec, chunk_bytes=1 << 20),
    )
    model = {**random_model(0, dtype, 2, 2 * LARGE), "small": random_model(1, dtype)["w0"]}

    def trained(params, round):
        new = moved(params, round, only=["w0", "small"])
        return new if kind == "WEIGHTS" else {name: new[name] - params[name] for name in new}

    for round in range(3):
        given, task = site.fetch(model), plain.fetch("a", model, audience=["a"])
        assert_same(given, task.model)
        assert {file_of(tensor).parent for tensor in given.values()} == {site.path}
        result = site.send(trained(given, round), kind)
        assert_same(result, copied(task.submit(trained(task.model, round), kind)))
        model = result if kind == "WEIGHTS" else {name: model[name] + result[name] for name in model}
    assert [meter.frame_bytes for meter in site.federation.meters] == [meter.frame_bytes for meter in plain.meters]
    assert max(site.crossed) < 2000


def test_any_payload_crosses_in_both_directions(tmp_path):
    site, payload = Site(tmp_path), awkward_payload()
    model = site.receive({"w": np.arange(LARGE, dtype=np.float32)}, meta={"odd": payload})
    assert_same(model.meta["odd"], payload)
    assert file_of(model.params["w"]).parent == site.path
    assert_same(from_shareable(site.hand_back(model.params, meta={"odd": payload})).meta["odd"], payload)


def test_a_task_and_a_result_without_tensors_cross_as_they_are(tmp_path):
    site = Site(tmp_path)
    site.receive(big_model(), training=False)
    assert from_shareable(site.hand_back(None, metrics={"loss": 0.5})).data == {"loss": 0.5}
    task = DXO("METRICS", {"loss": 1.0}).to_shareable()
    assert content_of(give(task, site.client)) == content_of(task)


@pytest.mark.parametrize("size", [1000, LARGE])
def test_tied_names_share_no_memory_in_either_process_and_are_written_once(tmp_path, size):
    site, weight = Site(tmp_path), torch.randn(size)
    for _ in range(2):  # the second time, the trainer is known to write in place
        params = site.receive({"a": weight, "b": weight.detach(), "c": weight}).params
        params["a"] += 1
        assert params["c"] is params["a"]
        assert torch.equal(params["b"], weight)
        before = site.disk_bytes()
        result = site.hand_back({"a": params["a"], "b": params["a"].detach()})["DXO"]["data"]
        assert site.disk_bytes() - before <= weight.nbytes + 64
        result["a"].zero_()
        assert torch.equal(result["b"], weight + 1)
        site.client.end_task()


@pytest.mark.parametrize(
    "change",
    [
        lambda params: params["w1"][-1:].add_(1),
        lambda params: params["small"].mul_(2),
        lambda params: params.update(w0=params["w0"] * 2, new=torch.ones(5)),
        lambda params: params.update(part=params["w0"][16:], turned=params["w1"][:-1].view(1000, -1).T),
        lambda params: params.pop("w0"),
    ],
)
def test_the_trainer_gets_what_a_data_filter_made_and_the_sites_copy_is_unchanged(tmp_path, change):
    site, model = Site(tmp_path), big_model()
    change(wanted := copied(model))
    params = site.receive(model, change).params
    assert_same(params, wanted)
    assert all(map(file_of, site.data["DXO"]["data"].values()))
    params["w1"].zero_()
    params.get("part", params["small"]).zero_()
    assert "w0" not in params or torch.equal(params["w0"], wanted["w0"])
    assert_same(site.data["DXO"]["data"], wanted)
    assert_same(site.receive(model).params, model)
    assert site.task.down.skipped_bytes == nbytes(model)


def test_a_result_does_not_change_with_the_trainers_tensors(tmp_path):
    site = Site(tmp_path)
    params = site.fetch(big_model())
    params["w0"] += 1
    wanted, result = copied(params), site.hand_back(params)
    for tensor in params.values():
        tensor.zero_()
    assert_same(result["DXO"]["data"], wanted)


def test_a_tensor_that_comes_back_untouched_is_not_written(tmp_path):
    site, model = Site(tmp_path), big_model()
    params, before = site.fetch(model), site.disk_bytes()
    assert_same(site.hand_back(params)["DXO"]["data"], model)
    assert site.disk_bytes() == before


@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4"])
@pytest.mark.parametrize("external", [True, False])
@pytest.mark.parametrize("in_place", [False, True])
def test_what_a_trainer_keeps_from_earlier_rounds_never_changes(tmp_path, codec, external, in_place):
    site, model, kept = Site(tmp_path, external, codec=codec), big_model(), []
    for round in range(5):
        task = None if external else site.federation.fetch("a", model, audience=["a"])
        params = task.model if task else site.fetch(model)
        if in_place:
            params["w0"][:1000] += 0.01
        kept.append((params, copied(params)))
        result = {**moved(params, round), "w0": params["w0"]} if in_place else moved(params, round)
        model = moved(copied(task.submit(result)) if task else site.send(result), round)
        site.client.buffers.start_keeping()
        gc.collect()
    for params, values in kept:
        assert_same(params, values)


def test_a_trainer_can_return_the_tensors_of_an_earlier_round(tmp_path):
    site, model, rounds = Site(tmp_path, codec="zstd"), big_model(), []
    for round in range(3):
        rounds.append(site.fetch(moved(model, round)))
        assert_same(site.send(rounds[0]), moved(model, 0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_alone_keeps_a_view_keeps_its_values(tmp_path):
    site, model = Site(tmp_path, codec="zstd"), big_model()
    views, (ours, theirs) = [site.fetch(model)["w0"].numpy()], multiprocessing.Pipe()
    wanted = views[0].tobytes()

    def compare():
        theirs.recv()
        theirs.send(views[0].tobytes() == wanted)

    (child := multiprocessing.get_context("fork").Process(target=compare, daemon=True)).start()
    views.clear()
    site.send(moved(model, 1))
    gc.collect()
    site.send(moved(site.fetch(moved(model, 1)), 2))
    ours.send(None)
    assert ours.recv()
    child.join()


@pytest.mark.parametrize("external", [True, False])
def test_a_tensor_that_the_trainer_writes_in_place_comes_in_memory_until_it_stops(tmp_path, external):
    site, model, viewed = Site(tmp_path, external), big_model(), []
    for round in range(4):
        task = None if external else site.federation.fetch("a", model)
        params = task.model if task else site.fetch(model)
        assert_same(params, model)
        viewed.append([bool(file_of(params[name])) for name in ("w0", "w1")])
        params["w0"] = params["w0"].add_(1) if round < 2 else params["w0"] + 1
        model = copied(task.submit(params)) if task else site.send(params)
    assert viewed == [[True, True], [False, True], [False, True], [True, True]]


@pytest.mark.parametrize(("codec", "models"), [("raw", 0), ("mxfp4", 1)])
def test_the_files_are_private_and_gone_after_the_task(tmp_path, codec, models):
    site, model = Site(tmp_path, codec=codec), big_model()
    for round in range(3):
        result = site.hand_back(moved(site.fetch(model), round))
        assert 2 * nbytes(model) <= site.disk_bytes() < 2.05 * nbytes(model)
        assert {stat.S_IMODE(path.stat().st_mode) for path in site.path.iterdir()} == {0o600}
        model = copied(site.task.submit(result["DXO"]["data"]))
        assert site.disk_bytes() == pytest.approx(models * nbytes(model), abs=4096)
    del result, site.data
    gc.collect()
    assert f"{site.path}/" not in Path("/proc/self/maps").read_text()


def test_the_cap_counts_the_result_and_the_trainer_lives_on(tmp_path):
    model = big_model()
    site = Site(tmp_path, cap=int(1.6 * nbytes(model)))
    params = site.fetch(model)
    with pytest.raises(TensorStreamError, match=r"the option 'max_disk_bytes' allows 3\.7 MiB"):
        site.hand_back(moved(params, 0))
    site.client.end_task()
    assert site.disk_bytes() < 1.01 * nbytes(model)
    assert list(site.send({"w0": site.fetch(model)["w0"] + 1})) == ["w0"]


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    site, usage = Site(tmp_path), shutil.disk_usage(tmp_path)
    params = site.fetch(big_model())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    with pytest.raises(TensorStreamError, match=r"No space left on device\): 2\.3 MiB is needed and 1\.0 MiB is free"):
        site.hand_back(moved(params, 0))


def test_a_trainer_does_not_make_the_folder_again_after_the_job(tmp_path):
    site = Site(tmp_path)
    params = site.fetch(big_model())
    site.client.close()
    assert "cannot use the folder" in site.trainer.to_shareable(FLModel(params=params)).get_header(HANDOVER)["problem"]
    assert not site.path.exists()


def test_a_trainer_that_sees_no_folder_says_so(tmp_path):
    said = []
    TrainerSide()._introduce(
        lambda **f: said.append(f) or {"folder": tmp_path / "no", "max_disk_bytes": 0, "threads": 1}
    )
    assert said == [{}, {"problem": "No such file or directory"}]


def test_with_room_for_one_model_a_trainer_in_the_process_gets_memory(tmp_path):
    model = big_model()
    site = Site(tmp_path, external=False, cap=int(1.1 * nbytes(model)), codec="mxfp4")
    for round in range(3):
        task = site.federation.fetch("a", model, audience=["a"])
        assert bool(file_of(task.model["w0"])) == (round == 0)
        assert distance(task.model, model) < 0.2 * distance(moved(model, 0), model)
        model = copied(task.submit(moved(task.model, round)))


@pytest.mark.parametrize("external", [True, False])
def test_a_file_that_changes_under_the_trainer_fails_the_task_and_a_deleted_one_does_not(tmp_path, external):
    federation, model = Federation(tmp_path, codec="mxfp4", chunk_bytes=1 << 20), big_model()
    federation.external = external
    task = federation.fetch("a", model)
    with (path := file_of(task.model["w0"])).open("r+b") as file:
        file.write(b"damage")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # the clock may not have ticked
    with pytest.raises(TensorStreamError, match="was changed while the trainer had its tensors"):
        task.submit(moved(task.model, 0))
    task = federation.fetch("a", model)
    file_of(task.model["w0"]).unlink()
    assert_same(task.submit(moved(task.model, 0))["w0"], moved(model, 0)["w0"])


@pytest.mark.parametrize("external", [True, False])
def test_the_cache_fills_files_too(tmp_path, external):
    model = big_model()
    for job in ("first", "second"):
        federation = Federation(tmp_path / job, chunk_bytes=1 << 20)
        federation.external, federation.environment = external, {"NVFLARE_TENSOR_STREAM_CACHE": str(tmp_path / "cache")}
        task = federation.fetch("a", model)
        assert_same(task.model, model)
        assert file_of(task.model["w0"]).parent == tmp_path / job / "a"
    assert task.down.skipped_bytes == nbytes(model)


@pytest.mark.slow
def test_a_model_may_have_more_files_than_a_process_may_have_open(tmp_path):
    site, model = Site(tmp_path), random_model(count=80, size=1 << 18)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 60, limits[1]))
    try:
        assert_same(site.send(moved(site.fetch(model), 0)), moved(model, 0))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
