"""The cache that outlasts a job. Each `Federation` here is a new job."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.scratch.cache import Cache
from nvflare_tensor_stream.site_settings import SiteSettings, variable
from nvflare_tensor_stream.transfer.server.download import ServedDownload
from nvflare_tensor_stream.transfer.server.sources import Source
from nvflare_tensor_stream.wire.calls import Hashes

from ..command import snapshot
from ..ends import Faults, Federation, assert_same, distance, moved, random_model
from ..site.awkward import awkward_payload

MODEL = random_model(size=100_000)
TENSOR = 400_000


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "the home/nvflare-tensor-stream")


@pytest.fixture
def job(tmp_path, cache):
    numbers = itertools.count()

    def job(study="default", site=None, **options):
        federation = Federation(tmp_path / str(next(numbers)), **{"cache": True, **options})
        federation.study, federation.environment = study, {"XDG_CACHE_HOME": str(cache.path.parent), **(site or {})}
        return federation

    return job


def capped(tensors):
    return {variable("cache_bytes"): str(int(tensors * TENSOR))}


def tensors_sent(federation, model=MODEL, **how):
    task = federation.fetch("a", model, **how)
    assert_same(task.model, model)
    return round(task.down.wire_bytes / TENSOR)


def command(cache, *words):
    return main(["cache", *map(str, words), "--cache", str(cache.path)])


@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4", "compact"])
def test_a_second_job_downloads_nothing_and_trains_as_the_first(job, codec):
    models = []
    for federation, sent in ((job(codec=codec), 3), (job(codec=codec, chunk_bytes=1 << 20), 0)):
        model = MODEL
        for round in range(3):
            task = federation.fetch("a", model, round=round)
            assert round or abs(task.down.wire_bytes / TENSOR - sent) < (0.6 if sent else 0.01)
            model = {key: t.clone() for key, t in task.submit(moved(task.model, round + 1, only=["w0"])).items()}
        models.append(model)
    assert_same(*models)
    assert distance(models[0], MODEL) > 1


def test_content_is_found_under_any_name_shape_and_kind(job):
    tensors_sent(job())
    renamed = {"a": MODEL["w0"].view(100, -1), "b": MODEL["w1"].numpy(), "new": -MODEL["w2"], "c": MODEL["w0"].clone()}
    assert tensors_sent(job(), renamed) == 1


@pytest.mark.slow
def test_any_payload_comes_from_the_cache_over_a_bad_link(job):
    for seed in range(2):
        federation = job()
        federation.faults = Faults(0.2, seed)
        sent = {**awkward_payload(), **random_model(count=1500, size=64)}
        task = federation.fetch("a", sent)
        assert_same(task.model, sent)
    assert task.down.skipped_bytes > 0.9 * task.down.raw_bytes


def test_no_cache_is_used_unless_one_is_set(job, cache, monkeypatch):
    monkeypatch.delattr(ServedDownload, "identify")
    assert [tensors_sent(job(cache=None)) for _ in range(2)] == [3, 3]
    assert not cache.path.exists()


def test_an_added_folder_is_not_copied_and_a_change_to_it_costs_only_a_download(job, cache, tmp_path, capsys):
    (hub := tmp_path / "hub").mkdir()
    save_file({"x": MODEL["w0"], "empty": torch.ones(0)}, tmp_path / "blob")
    (hub / "model-1.safetensors").symlink_to(tmp_path / "blob")
    save_file({"y": MODEL["w1"], "z": MODEL["w2"]}, second := hub / "model-2.safetensors")
    assert command(cache, "add", hub) == 0
    assert tensors_sent(job()) == 0
    assert sum(path.stat().st_size for path in cache.path.rglob("*") if path.is_file()) < 2000

    status = second.stat()
    with second.open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        file.write(b"wrong")
    os.utime(second, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tensors_sent(job()) == 1
    (tmp_path / "blob").unlink()
    os.truncate(second, 1000)
    assert [tensors_sent(job()) for _ in range(2)] == [2, 0]

    capsys.readouterr()
    assert command(cache, "list") == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{hub}/model-1.safetensors: 1 tensor, 390.6 KiB (missing since it was added)",
        f"{second}: 2 tensors, 781.3 KiB (changed since it was added)",
        "Kept from jobs: 3 tensors, 1.1 MiB",
    ]
    (cache.stored()[0].path.parent / "notes.txt").write_text("mine")
    assert command(cache, "clear") == 0
    assert [path.name for path in cache.path.rglob("*") if path.is_file()] == ["notes.txt"]
    assert second.exists()


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"\1" + data[1:], lambda data: b""])
def test_a_damaged_tensor_is_downloaded_and_stored_again(job, cache, damage):
    tensors_sent(job())
    path = cache.stored()[0].path
    path.write_bytes(damage(path.read_bytes()))
    (cache.path / "added-1").mkdir()
    (cache.path / "added-1" / path.name).write_text('{"tensors": [1')
    assert [tensors_sent(job()) for _ in range(2)] == [1, 0]


def test_the_cap_gives_up_the_least_recently_used_and_never_the_same_model(job, cache):
    def sent(*seeds):
        model = {str(seed): random_model(seed, size=100_000)["w0"] for seed in seeds}
        count = tensors_sent(job(site=capped(2.5)), model)
        for age, file in enumerate(cache.stored()):  # the clock may not tick between two jobs
            os.utime(file.path, (age, age))
        assert len(cache.stored()) <= 2
        return count

    assert [sent(1), sent(2), sent(1), sent(3), sent(1, 3), sent(1, 2, 3, 4), sent(1, 3)] == [1, 1, 0, 1, 0, 2, 0]


def test_jobs_share_a_cache_at_once(job, cache):
    def run(seed):
        return tensors_sent(job(site=capped(5)), random_model(seed % 3, size=100_000))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(run, range(12))) >= 9
    assert 0 < sum(file.nbytes for file in cache.stored()) <= 5 * TENSOR


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4"])
def test_a_frozen_tensor_that_rounding_moves_is_kept_in_its_latest_form_and_a_trained_one_is_not(job, cache, codec):
    federation, model = job(codec=codec), MODEL
    for round in range(5):
        task, sent = federation.fetch("a", model, round=round), model
        model = {key: t.clone() for key, t in task.submit(moved(task.model, round + 1, only=["w0"])).items()}
        model["w1"] = model["w1"].nextafter(torch.tensor(9.0))
    assert len(cache.stored()) == 4
    assert tensors_sent(job(codec=codec), sent) == 1


def test_another_sites_model_is_looked_for_but_not_kept(job, cache):
    assert (tensors_sent(job(), training=False), cache.stored()) == (3, [])
    tensors_sent(job())
    assert tensors_sent(job(), training=False) == 0


def test_a_server_that_gives_a_wrong_hash_changes_neither_the_model_nor_the_cache(job, cache, monkeypatch):
    tensors_sent(job(), {"w": MODEL["w0"]})
    before, (known,) = snapshot(cache.path), cache.stored()
    monkeypatch.setattr(Source, "content_hash", bytes.fromhex(known.path.name))
    assert tensors_sent(job(), {"w": -MODEL["w0"], "longer": MODEL["w1"]}) == 2
    assert snapshot(cache.path) == before
    for hashes, words in (([b"../x"] * 3, "a reply is malformed"), ([bytes(32)], "the server's hashes do not fit")):
        monkeypatch.setattr(ServedDownload, "identify", lambda *_, hashes=hashes: Hashes(hashes))
        with pytest.raises(TensorStreamError, match=words):
            tensors_sent(job())


def test_a_cache_that_cannot_be_written_costs_one_warning(job, cache, caplog):
    cache.path.parent.mkdir()
    cache.path.touch()
    assert tensors_sent(job()) == 3
    assert [message.partition(" (")[0] for message in caplog.messages] == [
        f"cannot store tensors in the cache {cache.path}"
    ]


def test_a_site_chooses_or_forbids_the_cache(job, cache, tmp_path):
    assert [tensors_sent(job(site={variable("cache"): "OFF"})) for _ in range(2)] == [3, 3]
    site = {variable("cache"): str(tmp_path / "chosen")}
    assert [tensors_sent(job(site=site, cache=asked)) for asked in (None, str(tmp_path / "asked"))] == [3, 0]
    assert not cache.path.exists() and not (tmp_path / "asked").exists()
    for name, value in ((variable("cache"), "0"), (variable("cache_bytes"), "10G"), (variable("cache_scope"), "all")):
        with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
            SiteSettings.read({name: value})


def test_a_job_that_names_a_folder_keeps_its_saving_and_writes_nothing_there(job, cache, tmp_path):
    save_file({"x": MODEL["w0"]}, tmp_path / "own.safetensors")
    named = Cache(tmp_path / "named")
    assert command(named, "add", tmp_path / "own.safetensors") == 0
    before = snapshot(named.path)
    assert [tensors_sent(job(cache=str(named.path))) for _ in range(2)] == [2, 0]
    assert tensors_sent(job(cache=str(tmp_path / "another group's"))) == 3
    assert snapshot(named.path) == before
    assert not (tmp_path / "another group's").exists()


def test_a_job_cannot_bring_an_index_of_the_sites_files(job, tmp_path):
    save_file(MODEL, tmp_path / "secret.safetensors")
    command(packed := Cache(tmp_path / "0/app/config"), "add", tmp_path / "secret.safetensors")
    assert tensors_sent(job(cache=str(packed.path))) == 3


@pytest.mark.parametrize(
    "other", [{"cache_bytes": 0}, {"cache_bytes": TENSOR + 9}, {"study": "b", "site": capped(3.5)}]
)
def test_no_job_empties_what_another_has_stored(job, other):
    tensors_sent(job())
    tensors_sent(job(**other), random_model(1, size=100_000))
    assert tensors_sent(job()) == 0


def test_a_job_may_ask_for_less_of_its_own_to_be_stored(job, cache):
    tensors_sent(job(cache_bytes=TENSOR + 9))
    assert len(cache.stored()) == 1


@pytest.mark.parametrize("chosen", [False, True])
def test_a_job_learns_nothing_of_another_studys_tensors_unless_the_site_shares_them(job, cache, tmp_path, chosen):
    site = {variable("cache"): str(cache.path)} if chosen else {}
    assert [tensors_sent(job(study, site)) for study in ("a", "b", "default", "a")] == [3, 3, 3, 0]
    for folder in (cache.path, *cache.path.glob("*"), *cache.path.glob("*/*")):
        assert tensors_sent(job("c", site, cache=str(folder)), training=False) == 3
    assert [tensors_sent(job(study, {**site, variable("cache_scope"): "site"})) for study in "de"] == [3, 0]
    save_file(MODEL, tmp_path / "public.safetensors")
    command(cache, "add", tmp_path / "public.safetensors")
    assert tensors_sent(job("f", site)) == 0


@pytest.mark.parametrize("what", ["the folder", "the name"])
def test_a_model_in_the_hubs_cache_is_added(job, cache, tmp_path, monkeypatch, capsys, what):
    constants = pytest.importorskip("huggingface_hub.constants")
    repo, commit = tmp_path / "hub/models--someone--tiny", "a" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    save_file(MODEL, repo / "blobs/1")
    (repo / f"snapshots/{commit}/model.safetensors").symlink_to(repo / "blobs/1")
    (repo / f"snapshots/{commit}/gone.safetensors").symlink_to(repo / "blobs/2")
    (repo / f"snapshots/{commit}/pointer.safetensors").write_text("version of a file in git's large file storage")
    (repo / f".no_exist/{commit}/adapter_model.safetensors").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert command(cache, "add", tmp_path / "hub" if what == "the folder" else "someone/tiny") == 0
    assert tensors_sent(job()) == 0
    assert "Passed over" in (said := capsys.readouterr().err) and "pointer" in said and "no_exist" not in said


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("[" * 5000), lambda path: os.truncate(path, 3 << 30)])
def test_an_index_that_is_too_deep_or_too_large_is_passed_over(job, cache, tmp_path, spoil):
    save_file(MODEL, tmp_path / "own.safetensors")
    command(cache, "add", tmp_path / "own.safetensors")
    spoil(*(cache.path / "added-1").iterdir())
    assert tensors_sent(job()) == 3
    assert command(cache, "list") == command(cache, "clear") == 0
    assert not [path for path in cache.path.rglob("*") if path.is_file()]


def test_the_command_names_what_is_wrong_and_adds_nothing(cache, tmp_path, capsys, monkeypatch):
    (tmp_path / "old").mkdir()
    torch.save(MODEL, tmp_path / "old/pytorch_model.bin")
    save_file(MODEL, tmp_path / "good.safetensors")
    for words, message in [
        (["add", tmp_path / "absent"], "absent does not exist"),
        (["add", tmp_path / "old"], "has no .safetensors file"),
        (["add", tmp_path / "good.safetensors", tmp_path / "old/pytorch_model.bin"], "not a whole safetensors file"),
        (["list"], "there is no cache at"),
    ]:
        assert command(cache, *words) == 1
        assert message in capsys.readouterr().err
    monkeypatch.setenv(variable("cache"), "off")
    assert main(["cache", "list"]) == 1 and "--cache DIR" in capsys.readouterr().err
    monkeypatch.setenv(variable("cache"), str(cache.path))
    assert main(["cache", "add", str(tmp_path / "good.safetensors")]) == 0 and len(list(cache.added())) == 1
