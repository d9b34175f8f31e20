"""A round's results while they are still on their way in. Uploads write here, and the fold's thread waits for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from ...tensors.spec import Spec
from ...wire.calls import Outline
from ...wire.records import Plan
from .results import Stored

T = TypeVar("T")


class Halted(Exception):
    """Raised when nothing more can be sent ahead in this round. Its text says why, unless the round simply ended."""


class Incoming(NamedTuple):
    """One tensor of a result, as far as it has come."""

    plan: Plan
    stored: Stored
    pieces: int  # how many pieces, from the first, can be read
    peak: float  # no less than the largest magnitude so far, and infinite if that is not known
    whole: bool  # the tensor has ended, with the right checksum


class Announced(NamedTuple):
    """One site's result, as its outline describes it."""

    outline: Outline
    specs: list[Spec]
    ties: dict[int, int]
    tensors: dict[int, Incoming]


class Arrivals:
    def __init__(self, sites: Collection[str]) -> None:
        self.sites = sites
        self._results: dict[str, Announced] = {}
        self._halted: str | None = None
        self._is_closed = False
        self._changed = threading.Condition()

    def announce(self, site: str, result: Announced) -> None:
        with self._changed:
            if site in self._results:
                self.halt(f"{site} started its upload again")
            elif self._halted is None:
                self._results[site] = result
            self._changed.notify_all()

    def add(self, site: str, tensors: dict[int, Incoming]) -> None:
        with self._changed:
            if site in self._results:
                self._results[site].tensors.update(tensors)
            self._changed.notify_all()

    def halt(self, why: str = "") -> None:
        """Ends every wait, and lets go of the results."""
        with self._changed:
            self._halted, self._results = why if self._halted is None else self._halted, {}
            self._changed.notify_all()

    def close(self) -> None:
        """Notes that nothing more will arrive."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def results(self) -> dict[str, Announced]:
        """Waits until every site has begun its upload, and returns what each has announced."""
        return self.wait(lambda: dict(self._results) if len(self._results) == len(self.sites) else None)

    def wait(self, look: Callable[[], T | None]) -> T:
        """Returns what `look` finds, once it finds something. Raises `Halted` if `halt` or `close` comes first."""
        with self._changed:
            while self._halted is None:
                if (found := look()) is not None:
                    return found
                if self._is_closed:
                    raise Halted("a result came without being announced")
                self._changed.wait()
            raise Halted(self._halted)
