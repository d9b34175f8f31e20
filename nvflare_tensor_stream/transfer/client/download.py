"""A client pulls a task's tensors."""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

import psutil

from ...codecs.base import Memory, Readable
from ...errors import PeerError, TensorStreamError
from ...options import Options
from ...policy.choice import MIN_HELD_BYTES
from ...scratch.blobs import Blob, Extent, Space, Unchecked
from ...scratch.buffers import Buffers
from ...scratch.cache import Cache
from ...scratch.copies import Holdings
from ...scratch.folder import Use
from ...system import collector, memory
from ...system.units import size
from ...tensors.facts import glimpse
from ...tensors.spec import Spec
from ...wire.calls import WANT_BYTES, Chunk, Pull
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.records import Entry, Method
from ..link.caller import Caller
from ..link.meter import Meter
from ..receiving import Rebuild, Receiver, Target
from .ahead import Received, step_all_ahead
from .cache_lookup import Reuse

log = logging.getLogger(__name__)

# About what a tensor's entry, seal and record heads add to the stream.
_FRAMING_BYTES = 96
# In bytes a second. One core makes byte planes several times as fast.
_SLOW_LINK = 40e6


class Download:
    """The trainer will change the tensors in place, so a copy that is to be kept goes to disk as it is decoded."""

    def __init__(self, manifest: Manifest, training: bool, holdings: Holdings, buffers: Buffers) -> None:
        sizes = [0 if index in manifest.aliases else spec.nbytes for index, spec in enumerate(manifest.specs)]
        if sum(sizes) > (most := memory.limit_bytes() + psutil.swap_memory().total):
            raise TensorStreamError(
                f"the task's tensors take {size(sum(sizes))}; this site has {size(most)}. Give it more memory, or "
                "raise its container's memory limit"
            )
        self._manifest = manifest
        self._training = training
        self._holdings = holdings
        self._space = Space(holdings.folder, Use.KEPT)
        self._memory = buffers.take(sizes)
        self._unasked = deque(manifest.distinct)
        self._missing = set(self._unasked)
        self._asked_again: set[int] = set()
        self._received: dict[int, Received] = {}
        self._kept: dict[str, Blob] = {}
        self._reuse: Reuse | None = None
        self._cached: dict[int, bytes] = {}  # the digests of the tensors that the cache has filled
        self._keeping: Extent | None = None  # where the tensor that is arriving will be kept

    def look_up(self, cache: Cache, caller: Caller) -> None:
        """A tensor that this site trains is new in every round, so no time is spent on looking for it."""
        specs, trained = self._manifest.specs, self._holdings.changing if self._training else ()
        lacking = [index for index in self._unasked if not (self._held(specs[index]) or specs[index].name in trained)]
        reuse = Reuse(cache, self._holdings.drifted)
        self._cached = reuse.find([i for i in lacking if specs[i].nbytes >= MIN_HELD_BYTES], self._memory, caller)
        self._reuse = reuse if self._training else None  # another task may carry another site's model

    def run(self, caller: Caller, options: Options, meter: Meter) -> None:
        """Calls may still be in flight when this returns; they have nothing more to bring."""
        receiver, first = Receiver(options.codec, meter), not (self._holdings.trained or self._holdings.changing)
        meter.advance(self._manifest.raw_bytes - self._manifest.distinct_bytes, skipped=True)
        while self._missing:
            most_to_come = meter.raw_bytes - meter.done_bytes + _FRAMING_BYTES * len(self._missing)
            while caller.has_room() and (self._unasked or caller.reserved_bytes < most_to_come):
                room = caller.room
                caller.send(Pull(self._wants(room // WANT_BYTES), room, first and caller.limit < _SLOW_LINK), room)
            chunk = expect(caller.receive(), Chunk, "the reply to a pull")
            exhausted = not (self._unasked or caller.in_flight) and chunk.drained
            receiver.feed(chunk.data[0], self)
            if (exhausted and self._missing and not self._unasked) or not (chunk.drained or chunk.data[0]):
                raise PeerError("the stream ended before all its tensors")
        receiver.check_ended()
        if self._reuse:
            self._reuse.finish()
        if self._training:
            self._holdings.trained, self._holdings.evaluated = self._kept, {}
            self._holdings.enter({name: given.terms.era for name, given in self.received().items() if given.terms.era})
            if options.coarse:
                step_all_ahead(self._received, self._memory, self._holdings)
        else:
            self._holdings.evaluated = self._kept
        self._holdings.save()

    @collector.paused()
    def tensors(self) -> list[Any]:
        specs, aliases = self._manifest.specs, self._manifest.aliases
        for index, first in self._manifest.ties.items():
            if index not in aliases:
                self._memory[index][:] = self._memory[first]
        tensors = {index: spec.wrap(self._memory[index]) for index, spec in enumerate(specs) if index not in aliases}
        return [tensors[aliases.get(index, index)] for index in range(len(specs))]

    def received(self) -> dict[str, Received]:
        ties = self._manifest.ties
        return {spec.name: self._received[ties.get(index, index)] for index, spec in enumerate(self._manifest.specs)}

    def begin(self, entry: Entry) -> Target:
        if entry.position not in self._missing or entry.form != self._manifest.specs[entry.position].form:
            raise PeerError("an entry contradicts the manifest, or is of a tensor that was not asked for")
        spec = self._manifest.specs[entry.position]
        held = next((blob for blob in self._held(spec) if blob.digest == entry.base), None)
        base: Readable | None = Unchecked(held.extent) if held else None  # if damaged, it fails the seal
        if self._cached.pop(entry.position, None) == entry.base:
            base = Memory(self._memory[entry.position])
        if entry.base and base is None:
            raise PeerError(f"{spec.key!r} refers to a base that does not exist")
        if entry.method == Method.COPY:
            if not 0 <= entry.ref < entry.position or len(self._memory[entry.ref]) != spec.nbytes:
                raise PeerError(f"{spec.key!r} is said to repeat a tensor that is not like it")
            base = Memory(self._memory[entry.ref])
        worth_keeping = entry.keep or not self._training or spec.name not in self._holdings.changing
        self._keeping = copy = None
        if worth_keeping and spec.nbytes >= MIN_HELD_BYTES:
            if held and entry.method == Method.HELD:
                self._keeping = held.extent
            else:
                self._keeping = copy = self._place(spec)
        return Rebuild(entry, base, self._memory[entry.position], copy)

    def end(self, entry: Entry, seal: bytes, *, matches: bool) -> None:
        index, spec = entry.position, self._manifest.specs[entry.position]
        if not matches:
            self._ask_again(entry, spec)
            return
        self._missing.remove(index)
        blob = Blob(self._keeping, seal) if self._keeping else None
        if blob:
            self._kept[spec.name] = blob
        if self._reuse and _may_last(entry) and spec.name not in self._holdings.changing:
            self._reuse.keep(index, spec.name, self._memory[index])
        start = glimpse(Memory(self._memory[index]), entry.form)
        self._received[index] = Received(index, spec, seal, blob if entry.keep else None, entry.terms, seal, start)

    def _wants(self, most: int) -> list[Any]:
        indices = [self._unasked.popleft() for _ in range(min(most, len(self._unasked)))]
        return [(index, self._digests(index)) for index in indices]

    def _digests(self, index: int) -> list[bytes]:
        if index in self._cached:
            return [self._cached[index]]
        return [blob.digest for blob in self._held(self._manifest.specs[index])]

    def _held(self, spec: Spec) -> list[Blob]:
        blobs = self._holdings.trained.get(spec.name), self._holdings.evaluated.get(spec.name)
        return [blob for blob in blobs if blob and blob.extent.nbytes == spec.nbytes]

    def _place(self, spec: Spec) -> Extent:
        """The copy that this one replaces is written over. Only training may write over what training needs."""
        trained, evaluated = self._holdings.trained.get(spec.name), self._holdings.evaluated.get(spec.name)
        if trained and evaluated and _same_place(trained.extent, evaluated.extent):
            evaluated = None
        old = trained if self._training else evaluated
        return old.extent if old and old.extent.nbytes == spec.nbytes else self._space.take(spec.nbytes)

    def _ask_again(self, entry: Entry, spec: Spec) -> None:
        copy_of_damaged = entry.method == Method.COPY and entry.ref in self._asked_again
        if entry.position in self._asked_again or not (entry.base or copy_of_damaged):
            raise PeerError(
                f"{spec.key!r} arrived unlike the server's digest of it. Does a server "
                "component or filter change the model in place while it is being sent?"
            )
        if entry.base:
            log.warning("the stored copy of %r is damaged, and is fetched again", spec.key)
        self._holdings.trained.pop(spec.name, None)
        self._holdings.evaluated.pop(spec.name, None)
        self._asked_again.add(entry.position)
        self._unasked.append(entry.position)


def _may_last(entry: Entry) -> bool:
    """Whether a tensor is worth a place in the cache, if this site does not train it."""
    return entry.method == Method.FRAMES and not entry.lossy and entry.form.nbytes >= MIN_HELD_BYTES


def _same_place(first: Extent, second: Extent) -> bool:
    return (first.file.name, first.start) == (second.file.name, second.start)
