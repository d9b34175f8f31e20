"""The codecs, which turn a piece of a tensor into a frame and back, with no NVFlare and no I/O. Start at `base.py`.

A new codec is a file in this package and a row in `TABLE`. The command line reads the table, so a codec's own module is
imported only when it is first used.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .base import Codec, Form


class Row(NamedTuple):
    path: str  # "module.Class", relative to this package
    lossy: bool
    arguments: Mapping[str, Any] = {}
    takes_target: bool = False  # whether the codec is given a `Target`, from which its bit rate follows


class Target(NamedTuple):
    """The error and the bit rate that a codec with `takes_target` aims for in each piece."""

    error: float  # the most that the codec may lose, as a share of the piece's norm
    bits: float = 0.0  # bits per value, which the codec spends even if fewer would do
    unbiased: bool = False  # whether the decoded piece's projection on the true piece must equal the true piece


LOSSLESS, RAW, PLANES, COMPACT = "lossless", "raw", "zstd", "compact"
FINE = "mxint8"  # the codec for a step that is too large for the job's own lossy codec
LEAST_BITS, MOST_BITS = 0.25, 4  # the range of the `bits` option
TABLE = {
    LOSSLESS: Row("lossless.LosslessCodec", lossy=False),
    RAW: Row("raw.RawCodec", lossy=False),
    PLANES: Row("planes.PlaneCodec", lossy=False),
    **{
        format: Row("microscaling.MXCodec", lossy=True, arguments={"format": format})
        for format in ("mxfp4", "mxfp6", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8")
    },
    COMPACT: Row("compact.codec.CompactCodec", lossy=True, takes_target=True),
}


def codec_for(name: str, form: Form, preamble: bytes = b"") -> Codec:
    """Returns a codec for one tensor. A decoder is given the preamble that the tensor's encoder made."""
    return _factory(name)(form, preamble)


def encoder_for(name: str, form: Form, target: Target | None = None) -> Codec:
    return _factory(name)(form, b"", target=target) if TABLE[name].takes_target else codec_for(name, form)


@cache
def _factory(name: str) -> Callable[..., Codec]:
    row = TABLE[name]
    module, _, kind = row.path.rpartition(".")
    return partial(getattr(import_module(f".{module}", __name__), kind), lossy=row.lossy, **row.arguments)
