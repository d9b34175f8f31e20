"""The element formats of the OCP Microscaling (MX) specification v1.0, and the size of packed data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLOCK = 32
# An E8M0 scale byte b stands for 2 ** (b - 127); 255 is NaN.
SCALE_BIAS = 127
NAN_SCALE = 255
SCALE_RULES = ("floor", "best")


@dataclass(frozen=True)
class Format:
    """An element format: a sign-and-magnitude float, or with `integer` a two's complement fixed-point number."""

    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # the exponent of the smallest normal value
    max_exponent: int  # the exponent of the largest value
    largest: float
    infinity: int | None = None  # the magnitude code of infinity
    first_nan: int | None = None  # magnitude codes from this one up are NaN
    integer: bool = False

    @cached_property
    def block_bytes(self) -> int:
        return BLOCK * self.bits // 8


@dataclass(frozen=True)
class Dtype:
    """A type of unpacked data."""

    name: str
    itemsize: int
    max_exponent: int


FORMATS = {
    spec.name: spec
    for spec in (
        Format("mxfp4", 4, 1, 0, 2, 6.0),
        Format("mxfp6", 6, 3, 0, 2, 7.5),
        Format("mxfp6_e3m2", 6, 2, -2, 4, 28.0),
        Format("mxfp8", 8, 3, -6, 8, 448.0, first_nan=0x7F),
        Format("mxfp8_e5m2", 8, 2, -14, 15, 57344.0, infinity=0x7C, first_nan=0x7D),
        Format("mxint8", 8, 6, 0, 0, 127 / 64, integer=True),
    )
}
_LONG_NAMES = {"mxfp4_e2m1": "mxfp4", "mxfp6_e2m3": "mxfp6", "mxfp8_e4m3": "mxfp8"}
DTYPES = {kind.name: kind for kind in (Dtype("float32", 4, 127), Dtype("bfloat16", 2, 127), Dtype("float16", 2, 15))}


def get_format(name: str) -> Format:
    if isinstance(name, str) and (spec := FORMATS.get(_LONG_NAMES.get(name.lower(), name.lower()))):
        return spec
    raise ValueError(f"unknown MX format {name!r:.60}; the formats are {', '.join(FORMATS)}")


def get_dtype(name: str) -> Dtype:
    if isinstance(name, str) and name in DTYPES:
        return DTYPES[name]
    raise ValueError(f"MX formats hold {', '.join(DTYPES)} data, not {name!r:.60}")


def check_rule(rule: str) -> None:
    if rule not in SCALE_RULES:
        raise ValueError(f"unknown scale rule {rule!r}; the rules are {', '.join(SCALE_RULES)}")


def block_count(count: int) -> int:
    return -(-count // BLOCK)


def packed_size(format: str, count: int) -> int:
    """Returns the bytes that `count` values take packed: whole blocks of elements, and a scale byte for each block."""
    if count < 0:
        raise ValueError(f"a count of values cannot be negative, got {count}")
    return block_count(count) * (get_format(format).block_bytes + 1)


def element_values(spec: Format) -> np.ndarray:
    """Returns the value of every code."""
    codes = np.arange(1 << spec.bits)
    if spec.integer:
        return codes.astype(np.int8) / 2**spec.mantissa_bits
    negative, magnitude = np.divmod(codes, 1 << (spec.bits - 1))
    exponent, mantissa = np.divmod(magnitude, 1 << spec.mantissa_bits)
    significand = (exponent > 0) + mantissa / 2**spec.mantissa_bits
    values = significand * 2.0 ** (np.maximum(exponent - 1, 0) + spec.min_exponent)
    if spec.infinity is not None:
        values[magnitude == spec.infinity] = np.inf
    if spec.first_nan is not None:
        values[magnitude >= spec.first_nan] = np.nan
    return np.where(negative, -values, values)


def scale_values() -> np.ndarray:
    """Returns the value of every scale byte."""
    return np.append(2.0 ** (np.arange(NAN_SCALE) - SCALE_BIAS), np.nan)
