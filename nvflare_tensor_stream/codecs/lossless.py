"""The exact codec for updates: Rice codes where a piece of floats is near its base, and byte planes otherwise.

A frame's first byte says which kind it is. `rice.py` describes the codes. That module loads numba, so it is imported
only for a piece that needs Rice codes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import PeerError
from .base import FLOATS, Bytes, Values
from .parts import expand_all, squeezed
from .planes import PlaneCodec

_PLANES, _UNCHANGED, _RICE, _SQUEEZED_RICE = b"\0", b"\1", b"\2", b"\3"
# A piece of fewer values saves too little to be worth loading numba.
SHORTEST = 16 << 10
# Planes take about this many bits for a weight that is unrelated to its base, so longer codes do not pay.
_MOST_BITS = {"float32": 27, "bfloat16": 11, "float16": 14}
# Codes of fewer bits per value mostly describe unchanged values. zstd shrinks such codes, and has little to read.
_SPARSE_BITS = 1.5


class LosslessCodec(PlaneCodec):
    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        return _PLANES + super().encode(first, values, decoded)

    def decode(self, first: int, frame: Any, out: Values) -> None:
        if bytes(frame[:1]) != _PLANES:
            raise PeerError("a lossless frame is of a kind that this piece cannot have")
        super().decode(first, memoryview(frame)[1:], out)

    def encode_exactly(self, piece: Bytes, base: Bytes | None) -> Any:
        element, count = self.form.element, len(piece) // self.form.width
        if base is None or element not in FLOATS or count < SHORTEST:
            return super().encode_exactly(piece, base)
        from . import rice

        codes, changed_bits = rice.encode(element, piece, base)
        if not changed_bits:
            return _UNCHANGED
        # Planes skip a byte that never changes, such as the lowest of a float32 that was widened from 16 bits.
        if not changed_bits & 0xFF or 8 * len(codes) > _MOST_BITS[element] * count:
            return super().encode_exactly(piece, base)
        if 8 * len(codes) < _SPARSE_BITS * count:
            return b"".join((_SQUEEZED_RICE, len(codes).to_bytes(4, "little"), squeezed(codes)))
        return b"".join((_RICE, codes.data))

    def decode_exactly(self, frame: Any, base: Bytes | None, out: Bytes) -> None:
        kind = bytes(frame[:1])
        if base is None or self.form.element not in FLOATS:
            super().decode_exactly(frame, base, out)
        elif kind == _UNCHANGED and len(frame) == 1:
            out[:] = base
        elif kind in (_RICE, _SQUEEZED_RICE):
            from . import rice

            codes = np.frombuffer(frame, np.uint8)[1:]
            rice.decode(self.form.element, codes if kind == _RICE else _expanded(codes, len(out)), base, out)
        else:
            super().decode_exactly(frame, base, out)


def _expanded(data: Bytes, most_bytes: int) -> Bytes:
    size = int.from_bytes(data[:4].data, "little")
    if size > most_bytes:
        raise PeerError("a lossless frame declares codes that are longer than its piece")
    return expand_all(data[4:], [size])[0]
