"""Differences, and tensors that the other end already holds."""

import shutil

import pytest
import torch

from nvflare_tensor_stream.mx.formats import FORMATS

from ..ends import Federation, assert_same, distance, dxo, moved, random_model

WEIGHTS = {"a": 7.0, "b": 11.0, "c": 15.0}


def nbytes(model):
    return sum(tensor.nbytes for tensor in model.values())


def average(results):
    """With the rounding of stock FedAvg, which moves even a frozen value."""
    names, total = next(iter(results.values())), sum(WEIGHTS[site] for site in results)
    return {name: sum(result[name] * WEIGHTS[site] for site, result in results.items()) / total for name in names}


def run_round(federation, model, round, sites="abc", only=None):
    tasks = {site: federation.fetch(site, model, audience=tuple(sites)) for site in sites}
    seeds = {site: 10 * round + index + 100 for index, site in enumerate(sites)}
    results = {site: task.submit(moved(task.model, seeds[site], only=only)) for site, task in tasks.items()}
    return average(results), tasks


def share(tasks, direction=None):
    meters = [getattr(task, way) for task in tasks.values() for way in ("down", "up") if direction in (None, way)]
    return sum(meter.wire_bytes for meter in meters) / sum(meter.raw_bytes for meter in meters)


@pytest.mark.parametrize("codec", FORMATS)
def test_mx_rounds_take_their_formats_share_and_start_exactly(tmp_path, codec):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=64 << 10), random_model()
    second, tasks = run_round(federation, model, 0)
    assert_same(tasks["a"].model, model)
    _, tasks = run_round(federation, second, 1)
    assert 0.7 < share(tasks) / ((int(codec.split("_")[0][-1]) + 0.25) / 32) < 1.01
    assert_same(tasks["a"].model, tasks["c"].model)
    error = distance(tasks["a"].model, second) / distance(second, model)
    assert 0 < error < 0.125
    assert tasks["a"].down.error == pytest.approx(error, rel=0.01)


def test_the_error_stays_the_same_share_of_the_distance_trained(tmp_path):
    federation, errors = Federation(tmp_path, codec="mxfp4"), []
    start = exact = model = random_model(size=5000)
    for round in range(20):
        model, _ = run_round(federation, model, round)
        exact = average({site: moved(exact, 10 * round + index + 100) for index, site in enumerate("abc")})
        errors.append(distance(model, exact) / distance(exact, start))
    assert max(errors) < 0.12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
def test_an_update_arrives_in_its_dtype_and_within_the_formats_error(tmp_path, dtype, kind):
    model = random_model(dtype=dtype)
    task = Federation(tmp_path, codec="mxfp4").fetch("a", model)
    trained = moved(task.model, 1, sigma=0.1)
    update = {name: trained[name] - model[name] for name in model} if kind == "WEIGHT_DIFF" else trained
    result = task.submit(update, kind)
    assert result["w0"].dtype == dtype
    assert 0 < distance(result, update) / distance(trained, model) < 0.12


def test_downlink_error_stays_out_of_the_global_model(tmp_path):
    federation = Federation(tmp_path, codec="mxfp4")
    model, _ = run_round(federation, random_model(), 0)
    task = federation.fetch("a", model)
    assert distance(task.model, model) > 0
    assert_same(task.submit(task.model), model)


def test_some_tensors_always_travel_exactly(tmp_path):
    def make(seed):
        values = moved(random_model(count=7), seed + 1)
        values["w1"][7], values["w2"][9] = float("nan"), float("-inf")
        named = {"bn.running_var": values.pop("w3").abs() * 1e-6, "head.weight": values.pop("w4")}
        wide = {"w5": values["w5"].double(), "w6": (values["w6"] * 1e4).half()}
        return {**values, **named, **wide, "count": torch.arange(5000) + seed, "bias": values["w0"][:500] + 1}

    federation = Federation(tmp_path, codec="mxfp4", exact=["head.*"])
    for seed in (0, 2):
        task = federation.fetch("a", make(seed))
        result = task.submit(make(seed + 1))
    for got, sent in ((task.model, make(2)), (result, make(3))):
        assert not torch.equal(got.pop("w0"), sent.pop("w0"))
        assert_same(got, sent)


@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4"])
def test_frozen_tensors_are_not_sent_again_in_any_task(tmp_path, codec):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), random_model(count=10)
    for round in range(3):
        before, (model, tasks) = model, run_round(federation, model, round, only=["w9"])
        assert_same(tasks["b"].model["w0"], before["w0"])
        assert round == 0 or share(tasks) < 0.15
        assert round > 0 or not torch.equal(model["w0"], before["w0"]), "the rounding that this test is about"
    for most in (0.16, 0.01):
        check = federation.fetch("a", model, training=False)
        assert_same(check.model, model)
        assert check.down.wire_bytes < most * nbytes(model)
    submission = federation.assign("b", {}, training=False)
    local = moved(tasks["b"].model, 5, only=["w9"])
    assert_same(submission.submit(local), local)
    assert submission.up.wire_bytes < 0.11 * nbytes(model)
    assert federation.fetch("a", model, audience="a").down.wire_bytes < 0.01 * nbytes(model)


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize("style", ["differences", "partial"])
def test_frozen_tensors_with_differences_and_partial_updates(tmp_path, codec, style):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), random_model(count=10)
    for round in range(2):
        task = federation.fetch("a", model)
        trained = moved(task.model, round, only=["w9"])
        if style == "partial":
            model = {**model, **task.submit({"w9": trained["w9"]})}
        else:
            result = task.submit({name: trained[name] - task.model[name] for name in model}, "WEIGHT_DIFF")
            model = {name: model[name] + result[name] for name in model}
    assert max(task.down.wire_bytes, task.up.wire_bytes) < 0.11 * nbytes(model)


def test_a_fully_trained_model_keeps_nothing_on_disk_with_raw(tmp_path):
    federation, model = Federation(tmp_path, codec="raw"), random_model()
    model, _ = run_round(federation, model, 0)
    federation.fetch("a", model)
    assert federation.stored_bytes("a") + federation.stored_bytes("server") < 1000


def test_zstd_is_exact_and_smaller(tmp_path):
    federation, model = Federation(tmp_path, codec="zstd", chunk_bytes=1 << 20), random_model()
    for round, most in enumerate((0.88, 0.75)):
        task = federation.fetch("a", model)
        assert_same(task.model, model)
        trained = moved(model, round, sigma=1e-3)
        model = task.submit(trained)
        assert_same(model, trained)
        assert share({"a": task}) < most


@pytest.mark.parametrize("codec", ["zstd", "mxfp4"])
def test_the_server_keeps_one_replica_and_one_encoding(tmp_path, codec):
    federation, model = Federation(tmp_path, codec=codec), random_model()
    model, _ = run_round(federation, model, 0)
    sizes = [(federation.fetch(site, model), federation.stored_bytes("server"))[1] for site in "abc"]
    assert sizes[0] == sizes[2] < (1.2 if codec == "mxfp4" else 2.1) * nbytes(model)


def damage(folder, how):
    for path in folder.iterdir():
        if how == "index" and path.name == "index.jsonl":
            path.write_text('{"version": 1, "run"\n')
        elif how != "index" and path.stat().st_size > 50_000:
            data = bytearray(path.read_bytes())
            for at in range(999, len(data) - 1, 50_000):  # small tensors share a file, and each of them is hit
                data[at : at + 2] = b"\x55\xaa"
            path.write_bytes(data[:100] if how == "truncated" else data)


@pytest.mark.parametrize("mishap", ["skipped", "wiped", "flipped", "truncated", "index", "server"])
def test_a_client_gets_back_in_step_by_itself(tmp_path, mishap):
    federation, model = Federation(tmp_path, codec="mxfp4"), random_model()
    model, _ = run_round(federation, model, 0)
    before, (model, _) = model, run_round(federation, model, 1, sites="bc" if mishap == "skipped" else "abc")
    if mishap == "wiped":
        shutil.rmtree(tmp_path / "a")
    elif mishap != "skipped":
        damage(tmp_path / ("server" if mishap == "server" else "a"), mishap)
    sent, (model, tasks) = model, run_round(federation, model, 2)
    assert_same(tasks["a"].model, tasks["b"].model)
    assert distance(tasks["a"].model, sent) < 0.13 * distance(sent, before)
    assert (tasks["a"].down.values["no_base"] == nbytes(model) // 4) == (mishap != "skipped")
    assert mishap == "server" or share({"b": tasks["b"]}) < 0.15
    assert share(run_round(federation, model, 3)[1]) < 0.15


def test_a_replica_damaged_during_training_makes_the_upload_exact(tmp_path):
    task = Federation(tmp_path, codec="mxfp4").fetch("a", random_model())
    damage(tmp_path / "a", "flipped")
    assert_same(task.submit(moved(task.model, 1)), moved(task.model, 1))


def test_a_base_changed_on_the_server_makes_the_upload_exact(tmp_path):
    model = random_model()
    task = Federation(tmp_path, codec="mxfp4").fetch("a", model)
    model["w0"] += 1
    model["w1"] += 1
    trained = moved(task.model, 1, only=["w1"])
    assert_same(task.submit(trained), trained)


def test_a_resent_task_changes_nothing(tmp_path):
    outcomes = []
    for attempts in (1, 3):
        federation = Federation(tmp_path / str(attempts), codec="mxfp4")
        model, _ = run_round(federation, random_model(), 0)
        for _ in range(attempts - 1):
            lost = federation.fetch("a", model)
            lost.upload(dxo(moved(lost.model, 99)))
        model, _ = run_round(federation, model, 1)
        outcomes.append(run_round(federation, model, 2)[0])
    assert_same(*outcomes)


def test_data_that_differs_by_client_leaves_no_trace_in_anothers(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4"), random_model()
    for round in range(3):
        model = moved(model, round)
        masked = {**model, "w0": torch.full_like(model["w0"], 0.5)}
        assert_same(
            federation.fetch("a", masked if round else model, filtered={0} if round else ()).model["w0"],
            (masked if round else model)["w0"],
        )
        shared = {site: federation.fetch(site, model) for site in "bc"}
        assert round == 0 or share(shared, "down") < 0.15
    other_group = random_model(9)
    assert_same(federation.fetch("d", other_group, audience=("d", "e")).model, other_group)


def test_a_relay_keeps_a_replica_for_each_client(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4"), random_model()
    for step, site in enumerate("ababab"):
        task = federation.fetch(site, model, audience=())
        assert distance(task.model, model) < 0.002 * distance(model, moved(model, 0, sigma=1))
        model = task.submit(moved(task.model, step))
        assert step < 2 or share({site: task}) < 0.15


def test_a_new_workflow_starts_exactly(tmp_path):
    federation = Federation(tmp_path, codec="mxfp4")
    first, _ = run_round(federation, random_model(), 0)
    run_round(federation, first, 1)
    for model in (first, random_model(7)):
        federation.server.start_over()
        outcome, tasks = run_round(federation, model, 2)
        assert_same(tasks["a"].model, model)
        assert_same(outcome, run_round(Federation(tmp_path / "fresh", codec="mxfp4"), model, 2)[0])


def test_nothing_stored_for_another_run_is_used(tmp_path):
    """Each site's folder is left with a copy of the very model that the next run starts from."""
    (first, _), (second, tasks) = (run_round(Federation(tmp_path, codec="mxfp4"), random_model(), 0) for _ in range(2))
    assert all(task.down.skipped_bytes == 0 for task in tasks.values())
    assert_same(first, second)
