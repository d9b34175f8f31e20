"""Keeps a lossy piece's zeros exact. No codec promises to land on zero, so a mask goes before the codec's own frame.

The mask is one part, with a bit for each value from the lowest bit up. Most pieces need none, and its length is then 0.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Bytes, Form, Readable
from .parts import PART_OVERHEAD, end_of_part, expand, squeezed

Mask = NDArray[np.bool_]
_NO_MASK = bytes(PART_OVERHEAD)


def zeros_in(piece: Bytes, width: int) -> Mask:
    """Returns a mask of the piece's zeros, of either sign."""
    mask: Mask = piece.view(f"<u{width}") << 1 == 0
    return mask


def count_zeros(source: Readable, form: Form) -> int:
    return sum(int(np.count_nonzero(zeros_in(source.read(*span), form.width))) for span in form.pieces())


def clear(values: NDArray[Any], zeros: Mask, width: int) -> None:
    words = values.view(f"<u{width}")
    words *= ~zeros


def with_mask(frame: Any, zeros: Mask | None) -> bytes:
    head = _NO_MASK if zeros is None else squeezed(np.packbits(zeros, bitorder="little"))
    return b"".join((head, frame))


def has_mask(frame: Any) -> bool:
    return memoryview(frame)[:PART_OVERHEAD] != _NO_MASK


def split(frame: Any, count: int) -> tuple[Mask | None, Any]:
    """Returns the mask, if any, and the codec's own frame, from the frame of a piece of `count` values."""
    view = memoryview(frame)
    end = end_of_part(view)
    bits = expand(view[:end], [-(-count // 8)])[0] if has_mask(view) else None
    return None if bits is None else np.unpackbits(bits, count=count, bitorder="little").view(np.bool_), view[end:]
