"""A site remembers nothing: its upload depends only on its result and on what it was sent."""

import pytest
import torch

from ..ends import Federation, assert_same
from ..site.hazards import noise, rms
from .test_compact_rounds import UPDATE, train, warmed_up

lossy = pytest.mark.parametrize("codec", ["mxfp4", "compact"])
kinds = pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
# Of an update, as the docs state.
ERROR = {"mxfp4": 0.12, "compact": 0.6}


@lossy
@kinds
@pytest.mark.parametrize("factor", [1, 4, 100])
def test_a_result_that_is_dropped_in_silence_leaves_no_trace(tmp_path, codec, kind, factor):
    histories = []
    for dropped in ("one", "another"):
        weight = warmed_up(federation := Federation(tmp_path / dropped, codec=codec))
        train(federation, weight, factor * UPDATE * noise(dropped), kind)
        histories.append([weight := train(federation, weight, UPDATE * noise("after", n), kind)[0] for n in range(3)])
    assert_same(*histories)


@lossy
@pytest.mark.parametrize("evaluated_by", ["", "a", "b", "ab"])
def test_all_sites_of_a_round_start_from_the_same_model(tmp_path, codec, evaluated_by):
    federation, weight = Federation(tmp_path, codec=codec), noise("start")
    for round in range(4):
        for site in evaluated_by:
            assert_same(federation.fetch(site, {"w": weight}, audience="ab", training=False).model["w"], weight)
        tasks = {site: federation.fetch(site, {"w": weight}, audience="ab") for site in "ab"}
        assert_same(tasks["a"].model, tasks["b"].model)
        assert evaluated_by != "ab" or all(task.down.skipped_bytes == weight.nbytes for task in tasks.values())
        steps = {site: UPDATE * (noise(site) + noise(site, round)) for site in "ab"}
        weight = sum(task.submit({"w": task.model["w"] + steps[site]})["w"] for site, task in tasks.items()) / 2


@lossy
@kinds
def test_a_clipped_update_keeps_its_norm_to_within_the_codecs_error(tmp_path, codec, kind):
    federation, weight, step = Federation(tmp_path, codec=codec), noise("start"), noise("step") / noise("step").norm()
    for _ in range(8):
        before, (weight, _) = weight, train(federation, weight, step, kind)
        assert (weight - before - step).norm() <= ERROR[codec]


@lossy
def test_a_resumed_job_ends_as_near_to_exact_as_one_that_ran_through(tmp_path, codec):
    errors = []
    for restarts in ((), (2, 4)):
        federation, weight = Federation(tmp_path / str(restarts), codec=codec), noise("start")
        for round in range(6):
            if round in restarts:
                federation.server.close()
                federation = Federation(federation.root, codec=codec)
            weight, _ = train(federation, weight, UPDATE * noise(round))
        errors.append(rms(weight - noise("start") - UPDATE * sum(map(noise, range(6)))))
    assert errors[1] < 1.05 * errors[0]


@lossy
@kinds
@pytest.mark.parametrize("sites", [2, 5])
def test_a_new_or_resumed_adapter_takes_at_most_the_bytes_of_mxint8(tmp_path, codec, kind, sites):
    names, model = [str(n) for n in range(sites)], {"A": 2 * UPDATE * noise("A"), "B": torch.zeros_like(noise())}
    for round in range(4):
        if round % 2 == 0:
            federation = Federation(tmp_path / str(round), codec=codec)
        tasks, mean = {site: federation.fetch(site, model, audience=names) for site in names}, dict.fromkeys(model, 0)
        for site, task in tasks.items():
            steps = {name: UPDATE * (noise(name) + noise(name, site, round)) for name in model}
            sent = steps if kind == "WEIGHT_DIFF" else {name: task.model[name] + steps[name] for name in model}
            for name, arrived in task.submit(sent, kind).items():
                mean[name] += (arrived + (model[name] if kind == "WEIGHT_DIFF" else 0)) / sites
            for meter in (task.up, task.down) if round % 2 else (task.up,):
                assert meter.wire_bytes < 0.27 * meter.raw_bytes, round
        model = mean


@lossy
def test_a_site_keeps_one_copy_and_nothing_else(tmp_path, codec):
    federation = Federation(tmp_path, codec=codec)
    weight = warmed_up(federation)
    assert weight.nbytes < federation.stored_bytes("a") < 1.02 * weight.nbytes
