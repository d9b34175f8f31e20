"""Sends a piece's largest values, coarsely: as few as keep its error within a bound. The others decode as zero."""

from __future__ import annotations

import math
import struct
import threading
from typing import Any, NamedTuple

import numpy as np

from ...errors import PeerError
from ..base import PIECE_VALUES, Bytes, Values
from ..lifts import Lifts
from ..parts import PART_OVERHEAD, expand_all, squeezed
from . import kernels

_HEAD = struct.Struct("<3I3f")
OVERHEAD = _HEAD.size + 3 * PART_OVERHEAD
_SAMPLE_VALUES = 4096
# The encoder aims for this share of the allowed error. A sample is a few per cent off, and a miss costs a second pass.
_AIM = 0.96
# The encoder spends this many bits per value even if the bound needs fewer, so that the largest values still arrive.
_LEAST_BITS = 0.2


class Streams(NamedTuple):
    """A quantised piece, as the arguments of `kernels.unpack`. `kernels.py` describes the tokens and the levels."""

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
        streams = cls(parts[0], parts[1], parts[2].copy().view("<f4"), *sizes)
        if not kernels.fits(*streams[:3], count):
            raise PeerError("a compact frame's values do not fit its piece")
        return streams

    def add_to(self, out: Values) -> None:
        kernels.unpack(*self, out)

    def peak(self) -> float:
        """Returns an upper bound on the decoded magnitudes."""
        highest = abs(self.two) + abs(self.step) * int(self.levels.max(initial=0))
        return 1.001 * float(np.max([abs(self.one), highest, np.abs(self.exact).max(initial=0)]))

    def scaled(self, gain: float) -> Streams:
        with np.errstate(all="ignore"):
            sizes = (np.array([self.one, self.two, self.step]) * gain).astype(np.float32).tolist()
            return Streams(self.tokens, self.levels, self.exact * np.float32(gain), *sizes)


class Unlifted(NamedTuple):
    """The error bound on a lifted piece, which applies after its lifts are undone."""

    lifts: Lifts
    most_lost: float

    def dots(self, values: Values, streams: Streams) -> tuple[float, float, float]:
        (sent := scratch.sent[: len(values)]).fill(0)
        streams.add_to(sent)
        return self.lifts.dots(values, sent)


def encode(
    rest: Values, energy: float, most_lost: float, least_bits: float, true: Unlifted | None, *, unbiased: bool
) -> tuple[Streams, bytes]:
    """Quantises `rest`, and returns the streams and their packed bytes.

    `energy` is the values' sum of squares, and `most_lost` bounds the error's. Values that are sent as zero make the
    decoded piece's norm too small. With `unbiased`, the other values are scaled up to make up for them.
    """
    entropy = max(least_bits, _LEAST_BITS)
    for _ in range(3):  # regular values compress to less than their entropy suggests
        streams = _within(rest, energy, most_lost, entropy, true, unbiased=unbiased)
        packed = streams.pack()
        if (spent := 8 * len(packed) / len(rest)) >= _AIM * least_bits:
            break
        entropy *= least_bits / spent
    return streams, packed


def _within(
    values: Values, energy: float, most_lost: float, entropy: float, true: Unlifted | None, *, unbiased: bool
) -> Streams:
    """Returns streams that lose no more than is allowed, lifted or not. A sample gives the first edge to try."""
    allowed = _allowed(most_lost, energy, unbiased)
    keys, aim, attempt = _sorted_keys(values, max(len(values) // _SAMPLE_VALUES, 1)), _AIM * allowed, 0
    while True:
        edge = kernels.choose_edge(keys, aim / len(values), entropy)
        streams, overlap, length = quantise(values, edge)
        excess, gain = _judge(most_lost, energy, overlap, length, unbiased)
        if true:
            true_excess, gain = _judge(true.most_lost, *true.dots(values, streams), unbiased)
            excess = max(excess, true_excess)
        if not excess > 1 or edge == kernels.LEAST_KEY:
            return streams if gain == 1 else streams.scaled(gain)
        aim, attempt = aim * _AIM / excess / 2**attempt, attempt + 1
        if attempt == 2:  # the sample misleads, so use every value
            keys, aim = _sorted_keys(values, 1), _AIM * allowed


def _allowed(most_lost: float, energy: float, unbiased: bool) -> float:
    """Returns what streams may lose before they are scaled, which turns a share D of the energy into D / (1 - D)."""
    return most_lost * energy / (most_lost + energy) if unbiased and energy else most_lost


def _judge(most_lost: float, energy: float, overlap: float, length: float, unbiased: bool) -> tuple[float, float]:
    """Returns the ratio of the streams' loss to the allowed loss, and the gain by which to scale them."""
    lost = energy - (overlap * overlap / length if unbiased and length else 2 * overlap - length)
    allowed = _allowed(most_lost, energy, unbiased)
    return lost / allowed if allowed > 0 else 0, energy / overlap if unbiased and 0 < overlap < math.inf else 1


def quantise(values: Values, edge_key: int) -> tuple[Streams, float, float]:
    """Returns the streams, and the dot products of their decoded values with `values` and with themselves.

    The streams lie in this thread's scratch memory, which its next call overwrites.
    """
    own = scratch
    tokens, levels, exact, *sizes, overlap, length = kernels.pack(values, edge_key, own.tokens, own.levels, own.exact)
    return Streams(own.tokens[:tokens], own.levels[:levels], own.exact[:exact], *sizes), overlap, length


def _sorted_keys(values: Values, stride: int) -> Values:
    keys: Values = kernels.sample_keys(values, stride)
    keys.sort()
    return keys


class _PieceMemory(threading.local):
    """Each thread's scratch buffers for one piece."""

    def __init__(self) -> None:
        self.tokens, self.levels = np.empty(PIECE_VALUES, np.uint8), np.empty(PIECE_VALUES, np.uint8)
        self.exact, self.known, self.rest, self.sent = np.empty((4, PIECE_VALUES), np.float32)


scratch = _PieceMemory()
