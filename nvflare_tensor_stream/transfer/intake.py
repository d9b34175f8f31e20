"""The server's side of one client's upload. The tensors go to one file, and reach the workflow as views of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import PeerError
from ..options import Options
from ..store.blobs import has_digest
from ..store.folder import DiskFile, Folder, MappedFile
from ..transport.meter import Meter
from ..wire.manifest import Manifest, check_limits
from ..wire.message import expect
from ..wire.plan import NO_REF, Entry, Method
from ..wire.tensors import Bytes
from .assembly import Assembly
from .offer import Sent

ALIGNMENT = 64


@dataclass(frozen=True)
class Region:
    file: DiskFile
    start: int
    nbytes: int

    def read(self, offset: int, length: int) -> Bytes:
        return self.file.read(self.start + offset, length)

    def write(self, offset: int, data: Bytes) -> None:
        self.file.write(self.start + offset, data)


class Intake:
    def __init__(
        self,
        tag: str,
        count: int,
        nbytes: int,
        sent: list[Sent],
        held: Mapping[bytes, Sent],
        folder: Folder,
        options: Options,
        meter: Meter,
    ) -> None:
        """A base is one of the task's tensors, `sent`, or else one of the replicas that this client holds."""
        check_limits(count, nbytes, options)
        self.tag = tag
        self.nbytes = nbytes
        self.meter = meter
        self.assembly = Assembly(options, meter)
        self.entries = self.assembly.pieces.entries
        self._count = count
        self._sent = sent
        self._held = held
        self._options = options
        self._file = folder.create(nbytes + ALIGNMENT * count)
        self._regions: list[Region] = []
        self._used = 0
        self._verified = False

    def declare(self, first: Any, rows: Any, check: Callable[[], None]) -> bool:
        """Takes the next page of the plan whole, or declines it if a base is no longer what was sent."""
        if first != len(self.entries) or first + len(expect(rows, list, "a page")) > self._count:
            raise PeerError("a page of the plan came out of order, or has more tensors than were announced")
        entries = [Entry.parse(row) for row in rows]
        bases = [self._base(entry) for entry in entries]
        if any(entry.method == Method.HELD and not base for entry, base in zip(entries, bases, strict=True)):
            return False
        for sent in {id(base): base for base in bases if base}.values():
            check()
            if not has_digest(sent.source, sent.facts.digest, self.assembly.pieces.piece_bytes):
                return False
        for entry, base in zip(entries, bases, strict=True):
            check()
            if base and entry.method == Method.HELD:
                # The client may hold a replica. Unchanged means the exact tensor, so downlink error stays out.
                entry = replace(entry, digest=base.facts.digest)
            region = None if entry.method == Method.TIED else self._allocate(entry.nbytes)
            self.assembly.add(entry, region, base.source if base else None)
            self._regions.append(region or self._regions[entry.ref])
        return True

    def verify(self) -> list[int]:
        if len(self.entries) != self._count or self._verified:
            raise PeerError("the upload was declared complete twice, or before all its tensors")
        wrong = self.assembly.finish()
        self._verified = not wrong
        return wrong[:1]

    def take(self, manifest: Manifest) -> dict[Any, Any]:
        """The result, if it is the one that was uploaded."""
        if not self._verified or manifest.tag != self.tag:
            raise PeerError("the result arrived without its tensors")
        if [spec.nbytes for spec in manifest.specs] != [entry.nbytes for entry in self.entries]:
            raise PeerError("the result's manifest does not match the tensors that were uploaded")
        data = MappedFile(self._file).view()
        views = (data[region.start : region.start + region.nbytes] for region in self._regions)
        return manifest.join([spec.wrap(view) for spec, view in zip(manifest.specs, views, strict=True)])

    def _base(self, entry: Entry) -> Sent | None:
        if entry.method == Method.HELD and entry.ref == NO_REF:
            return self._held.get(entry.digest)
        if entry.method in (Method.COPY, Method.TIED) or entry.ref == NO_REF:
            return None
        if entry.ref >= len(self._sent):
            raise PeerError("a tensor refers to a base that the task does not have")
        return self._sent[entry.ref]

    def _allocate(self, nbytes: int) -> Region:
        if self._used + nbytes > self._file.nbytes:
            raise PeerError("the tensors are larger than was announced")
        region = Region(self._file, self._used, nbytes)
        self._used += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return region
