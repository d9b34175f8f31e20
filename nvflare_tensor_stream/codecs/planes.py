"""The exact codec: XOR against a base, split into byte planes, zstd on each.

Sign and exponent bytes are far from random, and the high bytes of a small change are zero, but zstd sees that only
once they are apart from the low bytes. A frame is each plane's 4-byte length and data. Length 0 is a plane of
zeros, and the plane's own length means that it is stored as it is.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import zstandard

from ..errors import PeerError
from ..wire.plan import WIDTHS
from ..wire.tensors import Bytes

_LENGTH = struct.Struct("<I")
# Planes gain from entropy coding, not from matches: long, rarely found matches are faster and no larger.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, write_content_size=True)


class PlaneCodec:
    def bound(self, length: int, element: str) -> int:
        return length + _LENGTH.size * WIDTHS[element]

    def encode(self, piece: Bytes, element: str, base: Bytes | None) -> bytes:
        compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        width = WIDTHS[element]
        words = (piece if base is None else piece ^ base).view(f"<u{width}")
        used = int(np.bitwise_or.reduce(words))
        parts = []
        for shift in range(0, 8 * width, 8):
            data = b""
            if used >> shift & 0xFF:
                plane = (words >> shift).astype(np.uint8).tobytes()
                data = min(plane, compressor.compress(plane), key=len)
            parts += [_LENGTH.pack(len(data)), data]
        return b"".join(parts)

    def decode(self, frame: Any, length: int, element: str, base: Bytes | None) -> Bytes:
        width = WIDTHS[element]
        count, offset = length // width, 0
        words = np.zeros(count, f"<u{width}")
        try:
            for shift in range(0, 8 * width, 8):
                (size,) = _LENGTH.unpack_from(frame, offset)
                data = frame[offset + _LENGTH.size :][:size]
                offset += _LENGTH.size + size
                if size and size != count:
                    # The library allocates what the zstd header declares, so that is checked first.
                    if zstandard.frame_content_size(data) != count:
                        raise ValueError("a plane declares the wrong size")
                    data = zstandard.ZstdDecompressor().decompress(data)
                if size:
                    words |= np.frombuffer(data, np.uint8, count).astype(words.dtype) << shift
            if offset != len(frame):
                raise ValueError("the planes do not add up to the frame")
        except (ValueError, struct.error, zstandard.ZstdError) as error:
            raise PeerError(f"a zstd piece is malformed: {error}") from None
        piece = words.view(np.uint8)
        if base is not None:
            piece ^= base
        return piece
