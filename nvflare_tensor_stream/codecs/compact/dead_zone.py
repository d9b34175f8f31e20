"""Sends a piece's largest values, coarsely, in a given number of bytes. All the others decode as zero."""

from __future__ import annotations

import struct
import threading
from typing import Any, NamedTuple

import numpy as np

from ...errors import PeerError
from ..base import PIECE_VALUES, Bytes, Values
from ..parts import PART_OVERHEAD, expand_all, squeezed
from . import kernels

_HEAD = struct.Struct("<3I3f")
OVERHEAD = _HEAD.size + 3 * PART_OVERHEAD
# The most bytes that a piece takes, over those that it was given.
MOST_EXCESS = 1.2
_SAMPLE_VALUES = 2048
_LEAST_USE = 0.85


class Streams(NamedTuple):
    """The arguments of `kernels.unpack`."""

    tokens: Bytes
    levels: Bytes
    exact: Values
    one: float
    two: float
    step: float

    def pack(self) -> bytes:
        head = _HEAD.pack(len(self.tokens), len(self.levels), len(self.exact), self.one, self.two, self.step)
        return b"".join((head, squeezed(self.tokens), squeezed(self.levels), squeezed(self.exact.view(np.uint8))))

    @classmethod
    def parse(cls, packed: Any, count: int) -> Streams:
        if len(packed) < OVERHEAD:
            raise PeerError("a compact frame is cut short")
        tokens, levels, exact, *sizes = _HEAD.unpack_from(packed)
        if not exact <= levels <= tokens <= count:
            raise PeerError("a compact frame has more values than its piece")
        parts = expand_all(packed[_HEAD.size :], (tokens, levels, 4 * exact))
        return cls(parts[0], parts[1], parts[2].copy().view("<f4"), *sizes)

    def add_to(self, out: Values) -> None:
        if not kernels.unpack(*self, out):
            raise PeerError("a compact frame's values do not fit its piece")


class DeadZone:
    """Encodes one tensor's pieces in turn, and learns from each how its real size compares with its entropy."""

    def __init__(self) -> None:
        self._entropy_a_bit = 0.98

    def encode(self, values: Values, nbytes: float, decoded: Values) -> bytes:
        """Codes what `decoded` still lacks of the values, and adds that to it.

        It takes about `nbytes` and the overhead, or fewer where they lose next to nothing.
        """
        keys = _sorted_keys(values, decoded, max(len(values) // _SAMPLE_VALUES, 1))
        factor, attempts = self._entropy_a_bit, 0
        while True:
            edge = kernels.choose_edge(keys, factor * 8 * nbytes / len(values))
            streams = quantise(values, decoded, edge)
            packed, attempts = streams.pack(), attempts + 1
            use = (len(packed) - OVERHEAD) / nbytes
            if use <= MOST_EXCESS and (use >= _LEAST_USE or attempts > 1):
                break
            if use > MOST_EXCESS and attempts == 2:  # the sample misleads
                keys, factor = _sorted_keys(values, decoded, 1), self._entropy_a_bit
            else:
                factor /= max(use, 0.5)
        self._entropy_a_bit = min(max(factor / max(use, 0.5) ** 0.5, 0.5), 2)
        streams.add_to(decoded)
        return packed


def quantise(values: Values, known: Values, edge_key: int) -> Streams:
    """The streams lie in this thread's own memory, until it next calls this."""
    own = _scratch
    tokens, levels, exact, *sizes = kernels.pack(values, known, edge_key, own.tokens, own.levels, own.exact)
    return Streams(own.tokens[:tokens], own.levels[:levels], own.exact[:exact], *sizes)


def _sorted_keys(values: Values, known: Values, stride: int) -> Values:
    keys: Values = kernels.sample_keys(values, known, stride)
    keys.sort()
    return keys


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.tokens, self.levels = np.empty(PIECE_VALUES, np.uint8), np.empty(PIECE_VALUES, np.uint8)
        self.exact = np.empty(PIECE_VALUES, np.float32)


_scratch = _Scratch()
