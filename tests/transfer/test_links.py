"""Faulty, slow and dead links, aborts, bad disks, and what is left behind."""

import gc
import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.errors import Retry, TaskOver
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.transfer.client.upload import Outgoing
from nvflare_tensor_stream.transfer.link import meter
from nvflare_tensor_stream.transfer.link.meter import Meter
from nvflare_tensor_stream.transfer.server.replicas import Replicas
from nvflare_tensor_stream.wire import calls

from ..command import wait_until
from ..ends import Faults, Federation, assert_same, dxo, moved, random_model

both_codecs = pytest.mark.parametrize("codec", ["raw", "mxfp4"])


def two_rounds(federation):
    model = random_model(size=60_000)
    for round in range(2):
        task = federation.fetch("a", model)
        model = task.submit(moved(task.model, round))
    return model, task


def after(count, then):
    """A link that works for `count` messages, and then is `then`."""
    sent = iter(range(count))
    return lambda deliver, request: deliver(request) if next(sent, None) is not None else then(deliver, request)


def dead(*_):
    raise Retry("unreachable")


@pytest.mark.slow
@both_codecs
@pytest.mark.parametrize("kind", Faults.KINDS)
def test_each_fault_is_mended(tmp_path, codec, kind):
    faulty = Federation(tmp_path / "faulty", codec=codec)
    faulty.faults = Faults(0.3, kinds=[kind])
    assert_same(two_rounds(faulty)[0], two_rounds(Federation(tmp_path / "clean", codec=codec))[0])
    assert faulty.faults.seen[kind] > 5


@pytest.mark.slow
@both_codecs
def test_every_acknowledgement_lost_once_and_a_result_sent_twice(tmp_path, codec):
    federation, answered = Federation(tmp_path / "faulty", codec=codec), set()

    def lose_first_reply(deliver, request):
        reply, (head, content) = deliver(request), calls.parse_request(request)
        if (call := (head.token, head.number, type(content))) not in answered:
            answered.add(call)
            raise Retry("lost")
        return reply

    federation.faults = lose_first_reply
    model, _ = two_rounds(federation)
    assert_same(model, two_rounds(Federation(tmp_path / "clean", codec=codec))[0])
    task = federation.fetch("a", model)
    manifest = task.upload(dxo(moved(model, 5)))
    task.take(manifest)
    with pytest.raises(TaskOver, match="already taken"):
        task.take(manifest)


@both_codecs
def test_after_an_outage_only_the_missing_chunks_are_sent(tmp_path, codec):
    federation, refusals = Federation(tmp_path, codec=codec), iter(range(8))

    def outage(deliver, request):
        reply = deliver(request)
        return dead() if next(refusals, None) is not None else reply

    federation.faults = after(100, outage)
    delivered, answer = [], federation.server.answer
    federation.server.answer = lambda *request: delivered.append(answer(*request)) or delivered[-1]
    task = federation.fetch("a", random_model(size=200_000))
    assert_same(task.model, random_model(size=200_000))
    assert task.down.retries == 8
    assert sum(map(len, delivered)) < 1.06 * task.down.raw_bytes


class Ticking:
    """A link on which each message takes half a second, by a clock of its own."""

    def __init__(self, tmp_path, codec="raw"):
        self.now, self.faults = 0.0, lambda deliver, request: deliver(request)
        self.federation = Federation(tmp_path, codec=codec, timeout=2, window=1)
        self.federation.faults, self.federation.clock = self, lambda: self.now

    def __call__(self, deliver, request):
        self.now += 0.5
        return self.faults(deliver, request)


@both_codecs
def test_a_slow_transfer_outlasts_the_timeout_and_a_stalled_one_does_not(tmp_path, codec):
    link = Ticking(tmp_path, codec)
    task = link.federation.fetch("a", random_model())
    assert link.now > 2
    assert_same(task.model, random_model())
    link.faults = after(3, dead)
    with pytest.raises(TensorStreamError, match=r"no progress for 2 s \(last: unreachable\)"):
        task.submit(moved(task.model, 1))


def test_slow_work_on_the_server_is_not_a_stall(tmp_path, monkeypatch):
    link, answer = Ticking(tmp_path), Replicas.answer
    monkeypatch.setattr(Replicas, "answer", lambda *request: wait_until(lambda: link.now > 4) or answer(*request))
    assert_same(link.federation.fetch("a", random_model()).model, random_model())


@pytest.mark.slow
@pytest.mark.parametrize("call", ["pwrite", "posix_fallocate"])
def test_a_disk_that_hangs_on_the_server_is_a_stall(tmp_path, monkeypatch, call):
    federation, freed = Federation(tmp_path, timeout=1), threading.Event()
    task, stock = federation.fetch("a", random_model()), {name: getattr(os, name) for name in (call, "pwritev")}

    def hanging(name):
        def hang(descriptor, *arguments):
            if Path(os.readlink(f"/proc/self/fd/{descriptor}")).parent.name == "server":
                freed.wait(20)
            return stock[name](descriptor, *arguments)

        return hang

    for name in stock:
        monkeypatch.setattr(os, name, hanging(name))
    try:
        with pytest.raises(TensorStreamError, match=r"no progress for 1 s \(last: .* its work has stopped"):
            task.submit(moved(task.model, 1))
        federation.server.release("a")
    finally:
        freed.set()


@both_codecs
def test_a_hung_client_delays_nobody_and_stops_on_abort(tmp_path, codec):
    federation, hung, release = Federation(tmp_path, codec=codec, timeout=300), threading.Event(), threading.Event()
    stuck = federation.assign("a", dxo(random_model()))
    hanging = after(5, lambda *_: (hung.set(), release.wait(), dead()))

    def link(deliver, request):
        is_stuck = calls.parse_request(request)[0].token == stuck.ticket.token
        return hanging(deliver, request) if is_stuck else deliver(request)

    federation.faults = link
    with ThreadPoolExecutor() as pool:
        download = pool.submit(stuck.download)
        try:
            assert hung.wait(30)
            other = federation.fetch("b", random_model())
            assert_same(other.submit(other.model), random_model())
            assert not download.done()
            federation.aborted = True
            with pytest.raises(TaskOver, match="aborted"):
                download.result(10)
        finally:
            release.set()


@pytest.mark.slow
@both_codecs
@pytest.mark.parametrize("lost_from", ["second push", "finish"])
def test_part_of_a_result_is_never_handed_over(tmp_path, codec, lost_from):
    def link(deliver, request):
        head, call = calls.parse_request(request)
        lost = isinstance(call, calls.Finish) or (lost_from == "second push" and head.number > 0)
        return dead() if lost else deliver(request)

    federation = Federation(tmp_path, codec=codec, timeout=1)
    task = federation.fetch("a", random_model())
    federation.faults = link
    manifest, tensors = split(dxo(moved(task.model, 1)))
    with pytest.raises(TensorStreamError, match="no progress"):
        task.client.upload(Outgoing(manifest, tensors, "WEIGHTS"), federation.link("a", "up"))
    with pytest.raises(TensorStreamError, match="without its tensors"):
        task.take(manifest.pack())


def test_a_tensor_changed_in_flight_is_an_error_that_names_it(tmp_path):
    federation, model = Federation(tmp_path, codec="raw", window=1), random_model()
    federation.faults = after(3, lambda deliver, request: (model["w2"].add_(1), deliver(request))[1])
    with pytest.raises(TensorStreamError, match="'w2' does not match"):
        federation.fetch("a", model)
    task = federation.fetch("a", random_model())
    with pytest.raises(TensorStreamError, match="'w2' changed while"):
        task.submit(model)


def test_a_site_reaches_only_its_own_task(tmp_path):
    federation = Federation(tmp_path)
    task = federation.assign("site-1", dxo(random_model()))
    for origin in ("site-2", "site-10"):
        for direction in ("down", "up"):
            request = calls.pack(calls.Request(task.ticket.token, 0, 0, 0), calls.Pull([[0, []]], 1000))
            assert (
                calls.parse_response(federation.server.answer(direction, f"{origin}.job", request))[1].cause == "over"
            )
    guess = type(task)(federation, task.assignment, replace(task.ticket, token="0" * 32), task.manifest)
    with pytest.raises(TaskOver):
        guess.download()
    manifest = task.upload(dxo(random_model(1)))
    with pytest.raises(TaskOver):
        federation.server.take_result("site-2", task.assignment.task_id, manifest)
    assert_same(task.take(manifest), dxo(random_model(1)))


def test_no_name_from_a_peer_becomes_a_path(tmp_path):
    federation = Federation(tmp_path / "inner", codec="mxfp4")
    task = federation.fetch("a", {"../../escape": random_model()["w0"], "/absolute\0": random_model()["w1"]})
    task.submit(moved(task.model, 1))
    for path in tmp_path.rglob("*"):
        assert path.is_dir() or path.name == "index.jsonl" or int(path.name, 16) >= 0


@both_codecs
@pytest.mark.parametrize("site", ["server", "a"])
@pytest.mark.parametrize("trouble", ["full", "unwritable"])
def test_a_bad_disk_names_the_folder_and_the_space(tmp_path, monkeypatch, codec, site, trouble):
    if trouble == "unwritable":
        (tmp_path / site).write_text("a file where the folder should be")
    else:
        allocate = os.posix_fallocate

        def full(descriptor, *span):
            if Path(os.readlink(f"/proc/self/fd/{descriptor}")).parent.name == site:
                raise OSError(28, "No space left on device")
            allocate(descriptor, *span)

        monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(TensorStreamError, match=rf"cannot use the folder {tmp_path / site} .*: 703\.1 KiB is needed"):
        two_rounds(Federation(tmp_path, codec=codec))


def test_the_server_notes_that_its_own_disk_failed_an_upload(tmp_path):
    federation = Federation(tmp_path)
    task = federation.fetch("a", random_model())
    shutil.rmtree(tmp_path / "server", ignore_errors=True)
    (tmp_path / "server").touch()
    with pytest.raises(TensorStreamError):
        task.submit(moved(task.model, 1))
    task_id, cause = federation.server.disk_failures["a"]
    assert task_id == "1" and f"cannot use the folder {tmp_path}/server" in cause


def test_the_folder_is_private_and_warns_when_it_is_in_memory(tmp_path, caplog):
    (tmp_path / "open").mkdir(mode=0o777)
    file = Folder(tmp_path / "open").create(10)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.path.parent, file.path)] == [0o700, 0o600]
    in_memory = Folder(Path("/dev/shm") / f"tensor-stream-test-{os.getpid()}")
    in_memory.prepare()
    in_memory.remove()
    assert f"{in_memory.path} is RAM-backed" in caplog.text


def test_a_long_transfer_reports_progress(monkeypatch):
    reports = []
    counter = Meter("down", 100, lambda it: reports.append(it.done_bytes))
    counter.advance(10)
    monkeypatch.setattr(meter, "PROGRESS_SECONDS", 0)
    counter.advance(30)
    counter.advance(60)
    assert reports == [40]


@pytest.mark.slow
@both_codecs
@pytest.mark.parametrize("ending", ["success", "failure", "late", "abort"])
def test_nothing_leaks(tmp_path, codec, ending):
    def resources():
        gc.collect()
        process = psutil.Process()
        opened = [file.path for file in (*process.open_files(), *process.memory_maps()) if str(tmp_path) in file.path]
        return [thread for thread in threading.enumerate() if thread.name == "tensor_stream"] + opened

    def run():
        task = federation.fetch("a", random_model())
        if ending == "success":
            return task.submit(moved(task.model, 1))
        if ending == "late":
            federation.server.release("a")
        federation.faults = after(3, lambda *_: (setattr(federation, "aborted", ending == "abort"), dead()))
        with pytest.raises(TensorStreamError):
            task.submit(moved(task.model, 1))
        federation.server.release("a")

    gc.unfreeze()  # an earlier module's last objects have threads until they are collected
    federation = Federation(tmp_path, codec=codec, timeout=3 if ending == "failure" else 20)
    run()
    deadline = time.monotonic() + 20
    while resources() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert resources() == []
    model_bytes = 240_012
    assert federation.stored_bytes("server") == (model_bytes if codec == "mxfp4" else 0)
    copies = {"raw": 0, "mxfp4": 1}[codec] if ending == "success" else 1
    assert 0 < federation.stored_bytes("a") - copies * model_bytes < 2000
    federation.server.close()
    assert not (tmp_path / "server").exists()
