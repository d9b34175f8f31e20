"""What a site tells the server about passing a task to a trainer in a process of its own."""

from __future__ import annotations

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct


class HandoverFigures(Struct, frozen=True):
    way: Literal["files", "nvflare"]
    seconds: Annotated[float, Meta(ge=0, le=sys.float_info.max)]  # the time for both directions together
    peak_bytes: int  # the trainer's peak memory
