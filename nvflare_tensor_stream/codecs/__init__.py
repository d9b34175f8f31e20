"""The table of codecs. A new codec is a file in this package and a row here. No NVFlare and no I/O.

The command line reads the table, so a codec's own module is imported only when it is first used.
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
    takes_target: bool = False  # its error is chosen, and its rate follows


class Target(NamedTuple):
    """What a codec that takes one aims for in each piece."""

    error: float  # the most that it may lose, as a share of the piece's norm
    bits: float = 0.0  # a value, that it spends even if fewer would do
    unbiased: bool = False  # the decoded piece's projection on the true one is the true one


LOSSLESS, RAW, PLANES, COMPACT = "lossless", "raw", "zstd", "compact"
FINE = "mxint8"  # for a step that is too large for the job's own lossy codec
LEAST_BITS, MOST_BITS = 0.25, 4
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
    """A codec for one tensor. A decoder is given the preamble that the tensor's encoder made."""
    return _factory(name)(form, preamble)


def encoder_for(name: str, form: Form, target: Target | None = None) -> Codec:
    return _factory(name)(form, b"", target=target) if TABLE[name].takes_target else codec_for(name, form)


@cache
def _factory(name: str) -> Callable[..., Codec]:
    row = TABLE[name]
    module, _, kind = row.path.rpartition(".")
    return partial(getattr(import_module(f".{module}", __name__), kind), lossy=row.lossy, **row.arguments)
