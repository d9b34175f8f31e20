"""The memory that a client receives tensors into."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from ..codecs.base import Bytes

_SMALLEST_KEPT_BYTES = 1 << 20


class Buffers:
    """Fresh pages cost more than the copy that fills them, so each task's memory serves the next.

    Only memory that nothing refers to any more is reused, and only what was still in use when training ended. So no
    tensor ever changes under its owner, and the peak is no higher than without reuse.
    """

    def __init__(self) -> None:
        self._free: list[Bytes] = []
        self._keeping = False

    def start_keeping(self) -> None:
        self._keeping = True

    def take(self, sizes: Sequence[int]) -> list[Bytes]:
        """A buffer of each size. Whatever else was kept is freed."""
        self._keeping = False
        free, self._free = self._free, []
        by_size: dict[int, list[Bytes]] = {}
        for block in free:
            by_size.setdefault(len(block), []).append(block)
        return [self._lend(by_size[n].pop() if by_size.get(n) else np.empty(n, np.uint8)) for n in sizes]

    def _lend(self, block: Bytes) -> Bytes:
        if len(block) < _SMALLEST_KEPT_BYTES:
            return block
        # Through a memoryview, so that every later view keeps `lent` alive, and not just `block`.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._give_back, block).atexit = False
        return lent

    def _give_back(self, block: Bytes) -> None:
        if self._keeping:
            self._free.append(block)
