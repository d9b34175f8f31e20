"""The memory that a trainer gets tensors in, where it does not get views of files."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from ..codecs.base import Bytes
from ..tensors.spec import Spec, TensorBytes
from .snapshots import snapshots

_SMALLEST_KEPT_BYTES = 1 << 20


class Buffers:
    """Reuses each task's memory for the next task, since fresh pages cost more than the copy that fills them.

    Only memory that nothing refers to any more is reused, and only what was still in use when training ended. So no
    tensor ever changes under its owner, and the peak is no higher than without reuse.
    """

    def __init__(self) -> None:
        # `written` names the tensors that the trainer changed in place. Writing to a view copies it a page at a time,
        # which is slow and takes as much memory, so next time these tensors come in memory.
        self.written: set[str] = set()
        self._given: dict[str, int] = {}  # each large tensor's address
        self._free: list[Bytes] = []
        self._keeping = False

    def start_keeping(self) -> None:
        """Keeps for reuse each large buffer that is let go of from now until the next `take`."""
        self._keeping = True

    def take(self, sizes: Sequence[int]) -> list[Bytes]:
        """Returns a buffer of each size, reusing kept ones. Whatever else was kept is freed."""
        self._keeping = False
        free, self._free = self._free, []
        by_size: dict[int, list[Bytes]] = {}
        for block in free:
            by_size.setdefault(len(block), []).append(block)
        return [self._lend(by_size[n].pop() if by_size.get(n) else np.empty(n, np.uint8)) for n in sizes]

    def note_given(self, specs: Sequence[Spec], data: Mapping[int, Bytes]) -> None:
        self._given = {specs[i].name: own.ctypes.data for i, own in data.items() if len(own) >= _SMALLEST_KEPT_BYTES}

    def note_returned(self, tensors: Sequence[TensorBytes]) -> None:
        """Updates `written` from a result, by finding which of the given tensors the trainer has changed in place."""
        known = {tensor.spec.name: tensor.flat for tensor in tensors if tensor.spec.name in self._given}
        same = [name for name, flat in known.items() if flat is not None and flat.ctypes.data == self._given[name]]
        unwritten = snapshots([known[name] for name in same])
        self.written -= known.keys()
        self.written |= {name for name, snapshot in zip(same, unwritten, strict=True) if not snapshot}

    def _lend(self, block: Bytes) -> Bytes:
        if len(block) < _SMALLEST_KEPT_BYTES:
            return block
        # `lent` is made through a memoryview, so that every later view keeps `lent` alive, and not just `block`.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._give_back, block).atexit = False
        return lent

    def _give_back(self, block: Bytes) -> None:
        if self._keeping:
            self._free.append(block)
