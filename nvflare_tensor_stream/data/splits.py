"""Random splits of a dataset into parts that never overlap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from .validation import ValidationError, count


def train_validation_split(
    dataset: Any,
    validation_fraction: float | None = 0.1,
    validation_size: int | None = None,
    random_seed: int | None = None,
    return_split: str = "both",
) -> Any:
    """Returns a random split, `(train, val)`, as torch `Subset`s, or the one that `return_split` names.

    `validation_size`, when given, overrides the fraction. A fraction's share of the samples is rounded down.
    """
    _check_choice(return_split, ("both", "all", "train", "val"))
    total = _length(dataset)
    if validation_size is None:
        held_out = math.floor(total * _fraction("validation_fraction", validation_fraction))
    else:
        held_out = count("validation_size", validation_size)
        if held_out > total:
            raise ValidationError(f"validation_size is {held_out}, but the dataset has only {total} samples")
    train, val = _split(dataset, [total - held_out, held_out], random_seed)
    return {"train": train, "val": val}.get(return_split, (train, val))


def train_validation_test_split(
    dataset: Any,
    validation_fraction: float,
    test_fraction: float,
    random_seed: int | None = None,
    return_spilt: str = "all",
    *,
    return_split: str | None = None,
) -> Any:
    """Returns a random split, `(train, val, test)`, as torch `Subset`s, or the one that `return_split` names.

    `return_spilt` is the same argument as fusion_bench spells it.
    """
    if return_split is None:
        return_split = return_spilt
    elif return_spilt not in ("all", return_split):
        raise ValidationError(f"return_split is {return_split!r} but return_spilt is {return_spilt!r}; give only one")
    _check_choice(return_split, ("all", "train", "val", "test"))
    total = _length(dataset)
    shares = _fraction("validation_fraction", validation_fraction), _fraction("test_fraction", test_fraction)
    if sum(shares) > 1:
        raise ValidationError(
            f"validation_fraction ({validation_fraction}) and test_fraction ({test_fraction}) add up to more than 1"
        )
    held_out = [math.floor(total * share) for share in shares]
    train, val, test = _split(dataset, [total - sum(held_out), *held_out], random_seed)
    return {"train": train, "val": val, "test": test}.get(return_split, (train, val, test))


def _split(dataset: Any, sizes: Sequence[int], seed: int | None) -> list[Any]:
    import torch
    from torch.utils.data import Subset

    generator = None
    if seed is not None:
        if not isinstance(seed, Integral) or not -(1 << 63) <= int(seed) < 1 << 64:
            raise ValidationError(f"random_seed must be a 64-bit whole number or None, not {seed!r}")
        generator = torch.Generator().manual_seed(int(seed))
    # The order is the same as `random_split` gives. That function would read sizes that add up to 1 as fractions.
    order = torch.randperm(sum(sizes), generator=generator)
    return [Subset(dataset, part.tolist()) for part in order.split(list(sizes))]


def _fraction(name: str, value: object) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValidationError(f"{name} must be a number from 0 to 1, not {value!r}")
    # Limiting the denominator recovers the ratio that was meant: the float 0.29 lies just under 29/100.
    return Fraction(float(value)).limit_denominator(10**9)


def _length(dataset: Any) -> int:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise ValidationError(f"dataset must have a length and be indexable, unlike {type(dataset).__name__}")
    return len(dataset)


def _check_choice(choice: object, choices: tuple[str, ...]) -> None:
    if choice not in choices:
        raise ValidationError(f"return_split must be one of {', '.join(choices)}, not {choice!r}")
