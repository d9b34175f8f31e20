"""The server's side of one site's upload."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...codecs import RAW, codec_for
from ...codecs.base import FLOATS, Bytes, Form, Readable
from ...codecs.differences import MODERATE_BELOW, as_base, can_be_base, frame_peak, peak
from ...codecs.zeros import has_mask
from ...errors import PeerError
from ...options import Options
from ...scratch.blobs import ALIGNMENT, Checked, Extent, Space, Spool, aligned
from ...scratch.folder import Folder
from ...scratch.snapshots import Snapshot
from ...system.workers import workers
from ...tensors.facts import Digest, Zeros
from ...wire.calls import Opening, Outline
from ...wire.manifest import Manifest, check_limits, parse_rows
from ...wire.message import decode
from ...wire.records import NO_REF, Entry, Method, entry_checksum
from ..link.meter import Meter
from ..receiving import Rebuild, Receiver, Sink
from .arrivals import Announced, Arrivals, Incoming
from .download import Sent
from .results import Packed, Result, Stored

# A verdict that names this many tensors still fits the smallest message.
_MOST_NAMED = 2000


class Bases(NamedTuple):
    """What a result may build on."""

    sent: Mapping[int, Sent]  # the tensors of the result's task
    held: Mapping[bytes, Extent | Snapshot]  # the replicas that the client holds, by their digests


@dataclass
class _Arrival:
    """A tensor on its way in."""

    stored: Stored
    put: Callable[[int, int, Any], None] = lambda *_: None
    expected: Callable[[], bytes] = lambda: b""  # returns the right checksum, after the last piece
    base: Checked | None = None  # set if the base could have changed since it was sent
    lost_base: bool = False  # the frames are passed over, and the site is asked to send the tensor again
    peaks: list[float] | None = None  # each piece's largest magnitude, if those are noted


class _Arriving:
    """The `Sink` of an arrival."""

    def __init__(self, entry: Entry, arrival: _Arrival, end: Callable[[bool, bool, bytes], None]) -> None:
        self._entry, self._arrival, self._end = entry, arrival, end
        self._frames = Digest(entry.form) if entry.plan.lossy else None  # a site cannot know the server's sum
        self._masked = False

    def put(self, offset: int, length: int, frame: Any) -> None:
        if self._frames:
            self._frames.add(offset, frame)
            if has_mask(frame):
                self._masked = True
        self._arrival.put(offset, length, frame)

    def end(self, checksum: bytes) -> None:
        expected = entry_checksum(self._entry, self._frames.value()) if self._frames else self._arrival.expected()
        self._end(checksum == expected, self._masked, checksum)


class _Measured(NamedTuple):
    """Notes the peak of each piece of floats while it is in the CPU's cache, and writes it to `extent`, if any."""

    extent: Extent | None
    element: str
    peaks: list[float]

    def write(self, offset: int, data: Bytes) -> None:
        if self.extent:
            self.extent.write(offset, data)
        self.peaks.append(peak(data, self.element))


def _kept_lossy(entry: Entry, base: Snapshot | None, base_peak: float, space: Space) -> _Arrival:
    """Keeps a lossy tensor's frames as they came, once each is known to decode."""
    form, peaks = entry.form, []
    codec, spool = codec_for(entry.plan.codec, form, entry.preamble), Spool(space, form)

    def put(offset: int, length: int, frame: Any) -> None:
        largest = base_peak + frame_peak(codec, offset, frame, length)
        peaks.append(largest if largest < 4 * MODERATE_BELOW[form.element] else math.inf)
        spool[form.piece_number(offset)] = frame

    return _Arrival(Stored(form, Packed(codec, spool, base), 0.0, changed=True), put, peaks=peaks)


def _kept_exact(entry: Entry, base: Snapshot | None, digest: bytes, space: Space) -> _Arrival:
    """Keeps an exact tensor's frames as they came. Each is decoded once, for the checksum."""
    form, peaks = entry.form, list[float]()
    checked, spool = Checked(base, digest, form) if base else None, Spool(space, form)
    rebuild = Rebuild(entry, checked, _Measured(None, form.element, peaks))

    def put(offset: int, length: int, frame: Any) -> None:
        rebuild.put(offset, length, frame)
        spool[form.piece_number(offset)] = frame

    stored = Stored(form, Packed(codec_for(entry.plan.codec, form, entry.preamble), spool, base), 0.0, changed=True)
    return _Arrival(stored, put, rebuild.digest.value, checked, peaks=peaks)


class ReceivedUpload:
    """Receives one site's result, and stores its tensors.

    With `packed`, a tensor is stored as it came if its base is a snapshot. Otherwise all go dense into one file.
    """

    def __init__(
        self, opening: Opening, bases: Bases, packed: bool, folder: Folder, options: Options, meter: Meter
    ) -> None:
        check_limits(opening.count, max(opening.raw_bytes, opening.distinct_bytes), options)
        # Whatever the task has no base for takes its full size, even in a packed result.
        folder.check_room(
            opening.distinct_bytes - sum(sent.source.form.nbytes for sent in bases.sent.values()) if packed else 0
        )
        self.opening = opening
        self.meter = meter
        self.unchanged: dict[int, Sent] = {}  # tensors of the task that came back as they were sent
        self.reasons: dict[int, int] = {}
        self.exact: set[int] = set()  # the tensors that came in exact frames
        self._bases = bases
        self._folder = folder
        self._space = Space(folder)
        self._file = None if packed else folder.create(opening.distinct_bytes + ALIGNMENT * opening.count)
        self._receiver = Receiver(options.codec, meter, workers(options.threads))
        self._places: dict[int, tuple[int, int]] = {}  # the start and size of each tensor that has begun
        self._used_bytes = 0
        self._whole: dict[int, tuple[Stored, bytes]] = {}
        self._again: set[int] = set()
        self._wrong: list[int] = []
        self._options = options
        self._outline = bytearray()
        self._arrivals: tuple[Arrivals, str] | None = None  # where the result is reported as it comes, and its site
        self._unreported: list[tuple[Entry, _Arrival]] = []
        meter.advance(max(opening.raw_bytes - opening.distinct_bytes, 0), skipped=True)

    def report_to(self, arrivals: Arrivals, site: str) -> None:
        if self.opening.outline_bytes:
            self._arrivals = arrivals, site
        else:
            arrivals.halt(f"the result of {site} is not a model whose tensors can be averaged as they are")

    def push(self, chunk: Any) -> None:
        """Stores what a chunk brings. No chunk is kept, so the server's memory does not grow with the sites."""
        if len(self._outline) < self.opening.outline_bytes:
            self._take_outline(chunk)
            return
        try:
            with workers(self._options.threads).turns:
                self._receiver.feed(chunk, self._begin)
                self._receiver.flush()
        finally:
            self._receiver.close()
        self._report()

    def verdict(self) -> tuple[list[int], list[int]]:
        """Returns the tensors to send again, as many as any message can name, and the first with a wrong checksum."""
        self._receiver.check_ended()
        return sorted(self._again)[:_MOST_NAMED], self._wrong[:1]

    def take(self, manifest: Manifest) -> Result:
        """Returns the result. Raises `PeerError` unless `manifest` describes the tensors that were uploaded."""
        if manifest.tag != self.opening.tag:
            raise PeerError("the result arrived without its tensors")
        forms = {index: manifest.specs[index].form for index in manifest.distinct}
        if forms != {index: stored.form for index, (stored, _) in self._whole.items()}:
            raise PeerError("the result's manifest does not match the tensors that were uploaded")
        stored = [self._whole[manifest.ties.get(index, index)][0] for index in range(len(manifest.specs))]
        return Result(manifest, stored, self._file, self._folder)

    def _take_outline(self, chunk: Any) -> None:
        self._outline += chunk
        if len(self._outline) >= self.opening.outline_bytes and self._arrivals:
            (arrivals, site), outline = self._arrivals, decode(self._outline, Outline, "a result's outline")
            arrivals.announce(site, Announced(outline, *parse_rows(outline.tensors, self._options), {}))

    def _report(self) -> None:
        """Tells the fold what the last chunk has brought. Only a tensor whose peaks are noted counts before its end."""
        if not self._arrivals:
            return
        (arrivals, site), tensors = self._arrivals, {}
        if self._again or self._wrong:
            arrivals.halt(f"a tensor from {site} did not arrive right")
        for entry, arrival in self._unreported:
            whole, peaks = entry.position in self._whole, arrival.peaks or []
            largest = arrival.stored.peak if whole else max(peaks, default=math.inf)
            tensors[entry.position] = Incoming(entry.plan, arrival.stored, len(peaks), largest, whole)
        self._unreported = [each for each in self._unreported[-1:] if each[0].position not in self._whole]
        arrivals.add(site, tensors)

    def _begin(self, entry: Entry) -> Sink:
        if entry.earlier:
            raise PeerError("a result's tensor has more than one step")
        if self._arrivals and entry.position in self._places:
            self._arrivals[0].halt(f"{self._arrivals[1]} sent a tensor a second time")
        self._reserve(entry)
        self._whole.pop(entry.position, None)
        self.unchanged.pop(entry.position, None)
        self._again.discard(entry.position)
        arrival = self._copied(entry) if entry.plan.method == Method.COPY else self._built(entry)
        if self._arrivals:
            self._unreported.append((entry, arrival))
        return _Arriving(entry, arrival, partial(self._end, entry, arrival))

    def _end(self, entry: Entry, arrival: _Arrival, matches: bool, masked: bool, checksum: bytes) -> None:
        index, plan = entry.position, entry.plan
        if arrival.lost_base or (arrival.base and not arrival.base.intact()):
            self._again.add(index)
        elif not matches:
            self._wrong.append(index)
        else:
            if arrival.peaks is not None:
                arrival.stored.peak = max(arrival.peaks, default=0.0)
            self._whole[index] = arrival.stored, checksum
            self.reasons[index] = plan.final_reason(masked)
            if plan.method == Method.FRAMES and not plan.lossy:
                self.exact.add(index)
            if plan.method == Method.HELD and plan.ref != NO_REF:
                self.unchanged[index] = self._bases.sent[plan.ref]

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
        if entry.plan.ref in self._again:
            return self._without_base(entry)
        first, checksum = self._whole.get(entry.plan.ref, (None, b""))
        if entry.plan.ref in self._wrong:
            return _Arrival(Stored(entry.form, Zeros(), 0.0, False))
        if first is None or first.form != entry.form:
            raise PeerError("a tensor is said to repeat one that is not like it")
        if self._file is None:
            return _Arrival(replace(first), expected=lambda: checksum)
        arrival = self._dense(entry, first.data)
        arrival.stored.changed, arrival.expected = first.changed, lambda: checksum
        return arrival

    def _built(self, entry: Entry) -> _Arrival:
        if entry.plan.method == Method.ZERO:
            arrival = self._dense(entry, None) if self._file else _Arrival(Stored(entry.form, Zeros(), 0.0, False))
            arrival.expected = partial(entry_checksum, entry)
            return arrival
        if (found := self._base(entry)) is None:
            return self._without_base(entry)
        base, form, digest, base_peak = found
        if self._file is None and (base is None or isinstance(base, Snapshot)) and form == entry.form:
            if entry.plan.lossy:
                return _kept_lossy(entry, base, base_peak, self._space)
            if base and entry.plan.method == Method.HELD:
                return _Arrival(Stored(entry.form, base, base_peak, False), expected=lambda: entry.plan.base)
            if entry.plan.method == Method.FRAMES and entry.plan.codec != RAW and form.element in FLOATS:
                return _kept_exact(entry, base, digest, self._space)
        checked = Checked(base, digest, form) if base else None
        arrival = self._dense(entry, checked and as_base(checked, form, entry.form))
        arrival.base = checked
        if entry.plan.method == Method.HELD:
            # The client may hold a replica. Unchanged means the exact tensor, so the error of the way down stays out.
            arrival.expected = lambda: entry.plan.base
        return arrival

    def _base(self, entry: Entry) -> tuple[Readable | None, Form, bytes, float] | None:
        """Returns the base's bytes, form, digest and peak, or None if the server no longer has the base."""
        if entry.plan.ref != NO_REF:
            sent = self._bases.sent.get(entry.plan.ref)
            if sent is None or not can_be_base(sent.source.form, entry.form) or sent.given != entry.plan.base:
                raise PeerError("a tensor refers to a base that the task does not have")
            return sent.source.data, sent.source.form, sent.source.facts.digest, sent.source.facts.peak
        if not entry.plan.base:
            return None, entry.form, b"", 0.0
        held = self._bases.held.get(entry.plan.base)
        return (held, entry.form, entry.plan.base, math.inf) if held and held.nbytes == entry.form.nbytes else None

    def _without_base(self, entry: Entry) -> _Arrival:
        return _Arrival(Stored(entry.form, Zeros(), 0.0, False), lost_base=True)

    def _dense(self, entry: Entry, base: Readable | None) -> _Arrival:
        start, nbytes = self._places[entry.position]
        extent = Extent(self._file, start, nbytes) if self._file else self._space.take(nbytes)
        stored = Stored(entry.form, extent, math.inf, entry.plan.method == Method.FRAMES)
        peaks: list[float] | None = [] if self._file is None and entry.form.element in FLOATS else None
        rebuild = Rebuild(entry, base, extent if peaks is None else _Measured(extent, entry.form.element, peaks))
        return _Arrival(stored, rebuild.put, rebuild.digest.value, peaks=peaks)
