"""Decides which of the numbers that trainers log say how good the model is."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from ..errors import TensorStreamError
from ..policy.metrics import words_of

# These words mark what the Hugging Face Trainer, Lightning and their like log about the run itself.
_BOOKKEEPING = {
    *("epoch", "epochs", "step", "steps", "iter", "iteration", "round", "lr", "runtime", "time", "second", "seconds"),
    *("sec", "elapsed", "throughput", "flos", "flops", "norm", "samples", "examples", "mem", "memory", "num", "hp"),
}
_SCORES = {
    *("acc", "accuracy", "f1", "auc", "auroc", "dice", "iou", "miou", "map", "precision", "recall", "bleu", "rouge"),
    *("rouge1", "rouge2", "rougel", "wer", "cer", "mcc", "match"),
}
_LOSSES = {"loss", "perplexity", "ppl", "mse", "rmse", "mae", "nll"}
_QUALITY, _OTHER, _OF_THE_RUN = range(3)


def ranked(names: Iterable[str]) -> list[str]:
    """Sorts metrics' names: held-out scores and losses, then those of training, then others, and bookkeeping last."""

    def key(name: str) -> tuple[int, bool, bool, int, str]:
        words = _words(name)
        return _kind(name), bool(words & {"train", "training"}), not words & _SCORES, len(name), name

    return sorted(set(names), key=key)


def of_the_model(names: Iterable[str], key_metrics: Sequence[str] = ()) -> list[str]:
    """Returns the names that say how good the model is. The job's own `key_metrics` come first."""
    known = ranked(names)
    first = [name for name in dict.fromkeys(key_metrics) if name in known]
    return first + [name for name in known if name not in first and _kind(name) != _OF_THE_RUN]


def mean_of(values: Collection[float]) -> float:
    """Returns the plain mean, also of values whose sum would overflow."""
    total = sum(values)
    return total / len(values) if math.isfinite(total) else sum(value / len(values) for value in values)


def check_names(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    for name in wanted:
        if name not in names:
            known = f"the metrics are {', '.join(ranked(names))}" if names else "the sites reported none"
            raise TensorStreamError(f"there is no metric {name!r}; {known}")
    return list(dict.fromkeys(wanted))


def _kind(name: str) -> int:
    words = _words(name)
    if words & (_SCORES | _LOSSES):
        return _QUALITY
    return _OF_THE_RUN if words & _BOOKKEEPING or {"learning", "rate"} <= words else _OTHER


def _words(name: str) -> set[str]:
    return set(words_of(name))
