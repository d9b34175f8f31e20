"""Finds a NaN or an infinity that a model did not have before. One that the model had, as in a mask, may stay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..codecs.base import PIECE_VALUES, spans
from ..errors import PayloadError
from .spec import is_tensor, is_torch

_ALL_FINITE = object()


def check_finite(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    """Raises `PayloadError` for the first tensor of `new` with a NaN or an infinity that `old` did not have.

    Returns a stand-in for `new`, to pass as `old` in a later check. The stand-in holds even if the tensors of `new` are
    changed in place meanwhile. The check needs little memory.
    """
    marks: dict[Any, Any] = {}
    for name, value in new.items():
        before = old.get(name)
        if isinstance(value, Mapping):
            marks[name] = check_finite(before if isinstance(before, Mapping) else {}, value)
        elif (values := _flat(value)) is not None:
            pieces = list(spans(len(values), 16 * PIECE_VALUES))
            doubtful = [piece for piece in pieces if not np.isfinite(_piece(values, *piece)).all()]
            earlier = _flat(before) if doubtful else None
            for piece in doubtful:
                # A tensor that is new to the model may be a mask, but may have no NaN.
                otherwise = np.float32(0 if before is _ALL_FINITE else math.inf)
                alike = earlier is not None and len(earlier) == len(values)
                check_values(name, _piece(earlier, *piece) if alike else otherwise, _piece(values, *piece))
            marks[name] = np.array(_piece(values, 0, len(values))) if doubtful else _ALL_FINITE
    return marks


def check_values(name: Any, old: Any, new: Any) -> None:
    """Raises `PayloadError` if array `new` has an infinity where `old` is finite, or a NaN where `old` has none."""
    if ((np.isinf(new) & np.isfinite(old)) | (np.isnan(new) & ~np.isnan(old))).any():
        raise PayloadError(f"{name!r} has a value that is not finite")


def _flat(value: Any) -> Any:
    """Returns a tensor's values flattened, or None if it is not of a kind that can hold a NaN."""
    if is_torch(value):
        return value.detach().reshape(-1) if value.is_floating_point() or value.is_complex() else None
    if is_tensor(value) or type(value) is float:
        return np.ravel(value) if np.asarray(value).dtype.kind in "fc" else None
    return None


def _piece(values: Any, first: int, count: int) -> Any:
    piece = values[first : first + count]
    return (piece.float() if piece.itemsize < 4 else piece).numpy(force=True) if is_torch(piece) else piece
