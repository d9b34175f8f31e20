"""A server optimiser whose state is a file. torch's own functions do the arithmetic, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..checkpoint.files import ModelFile
from ..checkpoint.weights import MappedWeights
from ..codecs.base import PIECE_VALUES, Values, spans
from ..errors import ConfigError
from ..scratch.folder import Folder
from ..tensors.spec import NUMPY, Spec
from . import arithmetic

_STEP = "step"

Settings = dict[str, Any]
Buffers = list[torch.Tensor]


def _sgd(weights: torch.Tensor, gradient: torch.Tensor, buffers: Buffers, steps: int, settings: Settings) -> None:
    momentum: list[Any] = buffers if steps and buffers else [None]  # torch makes the first buffer itself
    sgd([weights], [gradient], momentum, foreach=False, **settings)
    if buffers and not steps:
        buffers[0].copy_(momentum[0])


def _adam(weights: torch.Tensor, gradient: torch.Tensor, buffers: Buffers, steps: int, settings: Settings) -> None:
    settings = dict(settings)
    settings["beta1"], settings["beta2"] = settings.pop("betas")
    if settings.pop("decoupled_weight_decay"):  # the oldest torch that we support has no such argument
        weights.mul_(1 - settings["lr"] * settings["weight_decay"])
        settings["weight_decay"] = 0
    adam([weights], [gradient], buffers[:1], buffers[1:2], buffers[2:], [_count(steps)], foreach=False, **settings)


def _adagrad(weights: torch.Tensor, gradient: torch.Tensor, buffers: Buffers, steps: int, settings: Settings) -> None:
    settings = dict(settings)
    start = settings.pop("initial_accumulator_value")
    if not steps:
        buffers[0].fill_(complex(start, start) if weights.is_complex() else start)
    adagrad([weights], [gradient], buffers, [_count(steps)], foreach=False, **settings)


def _count(steps: int) -> torch.Tensor:
    return torch.tensor(steps, dtype=torch.float64, device="cpu")


class _Rule(NamedTuple):
    step: Callable[[torch.Tensor, torch.Tensor, Buffers, int, Settings], None]
    buffers: Callable[[Settings], tuple[str, ...]]  # gives the state's buffers, under torch's names for them
    defaults: Settings


_COMMON = {"weight_decay": 0, "maximize": False}
_RULES = {
    "sgd": _Rule(
        _sgd,
        lambda settings: ("momentum_buffer",) if settings["momentum"] else (),
        # A learning rate of 1 is plain averaging. torch's default would hardly move the model.
        {"lr": 1.0, "momentum": 0, "dampening": 0, "nesterov": False, **_COMMON},
    ),
    "adam": _Rule(
        _adam,
        lambda settings: ("exp_avg", "exp_avg_sq", *(("max_exp_avg_sq",) if settings["amsgrad"] else ())),
        {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "decoupled_weight_decay": False, **_COMMON},
    ),
    "adagrad": _Rule(
        _adagrad,
        lambda settings: ("sum",),
        {"lr": 1e-2, "lr_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10, **_COMMON},
    ),
}


class Optimizer:
    """A server optimiser's rule and settings, and its state between rounds.

    `state` has "step/NAME" and "BUFFER/NAME" for each tensor that has been trained, as arrays that view a file.
    """

    def __init__(self, name: Any, arguments: Any) -> None:
        if not isinstance(name, str) or name.lower() not in _RULES:
            raise ConfigError(f"unknown optimizer {name!r}; the optimizers are {', '.join(_RULES)}")
        self.name = name.lower()
        self.rule = _RULES[self.name]
        self.settings = _settings(self.name, {} if arguments is None else arguments)
        self.buffers = self.rule.buffers(self.settings)
        self.state: Mapping[str, Any] = {}


class OptimizerStep:
    """One round's step of the optimiser. It writes a new state, so the old one stays whole until `finish`.

    A tensor that no site changed has no gradient. As in torch, it stays as it is, and so does any state that it has.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Mapping[str, Spec],
        trained: Collection[str],
        folder: Folder,
        metadata: Mapping[str, str] | None,
    ) -> None:
        self._optimizer, self._old = optimizer, optimizer.state
        self._dtypes = {name: _state_dtype(spec) for name, spec in model.items()}
        self._steps = {name: self._steps_so_far(name, spec) for name, spec in model.items()}
        names = [name for name in model if optimizer.buffers and (name in trained or self._steps[name])]
        specs = {f"{_STEP}/{name}": Spec(name, "int64", (), NUMPY) for name in names}
        for name in names:
            spec = Spec(name, self._dtypes[name].name, model[name].shape, NUMPY)
            specs.update({f"{buffer}/{name}": spec for buffer in optimizer.buffers})
        self._file = ModelFile(folder, specs, metadata if specs else None)
        counts = ((name, np.array([self._steps[name] + (name in trained)], np.int64)) for name in names)
        self._file.write((f"{_STEP}/{name}", 0, count.view(np.uint8)) for name, count in counts)
        for name in (name for name in names if name not in trained):
            for first, count in spans(model[name].count, PIECE_VALUES):
                self._write(name, first, self._read(name, first, count))

    def apply(self, name: str, first: int, old: Values, change: Values) -> Values:
        """Steps a piece and returns its new values. `change` is the sites' mean minus `old`, and is overwritten."""
        optimizer, dtype = self._optimizer, self._dtypes[name]
        weights, gradient = old.astype(dtype), np.negative(change, out=change).astype(dtype, copy=False)
        buffers = self._read(name, first, len(old))
        tensors = [torch.from_numpy(values) for values in (weights, gradient, *buffers)]
        optimizer.rule.step(tensors[0], tensors[1], tensors[2:], self._steps[name], optimizer.settings)
        if not np.isfinite(weights).all():  # the infinities of a mask are not trained
            np.copyto(weights, old, "unsafe", where=~np.isfinite(old))
        self._write(name, first, buffers)
        return weights

    def finish(self) -> None:
        self._optimizer.state = MappedWeights.of(self._file.places())

    def _steps_so_far(self, name: str, spec: Spec) -> int:
        """Returns how often a tensor has been stepped. One that the workflow has reshaped starts again from 0."""
        buffers = [self._old.get(f"{buffer}/{name}") for buffer in self._optimizer.buffers]
        fits = buffers and all(buffer is not None and buffer.shape == spec.shape for buffer in buffers)
        return int(self._old[f"{_STEP}/{name}"]) if fits else 0

    def _read(self, name: str, first: int, count: int) -> list[Values]:
        dtype, keys = self._dtypes[name], [f"{buffer}/{name}" for buffer in self._optimizer.buffers]
        if not self._steps[name]:
            return [np.zeros(count, dtype) for _ in keys]
        return [self._old[key].reshape(-1)[first : first + count].astype(dtype) for key in keys]

    def _write(self, name: str, first: int, buffers: Sequence[Values]) -> None:
        named = zip(self._optimizer.buffers, buffers, strict=True)
        self._file.write((f"{key}/{name}", first * values.itemsize, values.view(np.uint8)) for key, values in named)


def _state_dtype(spec: Spec) -> np.dtype[Any]:
    return np.dtype("c8") if spec.dtype == "complex64" else arithmetic.sum_dtype(spec)


def _settings(name: str, given: Any) -> Settings:
    defaults = _RULES[name].defaults
    if not isinstance(given, Mapping):
        raise ConfigError(f"optimizer_args must be a dict such as {{'lr': 0.7}}, not {given!r}")
    for key, value in given.items():
        if key not in defaults:
            raise ConfigError(f"the optimizer {name} has no argument {key!r}; it takes {', '.join(defaults)}")
        if isinstance(defaults[key], bool):
            right, kind = isinstance(value, bool), "true or false"
        elif key == "betas":
            pair = isinstance(value, list | tuple) and len(value) == 2
            right, kind = pair and all(_is_below(beta, 1) for beta in value), "two numbers from 0 to below 1"
        elif key == "eps":  # the step of a weight that no site has moved is divided by eps, in fp32
            right, kind = _is_below(value, math.inf) and value >= 1e-37, "a number above 0, of at least 1e-37"
        else:
            right, kind = _is_below(value, math.inf), "a number from 0 up"
        if not right:
            raise ConfigError(f"{key} in optimizer_args must be {kind}, not {value!r}")
    settings = {**defaults, **given}
    if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
        raise ConfigError("nesterov needs a momentum above 0, and no dampening")
    return settings


def _is_below(value: Any, limit: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < limit
