"""Fills a download's tensors from what the site had before the job: its own cache, and the Hub's cache.

The client asks for the hashes of the tensors that it lacks, and fills those that it finds. It then names each to
the server as a copy that it holds, like any other.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from ...codecs.base import Readable, Writable
from ...errors import PeerError
from ...scratch.cache import Cache
from ...tensors.facts import content_hash
from ...tensors.spec import Spec
from ...wire.calls import HASH_BYTES, Hashes, Identify
from ...wire.message import expect
from ..link.caller import Caller

log = logging.getLogger(__name__)

# The server hashes the next batch while the client reads this one.
_BATCH_BYTES = 256 << 20


class LocalModel(Protocol):
    def load(self, content: bytes, spec: Spec, out: Writable) -> bool:
        """Fills `out` with the tensor of this hash if the model has one, and tells whether it did."""


class CacheLookup:
    def __init__(self, cache: Cache | None, models: Sequence[LocalModel], drifted: dict[str, bytes]) -> None:
        self._cache = cache
        self._models = models
        self._drifted = drifted
        self._offered: dict[int, bytes] = {}
        self._writable = True

    def find(
        self, indices: Sequence[int], specs: Sequence[Spec], place: Callable[[int], Writable], caller: Caller
    ) -> list[int]:
        """Loads the tensors that the site has into their places, and returns their indices."""
        unasked, found = deque(indices), []
        asked: deque[list[int]] = deque()
        while unasked or asked:
            while unasked and caller.has_room():
                asked.append(batch := _batch(unasked, specs, caller.room // HASH_BYTES))
                caller.send(Identify(batch), HASH_BYTES * len(batch))
            batch, hashes = asked.popleft(), expect(caller.receive(), Hashes, "the reply to an identify").hashes
            if len(hashes) != len(batch):
                raise PeerError("the server's hashes do not fit the tensors that were asked about")
            for index, content in zip(batch, hashes, strict=True):
                self._offered[index] = content
                if self._load(content, specs[index], place(index)):
                    found.append(index)
        return found

    def keep(self, index: int, spec: Spec, data: Readable) -> None:
        """Stores a tensor in the cache. The site hashes it, so no server can store one tensor under another's hash."""
        if not (self._cache and self._writable):
            return
        content = content_hash(data, spec.nbytes)
        if self._offered.get(index, content) != content:  # a lossy replica, which no other job will offer
            return
        try:
            stored = self._cache.store(content, data, spec.nbytes)
            if stored and index not in self._offered:  # a job discards only what it has stored itself
                self._cache.discard(self._drifted.get(spec.name, content))
                self._drifted[spec.name] = content
        except OSError as error:
            self._give_up(self._cache, error)

    def finish(self) -> None:
        if self._cache:
            try:
                self._cache.trim()
            except OSError as error:
                self._give_up(self._cache, error)

    def _load(self, content: bytes, spec: Spec, out: Writable) -> bool:
        cached = self._cache and self._cache.load(content, out, spec.nbytes)
        return cached or any(model.load(content, spec, out) for model in self._models)

    def _give_up(self, cache: Cache, error: OSError) -> None:
        if self._writable:
            log.warning("cannot store tensors in the cache %s (%s)", cache.path, error.strerror or error)
        self._writable = False


def _batch(unasked: deque[int], specs: Sequence[Spec], most: int) -> list[int]:
    batch: list[int] = []
    nbytes = 0
    while unasked and len(batch) < most and nbytes < _BATCH_BYTES:
        batch.append(unasked.popleft())
        nbytes += specs[batch[-1]].nbytes
    return batch
