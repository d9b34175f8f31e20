"""Turns one piece of a tensor into a frame and back. No NVFlare and no I/O."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from ..errors import PeerError
from ..options import MX_CODECS
from ..wire.plan import Method
from ..wire.tensors import Bytes
from .differences import DifferenceCodec
from .planes import PlaneCodec


class Codec(Protocol):
    def bound(self, length: int, element: str) -> int:
        """The most bytes that a frame takes for a piece of this length."""

    def decode(self, frame: Any, length: int, element: str, base: Bytes | None) -> Bytes:
        """Exactly `length` bytes, or `PeerError`. The frame is not trusted, and the base is not changed."""


class RawCodec:
    def bound(self, length: int, element: str) -> int:
        return length

    def decode(self, frame: Any, length: int, element: str, base: Bytes | None) -> Bytes:
        if len(frame) != length:
            raise PeerError(f"a piece has {len(frame)} bytes instead of {length}")
        return np.frombuffer(frame, np.uint8)


def codec_for(method: Method, job_codec: str) -> Codec:
    if method != Method.MX:
        return PlaneCodec() if method == Method.ZSTD else RawCodec()
    if job_codec not in MX_CODECS:
        raise PeerError(f"a tensor came in an MX format, but the job's codec is {job_codec}")
    return DifferenceCodec(job_codec)
