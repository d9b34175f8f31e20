"""The server's side of one client's upload."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...codecs import codec_for
from ...codecs.base import FLOATS, Bytes, Readable
from ...codecs.differences import MODERATE_BELOW, frame_peak, peak
from ...codecs.zeros import has_mask
from ...errors import PeerError
from ...options import Options
from ...scratch.blobs import Blob, Checked, Extent, Space, Spool
from ...scratch.folder import Folder, Use
from ...scratch.snapshots import Snapshot
from ...tensors.facts import Hash, Zeros
from ...wire.calls import Opening
from ...wire.manifest import Manifest, check_limits
from ...wire.records import NO_REF, Entry, Method, Reason
from ..link.meter import Meter
from ..receiving import Rebuild, Receiver, Target
from .download import Sent
from .results import ALIGNMENT, Packed, Result, Stored, aligned


class Bases(NamedTuple):
    """What a result may build on."""

    sent: Mapping[int, Sent]  # the tensors of its task
    held: Mapping[bytes, Blob]  # the replicas that its client holds


@dataclass
class _Arrival:
    """A tensor on its way in. It is also a `Target`, which passes on to `inner` whatever has to be worked out."""

    stored: Stored
    inner: Target | None = None
    base: Checked | None = None  # if the base could have changed since it was sent
    frames: Any = None  # their hash, for a lossy tensor, whose client cannot know the sum
    expected: bytes | None = None  # the seal, where it is known beforehand
    masked: bool = False

    def put(self, offset: int, length: int, frame: Any) -> None:
        if self.frames:
            self.frames.update(frame)
            self.masked = self.masked or has_mask(frame)
        if self.inner:
            self.inner.put(offset, length, frame)

    def digest(self) -> bytes:
        made = self.inner.digest() if self.inner else b""
        return bytes(self.frames.digest()) if self.frames else made if self.expected is None else self.expected


class _Keeper:
    """Keeps a lossy tensor's frames as they came, once each is known to decode."""

    def __init__(self, entry: Entry, base: Snapshot | None, base_peak: float, space: Space) -> None:
        self._codec = codec_for(entry.codec, entry.form, entry.preamble)
        self._spool = Spool(space, self._codec)
        self._base_peak = base_peak
        self.stored = Stored(entry.form, Packed(self._codec, self._spool, base), 0.0, changed=True)

    def put(self, offset: int, length: int, frame: Any) -> None:
        form = self._codec.form
        largest = self._base_peak + frame_peak(self._codec, offset, frame, length)
        self.stored.peak = max(self.stored.peak, largest) if largest < 4 * MODERATE_BELOW[form.element] else math.inf
        self._spool.append(frame)

    def digest(self) -> bytes:
        return b""


class _Measured:
    """Writes a tensor of floats, and notes its peak while each piece is in the cache."""

    def __init__(self, extent: Extent, stored: Stored) -> None:
        self._extent, self._stored = extent, stored
        stored.peak = 0.0

    def write(self, offset: int, data: Bytes) -> None:
        self._extent.write(offset, data)
        self._stored.peak = max(self._stored.peak, peak(data, self._stored.form.element))


class Intake:
    """With `packed`, a tensor is stored as it came if its base is a snapshot. Otherwise all go dense into one file."""

    def __init__(
        self, opening: Opening, bases: Bases, packed: bool, folder: Folder, options: Options, meter: Meter
    ) -> None:
        check_limits(opening.count, opening.distinct_bytes, options)
        self.opening = opening
        self.meter = meter
        self.unchanged: dict[int, Sent] = {}  # tensors of the task that came back as they were sent
        self.reasons: dict[int, int] = {}
        self.exact: set[int] = set()  # those that came in exact frames
        self._bases = bases
        self._folder = folder
        self._space = Space(folder, Use.RESULT)
        self._file = None if packed else folder.create(opening.distinct_bytes + ALIGNMENT * opening.count, Use.RESULT)
        self._receiver = Receiver(options.codec, meter)
        self._arrival: _Arrival | None = None
        self._places: dict[int, tuple[int, int]] = {}  # the start and size of each tensor that has begun
        self._used_bytes = 0
        self._sealed: dict[int, tuple[Stored, bytes]] = {}
        self._again: set[int] = set()
        self._wrong: list[int] = []
        meter.advance(max(opening.raw_bytes - opening.distinct_bytes, 0), skipped=True)

    def push(self, chunk: Any) -> None:
        self._receiver.feed(chunk, self)

    def verdict(self) -> tuple[list[int], list[int]]:
        """Tensors to send again, as many as any message can name, and the first that is not what it was said to be."""
        self._receiver.check_ended()
        return sorted(self._again)[:2000], self._wrong[:1]

    def take(self, manifest: Manifest) -> Result:
        """The result, if it is the one that was uploaded."""
        if manifest.tag != self.opening.tag:
            raise PeerError("the result arrived without its tensors")
        forms = {index: manifest.specs[index].form for index in manifest.distinct}
        if forms != {index: stored.form for index, (stored, _) in self._sealed.items()}:
            raise PeerError("the result's manifest does not match the tensors that were uploaded")
        stored = [self._sealed[manifest.ties.get(index, index)][0] for index in range(len(manifest.specs))]
        return Result(manifest, stored, self._file, self._folder)

    def begin(self, entry: Entry) -> Target:
        if entry.earlier:
            raise PeerError("a result's tensor has more than one step")
        self._reserve(entry)
        self._sealed.pop(entry.position, None)
        self.unchanged.pop(entry.position, None)
        self._again.discard(entry.position)
        self._arrival = self._copied(entry) if entry.method == Method.COPY else self._built(entry)
        if entry.lossy:
            self._arrival.frames = Hash(entry.pack())
        return self._arrival

    def end(self, entry: Entry, seal: bytes, *, matches: bool) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is None or (arrival.base and not arrival.base.intact()):
            self._again.add(entry.position)
        elif not matches:
            self._wrong.append(entry.position)
        else:
            self._sealed[entry.position] = arrival.stored, seal
            self.reasons[entry.position] = Reason.ZEROS if arrival.masked and not entry.reason else entry.reason
            if entry.method == Method.FRAMES and not entry.lossy:
                self.exact.add(entry.position)
            if entry.method == Method.HELD and entry.ref != NO_REF:
                self.unchanged[entry.position] = self._bases.sent[entry.ref]

    def _reserve(self, entry: Entry) -> None:
        nbytes = entry.form.nbytes
        if entry.position not in self._places:
            self._places[entry.position] = self._used_bytes, nbytes
            self._used_bytes += aligned(nbytes)
        if (
            entry.position >= self.opening.count
            or self._places[entry.position][1] != nbytes
            or self._used_bytes > self.opening.distinct_bytes + ALIGNMENT * self.opening.count
        ):
            raise PeerError("the tensors are more or larger than was announced")

    def _copied(self, entry: Entry) -> _Arrival:
        if entry.ref in self._again:
            return self._without_base(entry)
        first, seal = self._sealed.get(entry.ref, (None, b""))
        if entry.ref in self._wrong:
            return _Arrival(Stored(entry.form, Zeros(), 0.0, False), expected=b"")
        if first is None or first.form != entry.form:
            raise PeerError("a tensor is said to repeat one that is not like it")
        if self._file is None:
            return _Arrival(replace(first), expected=seal)
        arrival = self._dense(entry, first.data)
        arrival.stored.changed, arrival.expected = first.changed, seal
        return arrival

    def _built(self, entry: Entry) -> _Arrival:
        if entry.method == Method.ZERO:
            arrival = self._dense(entry, None) if self._file else _Arrival(Stored(entry.form, Zeros(), 0.0, False))
            arrival.expected = Hash(entry.pack()).digest()
            return arrival
        if (found := self._base(entry)) is None:
            return self._without_base(entry)
        base, digest, base_peak = found
        if self._file is None and (base is None or isinstance(base, Snapshot)):
            if entry.lossy:
                keeper = _Keeper(entry, base, base_peak, self._space)
                return _Arrival(keeper.stored, keeper)
            if base and entry.method == Method.HELD:
                return _Arrival(Stored(entry.form, base, base_peak, False), expected=entry.base)
        checked = Checked(base, digest) if base else None
        arrival = self._dense(entry, checked)
        arrival.base = checked
        if entry.method == Method.HELD:
            # The client may hold a replica. Unchanged means the exact tensor, so the error of the way down stays out.
            arrival.expected = entry.base
        return arrival

    def _base(self, entry: Entry) -> tuple[Readable | None, bytes, float] | None:
        """The base's bytes, their digest and their peak. None if the server no longer has it."""
        if entry.ref != NO_REF:
            sent = self._bases.sent.get(entry.ref)
            if sent is None or sent.source.form != entry.form or sent.given != entry.base:
                raise PeerError("a tensor refers to a base that the task does not have")
            return sent.source.data, sent.source.facts.digest, sent.source.facts.peak
        if not entry.base:
            return None, b"", 0.0
        blob = self._bases.held.get(entry.base)
        return (blob.extent, blob.digest, math.inf) if blob and blob.extent.nbytes == entry.form.nbytes else None

    def _without_base(self, entry: Entry) -> _Arrival:
        """Its frames are passed over, and the client is asked to send it again."""
        return _Arrival(Stored(entry.form, Zeros(), 0.0, False), base=Checked(Zeros(), b""))

    def _dense(self, entry: Entry, base: Readable | None) -> _Arrival:
        start, nbytes = self._places[entry.position]
        extent = Extent(self._file, start, nbytes) if self._file else self._space.take(nbytes)
        stored = Stored(entry.form, extent, math.inf, entry.method == Method.FRAMES)
        measured = self._file is None and entry.form.element in FLOATS
        return _Arrival(stored, Rebuild(entry, base, None, _Measured(extent, stored) if measured else extent))
