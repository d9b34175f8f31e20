"""Packs and unpacks frames made of parts of known sizes. Each part has its own statistics, so is compressed alone.

A part is a 4-byte length and its data. Length 0 stands for zeros, the part's own size for bytes stored as they are,
and anything else for a zstd frame.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from ..errors import PeerError
from .base import Bytes

_LENGTH = struct.Struct("<I")
PART_OVERHEAD = _LENGTH.size
# Tensors gain from entropy coding, not from matches: looking only for long ones is faster, and no larger.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, write_content_size=True)
_WORTHWHILE_SHARE = 0.95
# A long part is judged by a sample of its bytes. The stride is odd, so that it does not keep to one place in a block.
_PROBE_STRIDE, _SMALLEST_PROBED_BYTES = 17, 32 << 10
# A zstd frame's own header and table take most of what a shorter part could save.
_SMALLEST_SQUEEZED_BYTES = 64
# Building zstd's table takes longer than a fast link takes for a whole frame of this size.
_SMALLEST_SQUEEZED_FRAME_BYTES = 1024


class _Contexts(threading.local):
    """Each thread's zstd contexts. Making one costs more than coding a small tensor, and threads cannot share one."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Contexts()


def squeeze_all(parts: Sequence[Bytes | None]) -> bytes:
    """Returns a frame of the parts. A part that would barely shrink is stored as it is. None is a part of zeros."""
    frame: list[Any] = []
    short = sum(len(part) for part in parts if part is not None) < _SMALLEST_SQUEEZED_FRAME_BYTES
    for part in parts:
        data = b"" if part is None else part.data if short or not _is_worth_squeezing(part) else _shortest(part)
        frame += [_LENGTH.pack(len(data)), data]
    return b"".join(frame)


def squeezed(part: Bytes) -> bytes:
    """Returns one part with its length in front, compressed if that makes the part shorter."""
    data = _shortest(part)
    return b"".join((_LENGTH.pack(len(data)), data))


def end_of_part(frame: Any, start: int = 0) -> int:
    """Returns where the part that begins at `start` ends, by its own length. That may lie beyond the frame."""
    return start + PART_OVERHEAD + int.from_bytes(frame[start : start + PART_OVERHEAD], "little")


def _is_worth_squeezing(part: Bytes) -> bool:
    if len(part) < _SMALLEST_PROBED_BYTES:
        return True
    probe = part[::_PROBE_STRIDE].tobytes()
    return len(_zstd.compressor.compress(probe)) < _WORTHWHILE_SHARE * len(probe)


def _shortest(part: Bytes) -> bytes | memoryview:
    packed = _zstd.compressor.compress(part.data) if len(part) >= _SMALLEST_SQUEEZED_BYTES else part.data
    return packed if len(packed) < len(part) else part.data


def expand_all(frame: Any, sizes: Sequence[int]) -> list[Bytes]:
    """Returns the parts as `expand` does, but with an array of zeros in place of each None."""
    return [np.zeros(sizes[n], np.uint8) if part is None else part for n, part in enumerate(expand(frame, sizes))]


def expand(frame: Any, sizes: Sequence[int]) -> list[Bytes | None]:
    """Returns a frame's parts, with None for a part of zeros. Raises `PeerError` unless they have exactly `sizes`."""
    view, offset = memoryview(frame), 0
    parts: list[Bytes | None] = []
    try:
        for size in sizes:
            (length,) = _LENGTH.unpack_from(view, offset)
            data: Any = view[offset + _LENGTH.size :][:length]
            offset += _LENGTH.size + length
            if length and length != size:
                # The library allocates what the zstd header declares, so that is checked first.
                if zstandard.frame_content_size(data) != size:
                    raise ValueError("a part declares the wrong size")
                data = _zstd.decompressor.decompress(data)
            parts.append(np.frombuffer(data, np.uint8, size) if length else None)
        if offset != len(view):
            raise ValueError("the parts do not add up to the frame")
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise PeerError(f"a compressed piece is malformed: {error}") from None
    return parts
