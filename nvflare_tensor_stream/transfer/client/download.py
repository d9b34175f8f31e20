"""A site pulls a task's tensors."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...codecs.base import Readable
from ...errors import PeerError
from ...options import Options
from ...policy.plan import MIN_HELD_BYTES
from ...scratch.blobs import OWN_FILE_BYTES, Blob, Extent, Unchecked
from ...scratch.cache import Cache
from ...scratch.copies import Copies
from ...scratch.folder import keeping_files_open
from ...system.workers import PoolJob, Workers
from ...tensors.facts import first_bytes, inspect
from ...tensors.spec import Spec
from ...wire.calls import WANT_BYTES, Chunk, Pull
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.records import Entry, Method, Terms
from ..link.caller import Caller
from ..link.meter import Meter
from ..receiving import Callbacks, Rebuild, Receiver, Sink
from .cache_lookup import CacheLookup, LocalModel
from .destinations import Destinations

log = logging.getLogger(__name__)

# A tensor's entry, checksum and record heads add about this many bytes to the stream.
_FRAMING_BYTES = 96


class Received(NamedTuple):
    """A tensor of the task, as a base for the result."""

    position: int
    spec: Spec
    digest: bytes
    first_bytes: bytes
    terms: Terms
    copy: Blob | None  # None unless the site has stored the tensor
    keep: bool  # the job's lossy codec takes differences from this tensor, in both directions

    @property
    def lossy_base(self) -> Blob | None:
        """The stored copy, if the job's lossy codec can take a difference from it."""
        return self.copy if self.keep else None

    @property
    def exact_base(self) -> Blob | None:
        """The stored copy, if it is the server's exact tensor, so that an exact codec can build on it."""
        return self.copy if self.terms.exact else None


class Download:
    """Pulls one task's tensors into their places, and updates the site's copies.

    A tensor replaces the site's copy only once it is whole and right, so a download that is cut short leaves each
    tensor at its old value or its new one.
    """

    def __init__(
        self,
        manifest: Manifest,
        training: bool,
        copies: Copies,
        places: Destinations,
        workers: Workers,
        ahead: dict[str, Blob],  # what came before the task, in temporary files
        keeps_bases: bool,  # every tensor is stored, as the base of an exact codec
    ) -> None:
        self._ahead, self._keeps_bases = ahead, keeps_bases
        self._manifest = manifest
        self._training = training
        self._copies = copies
        self._workers = workers
        self._space = copies.space()
        self._places = places
        self._unasked = deque(manifest.distinct)
        self._missing = set(self._unasked)
        self._missing_bytes = manifest.distinct_bytes
        self._asked_again: set[int] = set()
        self._received: dict[int, Received] = {}
        self._kept: dict[str, Blob] = {}
        self._writes: list[tuple[str, Blob, PoolJob[None]]] = []  # the copies that the index does not have yet
        self._lookup: CacheLookup | None = None
        self._cached: dict[int, bytes] = {}  # the digests of the tensors that the cache has filled

    def look_up(self, cache: Cache | None, models: Sequence[LocalModel], caller: Caller) -> None:
        """Fills lacking tensors from the cache and `models`. It skips those that the site trains, as they are new."""
        specs, trained = self._manifest.specs, self._copies.changing if self._training else ()
        lacking = [index for index in self._unasked if not (self._held(specs[index]) or specs[index].name in trained)]
        lookup = CacheLookup(cache, models, self._copies.drifted)
        found = lookup.find([i for i in lacking if specs[i].nbytes >= MIN_HELD_BYTES], specs, self._places.new, caller)
        self._cached = {i: inspect(self._places.new(i), specs[i].form, self._workers).digest for i in found}
        self._lookup = lookup if self._training else None  # another task may carry another site's model

    def run(self, caller: Caller, options: Options, meter: Meter) -> None:
        """Pulls until every tensor has arrived. Calls may still be in flight afterwards, but bring nothing more."""
        meter.advance(self._manifest.raw_bytes - self._manifest.distinct_bytes, skipped=True)
        receiver = Receiver(options.codec, meter, self._workers)
        try:
            self._pull(caller, receiver)
        except BaseException:
            with contextlib.suppress(Exception):  # what has arrived whole is worth keeping
                receiver.flush()
            raise
        finally:
            receiver.close()
            self._commit(everything=True)
        if self._lookup:
            self._lookup.finish()
        if self._training:
            self._copies.trained, self._copies.evaluated = self._kept, {}
        else:
            self._copies.evaluated = self._kept
        self._copies.lend(self._places.files())
        self._copies.save()

    def received(self) -> dict[str, Received]:
        ties = self._manifest.ties
        return {spec.name: self._received[ties.get(index, index)] for index, spec in enumerate(self._manifest.specs)}

    def _pull(self, caller: Caller, receiver: Receiver) -> None:
        while self._missing:
            most_to_come = self._missing_bytes + _FRAMING_BYTES * len(self._missing)
            while caller.has_room() and (self._unasked or caller.reserved_bytes < most_to_come):
                room = caller.room
                caller.send(Pull(self._wants(room // WANT_BYTES), room), room)
            chunk = expect(caller.receive(), Chunk, "the reply to a pull")
            exhausted = not (self._unasked or caller.in_flight) and chunk.drained
            receiver.feed(chunk.data[0], self._begin)
            if chunk.drained:
                receiver.flush()
            self._commit(everything=False)
            if (exhausted and self._missing and not self._unasked) or not (chunk.drained or chunk.data[0]):
                raise PeerError("the stream ended before all its tensors")
        receiver.check_ended()

    def _begin(self, entry: Entry) -> Sink:
        index, plan = entry.position, entry.plan
        if index not in self._missing or entry.form != self._manifest.specs[index].form:
            raise PeerError("an entry contradicts the manifest, or is of a tensor that was not asked for")
        spec = self._manifest.specs[index]
        held = next((blob for blob in self._held(spec) if plan.base and blob.digest == plan.base), None)
        base: Readable | None = Unchecked(held.extent) if held else None  # a damaged base fails the checksum
        cached = self._cached.pop(index, None) == plan.base
        if cached:
            base, held = self._places.new(index), None
        if plan.base and base is None:
            raise PeerError(f"{spec.key!r} refers to a base that does not exist")
        if plan.method == Method.COPY:
            if not 0 <= plan.ref < index or self._manifest.specs[plan.ref].nbytes != spec.nbytes:
                raise PeerError(f"{spec.key!r} is said to repeat a tensor that is not like it")
            base = Unchecked(self._places.current(plan.ref))
        held = held if plan.method == Method.HELD else None
        if held and self._places.is_copy(index):
            self._places.adopt(index, held.extent)
            rebuild = Rebuild(entry, base, None)
        else:
            rebuild = Rebuild(entry, base, None if cached and plan.method == Method.HELD else self._places.new(index))
        return Callbacks(rebuild.put, partial(self._end, entry, rebuild, held))

    def _end(self, entry: Entry, rebuild: Rebuild, blob: Blob | None, checksum: bytes) -> None:
        """Keeps a tensor if its checksum is right, or asks again. `blob` is the stored copy, if that is up to date."""
        index, spec, data = entry.position, self._manifest.specs[entry.position], self._places.current(entry.position)
        if rebuild.digest.value() != checksum:
            self._ask_again(entry, spec)
            return
        self._missing.remove(index)
        self._missing_bytes -= spec.nbytes
        lasting, came_ahead = spec.name not in self._copies.changing, self._ahead.pop(spec.name, None)
        if blob and blob is came_ahead:
            blob = self._take_over(spec, blob)
        if spec.nbytes >= MIN_HELD_BYTES and (entry.keep or self._keeps_bases or lasting or not self._training):
            self._kept[spec.name] = blob or self._store(index, checksum)
            if blob and blob is came_ahead:
                self._writes.append((spec.name, blob, PoolJob(lambda: None, 0)))
        if self._lookup and lasting and _may_last(entry):
            self._lookup.keep(index, spec, data)
        start, copy = first_bytes(data, spec.form), self._kept.get(spec.name)
        self._received[index] = Received(index, spec, checksum, start, entry.terms, copy, entry.keep)
        if self._places.is_copy(index):  # one chunk may replace much of the model, so the old file goes at once
            self._commit(everything=False)

    @keeping_files_open()
    def _commit(self, *, everything: bool) -> None:
        """Records the copies that have been written."""
        for _, _, job in self._writes:
            if everything or not self._workers.takes(job.nbytes):
                job.run()
        written, writes, self._writes = {}, self._writes, []
        for name, blob, job in writes:
            if everything or job.done:
                job.result()
                written[name] = blob
            else:
                self._writes.append((name, blob, job))
        if written:
            self._copies.add(written, training=self._training)

    def _wants(self, most: int) -> list[Any]:
        indices = [self._unasked.popleft() for _ in range(min(most, len(self._unasked)))]
        return [(index, self._digests(index)) for index in indices]

    def _digests(self, index: int) -> list[bytes]:
        if index in self._cached:
            return [self._cached[index]]
        return [blob.digest for blob in self._held(self._manifest.specs[index])]

    def _held(self, spec: Spec) -> list[Blob]:
        blobs = (shelf.get(spec.name) for shelf in self._shelves())
        return [blob for blob in blobs if blob and blob.extent.nbytes == spec.nbytes]

    def _shelves(self) -> tuple[dict[str, Blob], ...]:
        return self._copies.trained, self._copies.evaluated, self._ahead

    def _store(self, index: int, digest: bytes) -> Blob:
        spec, place = self._manifest.specs[index], self._places.current(index)
        if isinstance(place, Extent) and self._places.is_copy(index):
            extent, job = place, PoolJob(lambda: None, 0)
        else:
            extent = self._room_for(spec)
            job = self._workers.submit(lambda: extent.write(0, place.read(0, spec.nbytes)), spec.nbytes)
        self._writes.append((spec.name, blob := Blob(extent, digest), job))
        return blob

    def _take_over(self, spec: Spec, blob: Blob) -> Blob | None:
        """Returns a tensor that came ahead as a copy, unless it shares its file with others."""
        if spec.nbytes < OWN_FILE_BYTES:
            return None
        self._copies.folder.keep(blob.extent.file)
        return blob

    def _room_for(self, spec: Spec) -> Extent:
        """Returns a place for a new copy. A small old one is written over, but not a large one: it may be viewed."""
        old = self._copies.replaceable(spec.name, training=self._training)
        if old and old.nbytes >= OWN_FILE_BYTES:
            self._copies.folder.delete(old.file)
        elif old and old.nbytes == spec.nbytes:
            return old
        return self._space.take(spec.nbytes)

    def _ask_again(self, entry: Entry, spec: Spec) -> None:
        copy_of_damaged = entry.plan.method == Method.COPY and entry.plan.ref in self._asked_again
        if entry.position in self._asked_again or not (entry.plan.base or copy_of_damaged):
            raise PeerError(
                f"{spec.key!r} does not match the server's checksum. Does a server "
                "component or filter change the model in place while it is being sent?"
            )
        if entry.plan.base:
            log.warning("the stored copy of %r is damaged, and is fetched again", spec.key)
        for copies in self._shelves():
            if blob := copies.get(spec.name):
                copies[spec.name] = blob._replace(digest=b"")  # the damaged copy's place can be used again
        self._asked_again.add(entry.position)
        self._unasked.append(entry.position)


def _may_last(entry: Entry) -> bool:
    """Tells whether a tensor is worth a place in the cache, if this site does not train it."""
    return entry.plan.method == Method.FRAMES and not entry.plan.lossy and entry.form.nbytes >= MIN_HELD_BYTES
