"""The exact codec: XOR against a base, split into byte planes from the lowest, zstd on each.

Sign and exponent bytes are far from random, and the high bytes of a small change are zero, but zstd sees that only
once they are apart from the low bytes.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..wire.plan import WIDTHS
from ..wire.tensors import Bytes
from .parts import PART_OVERHEAD, Squeezer, expand


class PlaneCodec:
    @cached_property
    def _squeezer(self) -> Squeezer:
        return Squeezer()

    def bound(self, length: int, element: str) -> int:
        return length + PART_OVERHEAD * WIDTHS[element]

    def encode(self, piece: Bytes, element: str, base: Bytes | None) -> bytes:
        width = WIDTHS[element]
        words = (piece if base is None else piece ^ base).view(f"<u{width}")
        used = int(np.bitwise_or.reduce(words))
        shifts = range(0, 8 * width, 8)
        return self._squeezer.frame(
            (words >> shift).astype(np.uint8) if used >> shift & 0xFF else None for shift in shifts
        )

    def decode(self, frame: Any, length: int, element: str, base: Bytes | None) -> Bytes:
        width = WIDTHS[element]
        words = np.zeros(length // width, f"<u{width}")
        for index, plane in enumerate(expand(frame, [len(words)] * width)):
            if plane is not None:
                words |= plane.astype(words.dtype) << 8 * index
        piece = words.view(np.uint8)
        if base is not None:
            piece ^= base
        return piece
