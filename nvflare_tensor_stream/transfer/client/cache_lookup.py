"""A download's use of the site's cache.

The client asks for the hashes of the tensors that it lacks, and fills those that the cache has. It then names each to
the server as a copy that it holds, like any other.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence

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


class CacheLookup:
    def __init__(self, cache: Cache, drifted: dict[str, bytes]) -> None:
        self._cache = cache
        self._drifted = drifted
        self._offered: dict[int, bytes] = {}
        self._writable = True

    def find(
        self, indices: Sequence[int], specs: Sequence[Spec], place: Callable[[int], Writable], caller: Caller
    ) -> list[int]:
        """The tensors that were found, and are now in their places."""
        unasked, found = deque(indices), []
        asked: deque[list[int]] = deque()
        while unasked or asked:
            while unasked and caller.has_room():
                asked.append(batch := _batch(unasked, specs, caller.room // HASH_BYTES))
                caller.send(Identify(batch), HASH_BYTES * len(batch))
            batch, hashes = asked.popleft(), expect(caller.receive(), Hashes, "the reply to an identify").hashes
            if len(hashes) != len(batch) or any(type(each) is not bytes or len(each) != 32 for each in hashes):
                raise PeerError("the server's hashes do not fit the tensors that were asked about")
            for index, content in zip(batch, hashes, strict=True):
                self._offered[index] = content
                if self._cache.load(content, place(index), specs[index].nbytes):
                    found.append(index)
        return found

    def keep(self, index: int, spec: Spec, data: Readable) -> None:
        """The client hashes it itself, so that no server can store one tensor under another's hash."""
        if not self._writable:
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
            self._give_up(error)

    def finish(self) -> None:
        try:
            self._cache.trim()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self._writable:
            log.warning("cannot store tensors in the cache %s (%s)", self._cache.path, error.strerror or error)
        self._writable = False


def _batch(unasked: deque[int], specs: Sequence[Spec], most: int) -> list[int]:
    batch: list[int] = []
    nbytes = 0
    while unasked and len(batch) < most and nbytes < _BATCH_BYTES:
        batch.append(unasked.popleft())
        nbytes += specs[batch[-1]].nbytes
    return batch
