"""Fused CPU kernels over NumPy buffers. Importing this module imports numba.

Unpacked data is passed as a byte view, because NumPy has no bfloat16. The compiled loops check no bounds, so every
length is checked here first. They handle whole blocks; a last, partial block goes through small padded copies.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .compiler import kernel
from .formats import BLOCK, Dtype, block_count, check_rule, get_dtype, get_format

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)
_ABSENT = np.empty(0, _BYTE)
_ANY_FORMAT = "mxint8"  # the format given to the loops that pack nothing


def encode(format: str, dtype: str, data: np.ndarray, elements: np.ndarray, scales: np.ndarray, rule: str) -> None:
    check_rule(rule)
    spec, kind = get_format(format), get_dtype(dtype)
    count = _count("data", data, kind)
    _check("elements", elements, block_count(count) * spec.block_bytes, written=True)
    _check("scales", scales, block_count(count), written=True)

    run, whole = kernel("encode", spec.name, dtype, rule), count // BLOCK
    run(whole, data, elements, scales)
    if count % BLOCK:
        run(1, _last_block(data, whole, kind.itemsize), elements[whole * spec.block_bytes :], scales[whole:])


def decode(format: str, dtype: str, elements: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    spec, kind = get_format(format), get_dtype(dtype)
    count = _count("out", out, kind, written=True)
    _check("elements", elements, block_count(count) * spec.block_bytes)
    _check("scales", scales, block_count(count))

    run, whole = kernel("decode", spec.name, dtype), count // BLOCK
    run(whole, elements, scales, out)
    if count % BLOCK:
        last = _last_block(out, whole, kind.itemsize)
        run(1, elements[whole * spec.block_bytes :], scales[whole:], last)
        _put_last_block(out, whole, last)


def add(
    format: str,
    dtype: str,
    elements: np.ndarray,
    scales: np.ndarray,
    weight: float,
    base: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """Does `decode` to float32, a multiplication by `weight` and `apply`, in one pass and with the same bits."""
    spec, kind = get_format(format), get_dtype(dtype)
    count = _count("out", out, kind, written=True)
    _check("elements", elements, block_count(count) * spec.block_bytes)
    _check("scales", scales, block_count(count))
    base, factor = _optional("base", base, out.size), np.array([weight], _FLOAT).view(_BYTE)

    run, whole = kernel("add", spec.name, dtype), count // BLOCK
    run(whole, elements, scales, factor, base, out)
    if count % BLOCK:
        last = _last_block(base, whole, kind.itemsize)
        run(1, elements[whole * spec.block_bytes :], scales[whole:], factor, last, last)
        _put_last_block(out, whole, last)


class Survey(NamedTuple):
    """The statistics that `subtract` gathers about its input `new`."""

    peak: float  # the largest magnitude in `new`, which is not finite if any value is not
    zeros: int  # how many values of `new` are zero
    step: float  # the sum of squares of new - base


def subtract(dtype: str, new: np.ndarray, base: np.ndarray | None, out: np.ndarray) -> Survey:
    """Writes new - base, computed in float32, to the float32 array `out`."""
    kind = get_dtype(dtype)
    count = _count("new", new, kind)
    inputs = [new, _optional("base", base, new.size)]
    found = _run("subtract", kind, count, inputs, _optional("out", out, count, _FLOAT, written=True))
    peak, zeros, step = found[0] if len(found) == 1 else (np.max(found, 0)[0], *np.sum(found, 0)[1:])
    return Survey(float(peak), int(zeros) - (-count % BLOCK), float(step))


def settle(
    dtype: str, wanted: np.ndarray, decoded: np.ndarray, base: np.ndarray | None, applied: np.ndarray | None
) -> float:
    """Returns the sum of squares of what is lost when the float32 difference `wanted` travels as `decoded`.

    The loss includes the rounding to `dtype`. `applied`, which may be `base`, receives what `apply` would give.
    """
    kind, count = get_dtype(dtype), len(wanted)
    inputs = [
        _optional("wanted", wanted, count, _FLOAT),
        _optional("decoded", decoded, count, _FLOAT),
        _optional("base", base, count * kind.itemsize),
    ]
    output = _optional("applied", applied, count * kind.itemsize, written=True)
    return float(sum(lost for (lost,) in _run("settle", kind, count, inputs, output)))


def apply(dtype: str, decoded: np.ndarray, base: np.ndarray | None, out: np.ndarray) -> None:
    """Writes base + decoded, added in float32 and rounded to `dtype`, to `out`, which may be `base`."""
    kind = get_dtype(dtype)
    count = _count("out", out, kind, written=True)
    inputs = [_optional("decoded", decoded, count, _FLOAT), _optional("base", base, out.size)]
    _run("apply", kind, count, inputs, out)


def _run(loop: str, kind: Dtype, count: int, inputs: list[np.ndarray], output: np.ndarray) -> list[Any]:
    """Runs a loop over the whole blocks, and then over any partial block. Returns the result of each run."""
    run, whole = kernel(loop, _ANY_FORMAT, kind.name), count // BLOCK
    results = [run(whole, *inputs, output)]
    if count % BLOCK:
        lasts = [_last_block(data, whole, data.size // count) for data in (*inputs, output)]
        results.append(run(1, *lasts))
        _put_last_block(output, whole, lasts[-1])
    return results


def _check(name: str, array: np.ndarray, size: int | None, dtype: np.dtype = _BYTE, written: bool = False) -> None:
    if not (isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == 1 and array.flags.c_contiguous):
        raise ValueError(f"{name} must be a contiguous one-dimensional {dtype} array")
    if size is not None and array.size != size:
        raise ValueError(f"{name} has length {array.size}, but {size} is needed")
    if written and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


def _count(name: str, data: np.ndarray, kind: Dtype, written: bool = False) -> int:
    _check(name, data, None, written=written)
    if data.size % kind.itemsize:
        raise ValueError(f"{name} has {data.size} bytes, which is not a whole number of {kind.name} values")
    return data.size // kind.itemsize


def _optional(
    name: str, array: np.ndarray | None, size: int, dtype: np.dtype = _BYTE, written: bool = False
) -> np.ndarray:
    """Checks an array and returns it as bytes. None becomes the empty array, which a loop takes as absent."""
    if array is None:
        return _ABSENT
    _check(name, array, size, dtype, written)
    return array if dtype is _BYTE else array.view(_BYTE)


def _last_block(data: np.ndarray, whole: int, itemsize: int) -> np.ndarray:
    block, rest = np.zeros(BLOCK * itemsize, _BYTE), data[whole * BLOCK * itemsize :]
    block[: rest.size] = rest
    return block


def _put_last_block(data: np.ndarray, whole: int, block: np.ndarray) -> None:
    rest = data[whole * block.size :]
    rest[:] = block[: rest.size]
