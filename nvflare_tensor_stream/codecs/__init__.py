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
    # A coarse codec takes `bits`, and may lose most of a step. This one stands in where that would do harm.
    finer: str | None = None


RAW, PLANES, COMPACT = "raw", "zstd", "compact"
LEAST_BITS, DEFAULT_BITS, MOST_BITS = 0.25, 0.85, 4
TABLE = {
    RAW: Row("raw.RawCodec", lossy=False),
    PLANES: Row("planes.PlaneCodec", lossy=False),
    **{
        format: Row("microscaling.MXCodec", lossy=True, arguments={"format": format})
        for format in ("mxfp4", "mxfp6", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8")
    },
    COMPACT: Row("compact.codec.CompactCodec", lossy=True, finer="mxfp4"),
}


def codec_for(name: str, form: Form, preamble: bytes = b"") -> Codec:
    """A codec for one tensor. A decoder is given the preamble that the tensor's encoder made."""
    return _factory(name)(form, preamble)


def encoder_for(name: str, form: Form, bits: float) -> Codec:
    return _factory(name)(form, b"", bits=bits) if TABLE[name].finer else codec_for(name, form)


@cache
def _factory(name: str) -> Callable[..., Codec]:
    row = TABLE[name]
    module, _, kind = row.path.rpartition(".")
    return partial(getattr(import_module(f".{module}", __name__), kind), lossy=row.lossy, **row.arguments)
