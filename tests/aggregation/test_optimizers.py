"""`DiskAggregator`'s optimizers, against torch.optim."""

import gc

import numpy as np
import pytest
import torch
from nvflare.apis.event_type import EventType
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_opt.pt.recipes.fedopt import FedOptRecipe

from nvflare_tensor_stream import DiskAggregator
from nvflare_tensor_stream.checkpoint.files import ModelFile
from nvflare_tensor_stream.codecs.base import PIECE_VALUES
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.fold.optimizers import Optimizer
from nvflare_tensor_stream.policy.bounds import MOMENTUM
from nvflare_tensor_stream.scratch.folder import Folder

from ..ends import Federation, assert_same, distance, moved, random_model
from ..simulation import SITE, arithmetic
from .test_aggregator import SIZE, aggregate, mean, result, start  # noqa: F401

NESTEROV = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def adam(weights, decoupled_weight_decay=False, **arguments):
    """Older torch has no such argument, and in newer torch AdamW is Adam with it."""
    return (torch.optim.AdamW if decoupled_weight_decay else torch.optim.Adam)(weights, **arguments)


TORCH = {"sgd": torch.optim.SGD, "adam": adam, "adagrad": torch.optim.Adagrad}


@pytest.fixture
def rounds(start):  # noqa: F811
    def rounds(model, optimizer="sgd", optimizer_args=NESTEROV, **arguments):
        aggregator = start(model, optimizer=optimizer, optimizer_args=optimizer_args, **arguments)

        def one(sent, kind="FULL"):
            new = aggregate(aggregator, [result(site, params, kind) for site, params in enumerate(sent)]).params
            learnable = make_model_learnable(new, {})
            aggregator.fl_ctx.set_prop(AppConstants.GLOBAL_MODEL, learnable, private=True, sticky=False)
            return new

        one.aggregator = aggregator
        return one

    return rounds


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sgd", NESTEROV),
        ("sgd", {}),
        ("sgd", {"lr": 1, "momentum": 0.6, "dampening": 0.2, "weight_decay": 0.01, "maximize": True}),
        ("adam", {}),
        ("adam", {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.01, "amsgrad": True}),
        ("adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("adagrad", {}),
        ("adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.01, "initial_accumulator_value": 0.1, "eps": 1e-3}),
    ],
)
@pytest.mark.slow
def test_ten_rounds_equal_torchs(rounds, name, arguments):
    model = {**random_model(count=2, size=SIZE), "scalar": torch.tensor(0.5), "matrix": torch.ones(3, 5)}
    weights = {key: tensor.clone() for key, tensor in model.items()}
    settings = {"lr": 1} if name == "sgd" else {}
    reference = TORCH[name](
        weights.values(), **settings | {k: tuple(v) if k == "betas" else v for k, v in arguments.items()}
    )
    one, zeros = rounds(model, name, arguments, parameters="*"), {key: tensor * 0 for key, tensor in model.items()}
    for round in range(10):
        # Whole multiples of a power of two sum exactly, so that both see one gradient, even where it is near zero.
        sent = [
            {k: (t * 4096).round() / 4096 for k, t in moved(zeros, 3 * round + site + 1).items()} for site in range(3)
        ]
        for params in sent:
            params["w0"][:200_000] = 0  # rows that nobody trained still move
            if round in (3, 4):
                params["w1"].zero_()
        for key, tensor in weights.items():
            gradient = -mean([params[key] for params in sent]).float()
            tensor.grad = gradient if any(params[key].any() for params in sent) else None
        reference.step()
        torch.testing.assert_close(dict(one(sent, "DIFF")), weights, rtol=2e-6, atol=1e-7)
    assert distance(weights, model) > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_the_gradient_of_full_weights_is_the_model_minus_their_mean(rounds, dtype):
    model = random_model(dtype=dtype)
    sent = [moved(model, site + 1, sigma=0.1) for site in range(3)]
    got = rounds(model)(sent)
    for key, tensor in model.items():
        change = sum(w * (params[key].cdouble() - tensor) for w, params in zip((3, 7, 12), sent, strict=True)) / 22
        assert got[key].dtype == dtype
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(got[key].cdouble(), tensor + 0.7 * 1.9 * change, rtol=eps, atol=min(2 * eps, 1e-6))


def test_statistics_are_averaged_and_frozen_tensors_get_no_state(rounds):
    def model(value):
        values = {key: np.full(300, value, np.float32) for key in ("weight", "bn.running_var", "norm_nvf_3")}
        mask = np.float32([-np.inf] * PIECE_VALUES + [value])
        return {**values, "mask": mask, "count": np.array(int(value)), "frozen": np.float32([1, -0.0, np.inf])}

    one = rounds(
        model(10), "sgd", {**NESTEROV, "weight_decay": 0.001}, parameters=["mask", "*_nvf_*"], averaged="*_nvf_3"
    )
    for value in (8, 6):
        got = one([model(value)])
    assert got["weight"][0] == got["mask"][-1] != 6 and (got["mask"][:-1] == -np.inf).all()
    for key in ("bn.running_var", "norm_nvf_3", "count", "frozen"):
        assert_same(got[key], model(6)[key])
    state = one.aggregator.optimizer_state()[1]
    assert set(state) == {f"{part}/{key}" for part in ("step", "momentum_buffer") for key in ("weight", "mask")}
    one.aggregator.handle_event(EventType.START_WORKFLOW, one.aggregator.fl_ctx)
    assert not one.aggregator.optimizer_state()[1]


@pytest.mark.parametrize("codec", ["raw", "mxfp4", "compact"])
def test_streamed_results_are_optimized_and_what_they_froze_is_not(tmp_path, codec):
    federation, folder = Federation(tmp_path, codec=codec), Folder(tmp_path / "sums")
    optimizer, federation.bounds = Optimizer("sgd", {**NESTEROV, "weight_decay": 1e-4}), MOMENTUM
    first = {**random_model(), "tiny": torch.ones(3)}
    model, weights = first, {"w0": first["w0"].clone()}
    reference = torch.optim.SGD(weights.values(), **NESTEROV, weight_decay=1e-4)
    change = moved({"w0": weights["w0"] * 0}, 1)["w0"]
    for round in range(8):
        total = Mean(model, folder)
        for site in "ab":
            task = federation.fetch(site, model, audience="ab", packed=True, round=round)
            task.model["w0"] += change
            total.add(total.check(task.submit(task.model), lambda _: True, False, 1))
        model = total.result(Output({}, optimizer, model))
        weights["w0"].grad = -change
        reference.step()
    # Every update is the same, and so is what a codec loses of it.
    assert distance(weights, model) < {"raw": 1e-4, "mxfp4": 0.12, "compact": 0.3}[codec] * distance(weights, first)
    assert_same([model[key] for key in ("w1", "w2", "tiny")], [first[key] for key in ("w1", "w2", "tiny")])
    assert set(optimizer.state) == {"step/w0", "momentum_buffer/w0"}


def test_a_round_that_fails_leaves_the_state_as_it_was_and_old_states_go(rounds, tmp_path, monkeypatch):
    model = random_model(size=SIZE)
    one, counts = rounds(model, "adam", {}), []
    for round in range(5):
        one([moved(model, round + 1)])
        gc.collect()
        counts.append(len(list(tmp_path.glob("*/*"))))
    assert counts[2:] == [counts[2]] * 3
    before, write = {key: value.copy() for key, value in one.aggregator.optimizer_state()[1].items()}, ModelFile._write

    def fill_the_disk(file, first, end, run):
        if end > 2 * SIZE * 4:
            raise OSError("No space left on device")
        write(file, first, end, run)

    monkeypatch.setattr(ModelFile, "_write", fill_the_disk)
    with pytest.raises(Exception, match="No space left"):
        one([moved(model, 9)])
    assert_same(dict(one.aggregator.optimizer_state()[1]), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adamw"}, "the optimizers are sgd, adam, adagrad"),
        ({"optimizer": torch.optim.SGD}, "the optimizers are"),
        ({"optimizer_args": {"lr": 1}}, "need an optimizer"),
        ({"optimizer": "adam", "optimizer_args": {"momentum": 0.9}}, "no argument 'momentum'; it takes lr, betas"),
        ({"optimizer": "adam", "optimizer_args": {"betas": (0.9, 1)}}, "two numbers from 0 to below 1"),
        ({"optimizer": "sgd", "optimizer_args": {"lr": "0.7"}}, "lr in optimizer_args must be a number"),
        ({"optimizer": "sgd", "optimizer_args": {"lr": float("nan")}}, "lr in optimizer_args must be a number"),
        ({"optimizer": "sgd", "optimizer_args": {"nesterov": "false"}}, "must be true or false"),
        ({"optimizer": "sgd", "optimizer_args": {"nesterov": True}}, "nesterov needs a momentum"),
        ({"optimizer": "sgd", "optimizer_args": [0.7]}, "must be a dict"),
    ],
)
def test_bad_settings_are_named_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        DiskAggregator(**arguments)


def test_a_fedopt_recipe_is_told_what_to_use_as_it_is_built():
    job = {"min_clients": 2, "model": arithmetic.Net(), "train_script": str(SITE / "trainer.py")}
    with pytest.raises(ValueError, match=r'use FedAvg with DiskAggregator\(optimizer="sgd"'):
        FedOptRecipe(**job, aggregator=DiskAggregator())
