"""Fused CPU kernels over NumPy buffers. Importing this module imports numba.

Unpacked data is passed as a byte view, because NumPy has no bfloat16. The compiled loops check no bounds, so every
length is checked here first. They handle whole blocks; a last, partial block goes through small padded copies.
"""

from __future__ import annotations

import numpy as np

from .compiler import kernel
from .formats import BLOCK, Dtype, Format, block_count, check_rule, get_dtype, get_format

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)
_ABSENT = np.empty(0, _BYTE)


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


def encode_difference(
    format: str,
    dtype: str,
    new: np.ndarray,
    base: np.ndarray | None,
    residual: np.ndarray | None,
    packed: np.ndarray,
    applied: np.ndarray | None,
    residual_out: np.ndarray | None,
) -> tuple[float, float]:
    """Packs d = new - base + residual, computed in float32, with the lower-error scale.

    `applied` receives what `apply_difference` will make of `packed` and `base`, and `residual_out` receives what that
    loses of d. Both residuals are float32 arrays. An output may be the very same array as an input. Returns the sums
    of squares of what was lost, and of d.
    """
    spec, kind = get_format(format), get_dtype(dtype)
    count = _count("new", new, kind)
    elements, scales = _split(spec, packed, count, written=True)
    base = _optional("base", base, new.size)
    applied = _optional("applied", applied, new.size, written=True)
    residual = _optional("residual", residual, count, _FLOAT)
    residual_out = _optional("residual_out", residual_out, count, _FLOAT, written=True)

    run, whole = kernel("encode_difference", spec.name, dtype), count // BLOCK
    lost, total = run(whole, new, base, residual, elements, scales, applied, residual_out)
    if count % BLOCK:
        last_new, last_base = _last_block(new, whole, kind.itemsize), _last_block(base, whole, kind.itemsize)
        last_residual = _last_block(residual, whole, 4)
        inputs = last_new, last_base, last_residual if residual.size else _ABSENT
        sums = run(1, *inputs, elements[whole * spec.block_bytes :], scales[whole:], last_new, last_residual)
        _put_last_block(applied, whole, last_new)
        _put_last_block(residual_out, whole, last_residual)
        lost, total = lost + sums[0], total + sums[1]
    return lost, total


def apply_difference(format: str, dtype: str, packed: np.ndarray, base: np.ndarray | None, out: np.ndarray) -> None:
    """Writes base + decode(packed), added in float32 and rounded to `dtype`, to `out`, which may be `base`.

    Any bytes of the right length are safe to decode, though they may decode to NaN or infinity.
    """
    spec, kind = get_format(format), get_dtype(dtype)
    count = _count("out", out, kind, written=True)
    elements, scales = _split(spec, packed, count)
    base = _optional("base", base, out.size)

    run, whole = kernel("apply_difference", spec.name, dtype), count // BLOCK
    run(whole, elements, scales, base, out)
    if count % BLOCK:
        last = _last_block(base, whole, kind.itemsize)
        run(1, elements[whole * spec.block_bytes :], scales[whole:], last, last)
        _put_last_block(out, whole, last)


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
    if array is None:
        return _ABSENT
    _check(name, array, size, dtype, written)
    return array if dtype is _BYTE else array.view(_BYTE)


def _split(spec: Format, packed: np.ndarray, count: int, written: bool = False) -> tuple[np.ndarray, np.ndarray]:
    blocks = block_count(count)
    _check("packed", packed, blocks * (spec.block_bytes + 1), written=written)
    return packed[: blocks * spec.block_bytes], packed[blocks * spec.block_bytes :]


def _last_block(data: np.ndarray, whole: int, itemsize: int) -> np.ndarray:
    block, rest = np.zeros(BLOCK * itemsize, _BYTE), data[whole * BLOCK * itemsize :]
    block[: rest.size] = rest
    return block


def _put_last_block(data: np.ndarray, whole: int, block: np.ndarray) -> None:
    rest = data[whole * block.size :]
    rest[:] = block[: rest.size]
