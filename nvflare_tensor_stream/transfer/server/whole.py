"""A tensor that goes down whole and exact: as it is, or in byte planes once the client finds its link slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...codecs import PLANES, codec_for
from ...codecs.base import Readable
from ...codecs.differences import Encoding
from ..sending import Parcel


class Whole:
    """A link shows its rate only after a while, so a large tensor may start again, if that still saves bytes."""

    def __init__(self, raw: Parcel, data: Readable, is_slow: Callable[[], bool]) -> None:
        self.given_up = False
        self._raw = raw
        self._data = data
        self._is_slow = is_slow

    def parcel(self) -> Parcel:
        entry, _, seal = self._raw
        if self.given_up or self._is_slow():
            self.given_up = False
            return Parcel(entry._replace(codec=PLANES), self._planes(), seal)
        return Parcel(entry, self._while_fast(), lambda: None if self.given_up else seal())

    def _planes(self) -> Iterator[Any]:
        return Encoding(codec_for(PLANES, self._raw.entry.form), self._data, None).frames()

    def _while_fast(self) -> Iterator[Any]:
        form, sent, judged = self._raw.entry.form, 0, False
        for frame in self._raw.frames:
            if not judged and self._is_slow():
                judged, saving = True, 1 - len(next(self._planes())) / next(form.pieces())[1]
                if sent < saving * form.nbytes:
                    self.given_up = True
                    return
            yield frame
            sent += len(frame)
