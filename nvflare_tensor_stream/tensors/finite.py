"""Finds a NaN or an infinity that a model did not have before. One that it had, as a mask does, may stay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..codecs.base import PIECE_VALUES, spans
from ..errors import PayloadError
from .spec import is_tensor, is_torch


def check_finite(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> None:
    """Raises `PayloadError` for the first tensor of `new` with such a value. It needs little memory."""
    for name, value in new.items():
        before = old.get(name)
        if isinstance(value, Mapping):
            check_finite(before if isinstance(before, Mapping) else {}, value)
        elif value is not before and (values := _flat(value)) is not None:
            earlier = _flat(before)
            for first, count in spans(len(values), 16 * PIECE_VALUES):
                if not np.isfinite(piece := _piece(values, first, count)).all():
                    alike = earlier is not None and len(earlier) == len(values)
                    check_values(name, _piece(earlier, first, count) if alike else _unknown(piece), piece)


def check_values(name: Any, old: Any, new: Any) -> None:
    """Does the same for two arrays."""
    if ((np.isinf(new) & np.isfinite(old)) | (np.isnan(new) & ~np.isnan(old))).any():
        raise PayloadError(f"{name!r} has a value that is not finite")


def _unknown(piece: Any) -> Any:
    """Stands in for the old values of a tensor that is new to the model. It may be a mask, but have no NaN."""
    return np.full(len(piece), math.inf)


def _flat(value: Any) -> Any:
    """Returns a tensor's values in a row, or None if it is not of a kind that can hold a NaN."""
    if is_torch(value):
        return value.detach().reshape(-1) if value.is_floating_point() or value.is_complex() else None
    if is_tensor(value) or type(value) is float:
        return np.ravel(value) if np.asarray(value).dtype.kind in "fc" else None
    return None


def _piece(values: Any, first: int, count: int) -> Any:
    piece = values[first : first + count]
    return (piece.float() if piece.itemsize < 4 else piece).numpy(force=True) if is_torch(piece) else piece
