"""The MX arithmetic in plain NumPy, written to be read. Tests hold the kernels and the torch path bit-equal to it.

Values are float32 arrays here; `dtype` names the type that they were read from or are rounded to.
"""

from __future__ import annotations

import numpy as np
import torch

from nvflare_tensor_stream.mx.formats import (
    BLOCK,
    NAN_SCALE,
    SCALE_BIAS,
    Format,
    block_count,
    element_values,
    get_dtype,
    get_format,
    scale_values,
)


def encode(format: str, dtype: str, values: np.ndarray, rule: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the packed elements and the scale bytes."""
    spec = get_format(format)
    blocks = np.zeros((block_count(values.size), BLOCK), np.float32)
    blocks.reshape(-1)[: values.size] = values
    finite = np.isfinite(blocks).all(axis=1, keepdims=True)
    blocks = np.where(finite, blocks, 0).astype(np.float64)

    # By the specification's rule, the scale is the block's largest power of two over the element type's largest.
    exponent = np.frexp(np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 2.0**-SCALE_BIAS))[1] - 1
    scale = np.maximum(exponent - spec.max_exponent, -SCALE_BIAS)
    has_room = exponent < get_dtype(dtype).max_exponent
    scaled = blocks / 2.0**scale
    codes = _nearest(spec, scaled, has_room)

    if rule == "best":
        table, wider = element_values(spec), _nearest(spec, scaled / 2, has_room)
        near, far = (table[codes] - scaled).astype(np.float32), (table[wider] * 2 - scaled).astype(np.float32)
        gain = near * near - far * far
        while gain.shape[1] > 1:  # every implementation sums in this order, so that close calls fall the same way
            gain = np.add(*np.hsplit(gain, 2))
        step_up = (gain > 0) & has_room
        codes, scale = np.where(step_up, wider, codes), scale + step_up

    bits = np.unpackbits(codes.astype(np.uint8).reshape(-1, 1), axis=1, count=spec.bits, bitorder="little")
    scales = np.where(finite, scale + SCALE_BIAS, NAN_SCALE).astype(np.uint8)
    return np.packbits(bits, bitorder="little"), scales.ravel()


def decode(format: str, elements: np.ndarray, scales: np.ndarray, count: int) -> np.ndarray:
    spec = get_format(format)
    codes = np.packbits(np.unpackbits(elements, bitorder="little").reshape(-1, spec.bits), axis=1, bitorder="little")
    values = element_values(spec)[codes].reshape(-1, BLOCK) * scale_values()[scales, None]
    with np.errstate(over="ignore"):
        return values.astype(np.float32).ravel()[:count]


def survey(new: np.ndarray, base: np.ndarray) -> tuple[float, int, float]:
    """Returns what `kernels.subtract` reports. The kernel sums in another order, so the two agree only to rounding."""
    return float(np.abs(new).max(initial=0)), int((new == 0).sum()), float(np.square(new - base, dtype=float).sum())


def settle(dtype: str, wanted: np.ndarray, decoded: np.ndarray, base: np.ndarray) -> float:
    return float(np.square(wanted - (apply(dtype, decoded, base) - base), dtype=float).sum())


def apply(dtype: str, decoded: np.ndarray, base: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        total = base + decoded
    return torch.from_numpy(total).to(getattr(torch, dtype)).float().numpy()


def _nearest(spec: Format, scaled: np.ndarray, has_room: np.ndarray) -> np.ndarray:
    """Returns the codes of the nearest elements. Ties go to the even code, and values beyond the range are clamped."""
    if spec.integer:
        return np.clip(np.rint(scaled * 2**spec.mantissa_bits), np.where(has_room, -128, -127), 127).astype(int) & 0xFF
    magnitudes = element_values(spec)[: 1 << (spec.bits - 1)]
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(scaled), side) for side in ("left", "right"))
    return np.where(below % 2 == 0, below, above) | (np.signbit(scaled).astype(int) << (spec.bits - 1))
