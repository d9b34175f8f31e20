"""The codec whose frame is the piece itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import PeerError
from .base import Codec, Values


class RawCodec(Codec):
    def encode(self, first: int, values: Values, decoded: Values | None) -> Any:
        return values.view(np.uint8)

    def decode(self, first: int, frame: Any, out: Values) -> None:
        if len(frame) != out.nbytes:
            raise PeerError(f"a piece has {len(frame)} bytes instead of {out.nbytes}")
        out.view(np.uint8)[:] = np.frombuffer(frame, np.uint8)
