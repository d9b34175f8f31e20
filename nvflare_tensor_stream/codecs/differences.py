"""The lossy codec: a difference from a base, in an MX format. Weights themselves are never quantised."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..mx.formats import block_count, packed_size
from ..options import MX_CODECS, Options, matches
from ..wire.manifest import Manifest
from ..wire.plan import FLOATS
from ..wire.tensors import WEIGHTS_PREFIX, Bytes
from .parts import PART_OVERHEAD, Squeezer, expand

MIN_ELEMENTS = 1024
# Variances have to stay non-negative, which a quantised difference does not promise.
ALWAYS_EXACT = ("*running_mean*", "*running_var*", "*moving_mean*", "*moving_var*", "*variance*", "*exp_avg_sq*")


@dataclass
class Loss:
    """Sums of squares: of what quantisation lost, and of the differences that it was given."""

    lost: float = 0.0
    total: float = 0.0

    def add(self, other: Loss) -> None:
        self.lost += other.lost
        self.total += other.total

    @property
    def relative(self) -> float:
        return math.sqrt(self.lost / self.total) if 0 < self.total < math.inf else 0.0


class DifferenceCodec:
    def __init__(self, format: str) -> None:
        self.format = format

    @cached_property
    def _squeezer(self) -> Squeezer:
        return Squeezer()

    def bound(self, length: int, element: str) -> int:
        return sum(self._sizes(length, element)) + 2 * PART_OVERHEAD

    def encode(
        self,
        piece: Bytes,
        element: str,
        base: Bytes | None,
        residual: Bytes | None = None,
        *,
        applied: Bytes | None = None,
        residual_out: Bytes | None = None,
    ) -> tuple[bytes, Loss]:
        """Quantises piece - base + residual. `applied` gets what `decode` will give, `residual_out` what was lost."""
        from ..mx import kernels  # numba is loaded only by jobs that use an MX codec

        elements, scales = self._sizes(len(piece), element)
        packed = np.empty(elements + scales, np.uint8)
        old, new = (None if part is None else part.view(np.float32) for part in (residual, residual_out))
        loss = Loss(*kernels.encode_difference(self.format, element, piece, base, old, packed, applied, new))
        return self._squeezer.frame([packed[:elements], packed[elements:]]), loss

    def decode(self, frame: Any, length: int, element: str, base: Bytes | None) -> Bytes:
        from ..mx import kernels

        sizes = self._sizes(length, element)
        parts = zip(expand(frame, sizes), sizes, strict=True)
        packed = np.concatenate([np.zeros(size, np.uint8) if part is None else part for part, size in parts])
        piece = np.empty(length, np.uint8)
        kernels.apply_difference(self.format, element, packed, base, piece)
        return piece

    def _sizes(self, length: int, element: str) -> tuple[int, int]:
        """A frame's two parts: the elements of all blocks, and their scales."""
        count = length // FLOATS[element]
        return packed_size(self.format, count) - block_count(count), block_count(count)


def lossy_tensors(manifest: Manifest, options: Options) -> set[int]:
    """The tensors of a training payload that may be quantised, if their values turn out to be finite."""
    if options.codec not in MX_CODECS:
        return set()
    lossy = {
        index
        for index, spec in enumerate(manifest.specs)
        if spec.name.startswith(WEIGHTS_PREFIX)
        and spec.dtype in FLOATS
        and spec.count >= MIN_ELEMENTS
        and not matches(spec.key, (*ALWAYS_EXACT, *options.exact))
    }
    # A tied tensor is exact if any of its names is.
    return lossy - {first for index, first in manifest.ties.items() if index not in lossy}
