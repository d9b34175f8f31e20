"""Which tensors a server optimiser steps."""

import numpy as np
import pytest
import torch
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from safetensors.torch import save_file
from torch import nn

from nvflare_tensor_stream import DiskAggregator

from ..flare.fedavg import Job
from .jobs import adding, result_of, run

DOUBLING = {"optimizer": "sgd", "optimizer_args": {"lr": 2}}


class Whitening(nn.Module):
    """Its parameter has no usual name, and one of its buffers has."""

    def __init__(self):
        super().__init__()
        self.gain, self.teacher = nn.Parameter(torch.ones(3)), nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("weight", torch.eye(3) - 0.1)


def spectral(wrap):
    torch.manual_seed(0)
    return nn.Sequential(wrap(nn.Linear(3, 3)), nn.LSTM(3, 2), nn.MultiheadAttention(2, 1), nn.BatchNorm1d(2))


def stepped(start, end):
    """Each site adds 1, and the optimiser doubles that."""
    moves = {name: round(float((end[name] - start[name]).double().mean())) for name in start}
    assert set(moves.values()) <= {1, 2}
    return {name for name, move in moves.items() if move == 2}


def stepped_from_a_file(tmp_path, state, **arguments):
    save_file(dict(state), tmp_path / "start")
    aggregator = DiskAggregator(**DOUBLING, **arguments)
    return stepped(state, result_of(run(tmp_path, tmp_path / "start", adding(1), aggregator, num_rounds=1)))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_by_their_names_only_torchs_own_parameters_are_stepped(tmp_path, wrap):
    model = spectral(wrap)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert stepped_from_a_file(tmp_path, state) == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("model", [Whitening(), spectral(nn.utils.spectral_norm)])
def test_a_model_says_itself_which_are_its_parameters(tmp_path, model):
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    persistor = PTFileModelPersistor(model=model, allow_numpy_conversion=False)
    train = lambda site, task, job: (adding(1)(task.params), {})  # noqa: E731
    job = Job(tmp_path, None, persistor, train, num_rounds=1, aggregator=DiskAggregator(**DOUBLING)).run()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert stepped(start, job.saved()["FL_global_model.pt"]) == trained


@pytest.mark.parametrize("name", ["norm.sigma2", "spread", "whiten.cov", "router.score_bias"])
@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_a_statistic_under_any_name_stays_at_the_sites_mean(tmp_path, name, shape):
    save_file({"fc.weight": torch.ones(2, 2), name: torch.ones(shape)}, tmp_path / "start")
    nesterov = DiskAggregator(optimizer="sgd", optimizer_args={"lr": 0.7, "momentum": 0.9, "nesterov": True})
    job = run(tmp_path, tmp_path / "start", lambda p, *_: {k: t * 0 + 0.052 for k, t in p.items()}, nesterov, 3)
    np.testing.assert_allclose(result_of(job)[name], 0.052, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["matrix", "zeros", "mean", "variance", "variances"], {"matrix", "zeros"}),
        (["mean", "variance"], {"mean"}),
        (["variance", "variances"], set()),
        (["variance"], {"variance"}),
    ],
)
def test_where_the_names_say_nothing_it_goes_by_shapes_and_signs(tmp_path, names, wanted):
    tensors = {"matrix": -torch.eye(3), "zeros": torch.zeros(2, 2), "mean": -torch.ones(3)}
    tensors |= {"variance": torch.ones(3), "variances": torch.ones(3, 3)}
    assert stepped_from_a_file(tmp_path, {name: tensors[name] for name in names}) == wanted


def test_the_job_can_name_more_and_fewer(tmp_path):
    state = {name: torch.ones(2) for name in ("a.weight", "b.weight", "pos_embed", "other")}
    assert stepped_from_a_file(tmp_path, state, parameters="pos_*", averaged=["b.*"]) == {"a.weight", "pos_embed"}


def test_patterns_that_match_nothing_are_refused_before_any_round(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, tmp_path / "start")
    job = run(tmp_path, tmp_path / "start", adding(1), DiskAggregator(optimizer="adam", parameters=["c*"]))
    assert not job.rounds
    assert "parameters=['c*'] matches none of 'a', 'b'" in job.panics[0]


@pytest.mark.parametrize("arguments", [None, {"momentum": 0.9}])
def test_sgd_with_no_rate_takes_the_whole_step(tmp_path, arguments):
    save_file({"weight": torch.zeros(1)}, tmp_path / "start")
    aggregator = DiskAggregator(optimizer="sgd", optimizer_args=arguments)
    assert result_of(run(tmp_path, tmp_path / "start", adding(1), aggregator, num_rounds=1))["weight"] == 1
