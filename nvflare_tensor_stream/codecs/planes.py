"""An exact codec that splits values into byte planes, lowest first, and compresses each plane with zstd.

Sign and exponent bytes are far from random, and the high bytes of a small change are zero, but zstd sees that only
once they are apart from the low bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .base import Codec, Values
from .parts import expand, squeeze_all


class PlaneCodec(Codec):
    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        used = int(np.bitwise_or.reduce(values))
        shifts = range(0, 8 * self.form.width, 8)
        return squeeze_all([(values >> shift).astype(np.uint8) if used >> shift & 0xFF else None for shift in shifts])

    def decode(self, first: int, frame: Any, out: Values) -> None:
        planes = expand(frame, [len(out)] * self.form.width)
        out.fill(0)
        for index, plane in enumerate(planes):
            if plane is not None:
                out |= plane.astype(out.dtype) << 8 * index
