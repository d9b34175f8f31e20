"""`DiskAggregator`, against FedAvg worked out in fp64."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.base_fedavg import BaseFedAvg
from nvflare.app_opt.pt.fedopt_ctl import FedOpt

from nvflare_tensor_stream import DiskAggregator, TensorStreamError
from nvflare_tensor_stream.fold import arithmetic

from ..ends import assert_same, moved, random_model

STEPS = [3, 7, 12]
SIZE = 300_000  # several of the aggregator's steps


@pytest.fixture
def start(tmp_path):
    def start(model, **arguments):
        fl_ctx, aggregator = FLContext(), DiskAggregator(**arguments)
        props = {
            AppConstants.GLOBAL_MODEL: make_model_learnable(model, {}),
            ReservedKey.ENGINE: SimpleNamespace(
                handlers=[],
                fire_event=lambda *_: None,
                get_workspace=lambda: SimpleNamespace(
                    get_run_dir=lambda _: tmp_path / "job", get_root_dir=lambda: tmp_path
                ),
            ),
            ReservedKey.IDENTITY_NAME: "server",
        }
        for key, value in props.items():
            fl_ctx.set_prop(key, value, private=True, sticky=False)
        aggregator.handle_event(EventType.START_RUN, fl_ctx)
        return aggregator

    return start


def result(site, params, kind="FULL", metrics=None):
    meta = {"client_name": f"site-{site}", "NUM_STEPS_CURRENT_ROUND": STEPS[site]}
    return FLModel(params=params, params_type=kind, metrics=metrics, meta=meta, current_round=0)


def aggregate(aggregator, results):
    for each in results:
        aggregator.accept_model(each)
    return aggregator.aggregate_model()


def mean(tensors, weights=STEPS):
    return sum(w * torch.as_tensor(t).double() for w, t in zip(weights, tensors, strict=True)) / sum(weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FULL", "DIFF"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_mean_is_fp64s_to_rounding_and_keeps_its_dtype(start, dtype, kind):
    model = random_model(dtype=dtype, size=SIZE)
    sent = [moved(model if kind == "FULL" else {n: t * 0 for n, t in model.items()}, site + 1) for site in range(3)]
    got = aggregate(start(model), [result(site, params, kind) for site, params in enumerate(sent)]).params
    for name, tensor in model.items():
        exact = mean([params[name] for params in sent]) + (tensor.double() if kind == "DIFF" else 0)
        assert got[name].dtype == dtype
        # Half a unit in the last place, and the fp32 sum's rounding of differences of about 0.01.
        slack = {torch.float16: 5e-8, torch.float64: 1e-15}.get(dtype, 1e-8)
        torch.testing.assert_close(got[name].double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=slack)


def test_weights_and_metrics_are_stock_fedavgs(start):
    def results():
        return [
            result(site, {"w": np.full(4, site + 0.5, np.float32)}, metrics={"accuracy": site / 4, "note": "text"})
            for site in range(3)
        ]

    stock, ours = BaseFedAvg.aggregate_fn(results()), aggregate(start({"w": np.zeros(4, np.float32)}), results())
    assert ours.metrics == pytest.approx(stock.metrics)
    torch.testing.assert_close(ours.params["w"], stock.params["w"], rtol=2e-7, atol=0)


def test_site_weights_exclusions_and_partial_updates(start):
    model = random_model(count=4)
    sent = [moved(model, site + 1) for site in range(3)]
    for params, names in zip(sent, (["w1", "w2"], ["w2"], ["w2"]), strict=True):
        for name in names:
            del params[name]
    aggregator = start(model, aggregation_weights={"site-1": 0.5}, exclude_vars="3$")
    got = aggregate(aggregator, [result(site, params) for site, params in enumerate(sent)]).params
    torch.testing.assert_close(got["w0"], mean([params["w0"] for params in sent], [3, 3.5, 12]).float())
    torch.testing.assert_close(got["w1"], mean([params["w1"] for params in sent[1:]], [3.5, 12]).float())
    assert_same([got["w2"], got["w3"]], [model["w2"], model["w3"]])


def test_integer_buffers_keep_their_dtype_and_their_digits(start):
    def model(count, flag):
        return {
            "count": torch.tensor(2**60 + count),
            "flag": torch.tensor([flag]),
            "u": np.array([9 - count], np.uint8),
        }

    sent = [result(0, model(1, False)), result(1, model(1, False)), result(2, model(5, True))]
    assert_same(aggregate(start(model(0, False)), sent).params, model(3, True))


@pytest.mark.parametrize("kind", ["FULL", "DIFF"])
def test_an_unchanged_tensor_stays_bit_identical_without_arithmetic(start, monkeypatch, kind):
    model = {**random_model(size=SIZE), "mask": torch.tensor([-torch.inf, -0.0] * 200)}
    sent = {name: tensor.clone() if kind == "FULL" else torch.zeros_like(tensor) for name, tensor in model.items()}
    monkeypatch.delattr(arithmetic, "numbers")
    assert_same(aggregate(start(model), [result(site, sent, kind) for site in range(3)]).params, model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda params: params.update(w2=params["w2"][1:]), r"'w2' has shape \(300001,\), not \(300002,\)"),
        (lambda params: params.update(extra=torch.ones(1)), "'extra' is not in the global model"),
        (lambda params: params.update(w2=[1.0]), "'w2' is a list, not a tensor"),
        (lambda params: params["w2"][-1:].fill_(torch.nan), "'w2' has a value that is not finite"),
        (lambda params: params["w2"][:1].fill_(-torch.inf), "'w2' has a value that is not finite"),
        (lambda params: params["w2"][:1].fill_(3e38), "'w2' has a value that is not finite, or too large"),
    ],
)
def test_a_bad_result_is_rejected_whole(start, spoil, message):
    model = random_model(size=SIZE)
    good, bad = [result(site, moved(model, site + 1), metrics={"loss": site}) for site in (0, 2)], moved(model, 9)
    expected, aggregator = aggregate(start(model), good), start(model)
    spoil(bad)
    aggregator.accept_model(good[0])
    with pytest.raises(TensorStreamError, match=f"rejected the result of site-1: {message}"):
        aggregator.accept_model(result(1, bad, metrics={"loss": 99}))
    got = aggregate(aggregator, good[1:])
    assert_same([got.params, got.metrics], [expected.params, expected.metrics])


def test_scatter_and_gather_cannot_add_an_old_result_or_one_twice(start):
    model = random_model()
    aggregator, peer = start(model), FLContext()
    peer.set_prop(ReservedKey.IDENTITY_NAME, "site-0")
    aggregator.fl_ctx.set_peer_context(peer)
    aggregator.fl_ctx.set_prop(AppConstants.CURRENT_ROUND, 3, private=True, sticky=False)
    verdicts = []
    for seed, round in enumerate((2, 3, 3)):
        shareable = FLModelUtils.to_shareable(result(0, moved(model, seed)))
        shareable.add_cookie(AppConstants.CONTRIBUTION_ROUND, round)
        verdicts.append(aggregator.accept(shareable, aggregator.fl_ctx))
    assert verdicts == [False, True, False]
    torch.testing.assert_close(aggregator.aggregate_model().params, moved(model, 1))


@pytest.mark.parametrize("steps", [0, 0.0, np.int64(0)])
def test_under_scatter_and_gather_a_result_of_no_steps_weighs_nothing(start, steps):
    aggregator = start(model := random_model())
    for seed, count in enumerate((steps, 2)):
        (peer := FLContext()).set_prop(ReservedKey.IDENTITY_NAME, f"site-{seed}")
        aggregator.fl_ctx.set_peer_context(peer)
        trained = FLModel(params=moved(model, seed), meta={"NUM_STEPS_CURRENT_ROUND": count})
        assert aggregator.accept(FLModelUtils.to_shareable(trained), aggregator.fl_ctx)
    torch.testing.assert_close(aggregator.aggregate_model().params, moved(model, 1))


def test_another_name_of_a_tied_tensor_is_passed_over_though_it_arrives_apart(start):
    trained = moved(model := random_model(), 1)
    got = aggregate(start(model), [result(0, {**trained, "head": trained["w1"].clone()})]).params
    torch.testing.assert_close(got, trained)
    with pytest.raises(TensorStreamError, match="'head' is not in the global model"):
        start(model).accept_model(result(0, {**trained, "head": trained["w1"] + 1}))


def test_what_is_missing_is_said(start):
    with pytest.raises(TensorStreamError, match="no site's result was accepted"):
        start(random_model()).aggregate_model()
    with pytest.raises(TensorStreamError, match="needs an initial model"):
        start({}).accept_model(result(0, random_model()))
    optimised, runner = (
        start(random_model()),
        SimpleNamespace(current_wf=SimpleNamespace(controller=FedOpt(source_model="m"))),
    )
    optimised.fl_ctx.set_prop(ReservedKey.RUNNER, runner, private=True, sticky=False)
    with pytest.raises(TensorStreamError, match="FedOpt would take DiskAggregator's weights for a difference"):
        optimised.accept_model(result(0, random_model()))
    with pytest.raises(ValueError, match="not a regular expression"):
        DiskAggregator(exclude_vars="(")
    with pytest.raises(ValueError, match="aggregation_weights must map sites to numbers"):
        DiskAggregator(aggregation_weights={"site-1": -1})


@pytest.mark.slow
def test_files_do_not_pile_up_and_go_with_the_job(start, tmp_path):
    model = random_model(size=SIZE)
    aggregator, counts = start(model), []
    for round in range(5):
        kept = aggregate(aggregator, [result(0, moved(model, round + 1))]).params
        gc.collect()
        counts.append(len(list(tmp_path.glob("*/*"))))
    assert counts[2:] == [counts[1]] * 3
    aggregator.handle_event(EventType.END_RUN, aggregator.fl_ctx)
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(kept["w0"], moved(model, 5)["w0"])
