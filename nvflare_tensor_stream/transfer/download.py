"""A client pulls a task's tensors."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import psutil

from ..errors import PeerError, TensorStreamError
from ..options import Options
from ..store.blobs import Blob
from ..store.buffers import Buffers
from ..store.folder import DiskFile
from ..store.holdings import Holdings
from ..transport.channel import Channel
from ..transport.meter import Meter
from ..transport.pipeline import Pipeline
from ..units import size
from ..wire.manifest import Manifest
from ..wire.message import Message, expect
from ..wire.plan import MIN_HELD_BYTES, Entry, Method, element_of, pages
from ..wire.tensors import Bytes, Spec
from .assembly import Assembly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Received:
    """A tensor of the task, as a base for the result."""

    index: int
    spec: Spec
    digest: bytes
    replica: bool


class _Memory:
    """A tensor being received. The trainer will change it in place, so a copy that is to be kept goes to disk now."""

    def __init__(self, data: Bytes, copy: DiskFile | None) -> None:
        self.nbytes = len(data)
        self.data = data
        self._copy = copy

    def read(self, offset: int, length: int) -> Bytes:
        return self.data[offset : offset + length]

    def write(self, offset: int, data: Bytes) -> None:
        self.data[offset : offset + len(data)] = data
        if self._copy:
            self._copy.write(offset, data)


class Download:
    def __init__(
        self, manifest: Manifest, training: bool, holdings: Holdings, channel: Channel, options: Options, meter: Meter
    ) -> None:
        self.received: dict[str, Received] = {}
        self._manifest = manifest
        self._training = training
        self._holdings = holdings
        self._channel = channel
        self._options = options
        self._assembly = Assembly(options, meter)
        self._buffers: list[_Memory] = []
        self._blobs: dict[bytes, Blob] = {}  # checked, or being written by this transfer
        self._kept: dict[str, Blob] = {}

    def run(self, buffers: Buffers) -> dict[Any, Any]:
        manifest, holdings = self._manifest, self._holdings
        if manifest.distinct_bytes > (most := psutil.virtual_memory().total + psutil.swap_memory().total):
            raise TensorStreamError(
                f"the task's tensors take {size(manifest.distinct_bytes)}; this site has {size(most)}"
            )
        memory = buffers.take([0 if i in manifest.ties else spec.nbytes for i, spec in enumerate(manifest.specs)])
        with Pipeline(self._channel, self._options, self._fetch) as pipeline:
            for page in pages(manifest.specs, self._options.chunk_bytes):
                held = [self._held(manifest.specs[index]) for index in page]
                rows = self._channel.call("plan", page.start, [[blob.digest for blob in blobs] for blobs in held])
                if len(expect(rows, list, "the plan")) != len(page):
                    raise PeerError("the plan does not cover the tensors that it was asked for")
                pieces = []
                for index, row, blobs in zip(page, rows, held, strict=True):
                    pieces += self._add(index, Entry.parse(row), blobs, memory[index])
                pipeline.add(pieces)
            pipeline.drain()
        if wrong := self._assembly.finish():
            raise PeerError(
                f"{manifest.specs[wrong[0]].key!r} arrived unlike the server's digest of it. Does a server "
                "component or filter change the model in place while it is being sent?"
            )
        if self._training:
            holdings.trained, holdings.evaluated = self._kept, {}
        else:
            holdings.evaluated = self._kept
        holdings.save()
        return manifest.join([spec.wrap(b.data) for spec, b in zip(manifest.specs, self._buffers, strict=True)])

    def _held(self, spec: Spec) -> list[Blob]:
        """What this site has under that name, and can vouch for."""
        held = []
        for shelf in (self._holdings.trained, self._holdings.evaluated):
            if not (blob := shelf.get(spec.name)) or blob.nbytes != spec.nbytes:
                continue
            if blob.intact(self._assembly.pieces.piece_bytes):
                held.append(blob)
            else:
                log.warning("the stored copy of %r is damaged, and is fetched again", spec.key)
                del shelf[spec.name]
        return held

    def _add(self, index: int, entry: Entry, held: list[Blob], data: Bytes) -> list[tuple[int, int]]:
        spec, tie = self._manifest.specs[index], self._manifest.ties.get(index)
        if (entry.nbytes, entry.element) != (spec.nbytes, element_of(spec)) or tie != (
            entry.ref if entry.method == Method.TIED else None
        ):
            raise PeerError(f"the plan for {spec.key!r} contradicts the manifest")
        self.received[spec.name] = Received(index, spec, entry.digest, entry.replica)
        base = held[entry.ref] if entry.method < Method.ZERO and 0 <= entry.ref < len(held) else None
        if base:
            self._blobs[base.digest] = base
        copy = None
        worth_keeping = entry.replica or not self._training or spec.name not in self._holdings.changing
        if worth_keeping and spec.nbytes >= MIN_HELD_BYTES:
            if entry.digest not in self._blobs and tie is None:
                copy = self._holdings.folder.create(spec.nbytes, temporary=False)
                self._blobs[entry.digest] = Blob(copy, entry.digest)
            if entry.digest in self._blobs:
                self._kept[spec.name] = self._blobs[entry.digest]
        self._buffers.append(_Memory(data, copy) if tie is None else self._buffers[tie])
        return self._assembly.add(entry, self._buffers[-1] if tie is None else None, base)

    def _fetch(self, first: int, count: int) -> None:
        frames = self._channel.ask(Message({"first": first, "count": count})).frames
        if len(frames) != count:
            raise PeerError(f"a chunk has {len(frames)} pieces instead of {count}")
        self._assembly.accept(first, frames)
