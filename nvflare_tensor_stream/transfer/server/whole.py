"""A tensor that goes down whole and exact: as it is, or in byte planes once the site finds its link slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...codecs import PLANES, codec_for
from ...codecs.base import Readable
from ...codecs.differences import difference
from ...system.workers import Workers
from ...wire.records import Entry
from ..encoding import Encoding, raw_frames
from ..sending import Attempt


def whole_attempts(
    entry: Entry, data: Readable, digest: bytes, is_slow: Callable[[], bool], workers: Workers
) -> Iterator[Attempt]:
    """A link shows its rate only after a while, so a large tensor may start again, if that still saves bytes."""
    form, compress = entry.form, is_slow()

    def while_fast() -> Iterator[Any]:
        nonlocal compress
        sent, judged = 0, False
        for frame in raw_frames(data, form):
            if not judged and is_slow():
                codec, judged = codec_for(PLANES, form), True
                saving = 1 - len(codec.encode(0, difference(codec, frame, None), None)) / len(frame)
                if compress := sent < saving * form.nbytes:
                    return
            yield frame
            sent += len(frame)

    if not compress:
        yield Attempt(entry, while_fast(), lambda: None if compress else digest)
    if compress:
        frames = Encoding(codec_for(PLANES, form), data, None).frames(workers)
        yield Attempt(entry._replace(plan=entry.plan._replace(codec=PLANES)), frames, lambda: digest)
