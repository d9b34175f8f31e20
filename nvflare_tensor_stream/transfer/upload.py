"""A client pushes a result's tensors."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codecs.differences import DifferenceCodec, Loss, lossy_tensors
from ..errors import PayloadError, PeerError
from ..options import Options
from ..store.blobs import Blob, BlobWriter, Checked, Spool, store_blob
from ..store.holdings import Holdings
from ..transport.channel import Channel
from ..transport.meter import Meter
from ..transport.pipeline import Pipeline
from ..wire.manifest import Manifest
from ..wire.message import Message, expect
from ..wire.plan import (
    DIGEST_BYTES,
    FLOATS,
    MIN_HELD_BYTES,
    NO_REF,
    Digest,
    Entry,
    Method,
    element_of,
    inspect,
    pages,
    spans,
)
from ..wire.tensors import Spec, TensorBytes
from .download import Received
from .outgoing import Frames, Outgoing, spool_planes

log = logging.getLogger(__name__)

WEIGHTS, DIFFERENCES = "WEIGHTS", "WEIGHT_DIFF"


@dataclass
class _Choice:
    entry: Entry
    frames: Frames = None
    unchanged: bool = False
    residual: Blob | None = None
    loss: Loss | None = None


class Upload:
    """`content` is WEIGHTS or DIFFERENCES for a model that may be quantised, and None for anything else."""

    def __init__(
        self,
        manifest: Manifest,
        sources: Sequence[TensorBytes],
        content: str | None,
        received: Mapping[str, Received],
        training: bool,
        holdings: Holdings,
        channel: Channel,
        options: Options,
        meter: Meter,
    ) -> None:
        self._manifest = manifest
        self._sources = sources
        self._differences = content == DIFFERENCES
        self._lossy = lossy_tensors(manifest, options) if training and content else set()
        self._received = received
        self._training = training
        self._holdings = holdings
        self._channel = channel
        self._options = options
        self._meter = meter
        self._outgoing = Outgoing(options)
        self._piece_bytes = self._outgoing.pieces.piece_bytes
        self._choices: list[_Choice] = []
        self._seen: dict[Hashable, int] = {}

    def run(self) -> None:
        manifest = self._manifest
        self._channel.call("begin", manifest.tag, len(manifest.specs), manifest.distinct_bytes, manifest.raw_bytes)
        with Pipeline(self._channel, self._options, self._push) as pipeline:
            for page in pages(manifest.specs, self._options.chunk_bytes):
                # The server declines a page if its copy of a base has changed since it sent the task.
                if not (self._declare(page, use_bases=True) or self._declare(page, use_bases=False)):
                    raise PeerError("the server declined tensors that need no base")
                pieces = []
                for choice in self._choices[page.start :]:
                    pieces += self._outgoing.add(choice.entry, choice.frames)
                    if not choice.entry.method.has_pieces:
                        self._meter.advance(choice.entry.nbytes, skipped=True)
                pipeline.add(pieces)
            pipeline.drain()
        if wrong := expect(self._channel.call("verify"), list, "the server's verdict"):
            key = next((spec.key for index, spec in enumerate(manifest.specs) if index == wrong[0]), "a tensor")
            raise PayloadError(f"{key!r} changed while it was being sent; do not change a result after returning it")
        if self._training:
            self._remember()

    def _declare(self, page: range, *, use_bases: bool) -> bool:
        del self._choices[page.start :]
        if not use_bases:
            self._seen = {key: index for key, index in self._seen.items() if index < page.start}
        for index in page:
            self._channel.touch()
            self._channel.check()
            self._choices.append(self._choose(index, use_bases))
        rows = [choice.entry.pack() for choice in self._choices[page.start :]]
        return expect(self._channel.call("declare", page.start, rows), bool, "the server's answer")

    def _choose(self, index: int, use_bases: bool) -> _Choice:
        source, spec = self._sources[index], self._manifest.specs[index]
        element = element_of(spec)
        if index in self._manifest.ties:
            return self._repeat(Method.TIED, self._manifest.ties[index])
        facts = inspect(source, self._piece_bytes, element if index in self._lossy else None)
        entry = Entry(Method.RAW, element, spec.nbytes, facts.digest)
        if spec.nbytes < MIN_HELD_BYTES:
            return _Choice(entry, source)
        sent = self._received.get(spec.name) if use_bases else None
        if sent and (sent.spec.layout != spec.layout or self._differences):
            sent = None
        if sent and sent.digest == facts.digest:
            return _Choice(replace(entry, method=Method.HELD, ref=sent.index), unchanged=True)
        kept = self._holdings.trained.get(spec.name) if use_bases and not self._training else None
        if kept and kept.digest == facts.digest:
            return _Choice(replace(entry, method=Method.HELD))
        if facts.zero:
            return _Choice(replace(entry, method=Method.ZERO), unchanged=self._differences)

        base = self._base(sent) if facts.quantisable or self._options.codec == "zstd" else None
        quantise = facts.quantisable and (self._differences or base is not None)
        residual = self._residual(spec) if quantise else None
        same = (facts.digest, element, quantise and (base and base.digest, residual and residual.digest))
        if (first := self._seen.setdefault(same, index)) != index:
            return self._repeat(Method.COPY, first)
        entry = replace(entry, ref=sent.index if sent and base else NO_REF)
        if quantise:
            choice = self._quantise(entry, source, base, residual)
        elif self._options.codec == "zstd":
            spool = spool_planes(self._holdings.folder, source, element, base, self._piece_bytes)
            choice = _Choice(replace(entry, method=Method.ZSTD), spool)
        else:
            return _Choice(entry, source)
        for what, used, shelf in (
            ("copy", base, self._holdings.trained),
            ("residual", residual, self._holdings.residuals),
        ):
            if used and not used.intact():
                log.warning("the stored %s of %r is damaged, so the result is sent without it", what, spec.key)
                del shelf[spec.name], self._seen[same]
                return self._choose(index, use_bases)
        return choice

    def _repeat(self, method: Method, first: int) -> _Choice:
        choice = self._choices[first]
        entry = replace(choice.entry, method=method, ref=first, digest=bytes(DIGEST_BYTES))
        return _Choice(entry, unchanged=choice.unchanged, residual=choice.residual)

    def _base(self, sent: Received | None) -> Checked | None:
        blob = self._holdings.trained.get(sent.spec.name) if sent and sent.replica else None
        return Checked(blob, self._piece_bytes) if sent and blob and blob.digest == sent.digest else None

    def _residual(self, spec: Spec) -> Checked | None:
        blob = self._holdings.residuals.get(spec.name)
        if blob is None or blob.nbytes != 4 * spec.count:
            return None
        return Checked(blob, 4 // spec.itemsize * self._piece_bytes)

    def _quantise(self, entry: Entry, source: TensorBytes, base: Checked | None, residual: Checked | None) -> _Choice:
        codec, folder, loss = DifferenceCodec(self._options.codec), self._holdings.folder, Loss()
        pieces = list(spans(entry.nbytes, self._piece_bytes))
        spool = Spool(folder, sum(codec.bound(length, entry.element) for _, length in pieces))
        digest = Digest(entry.nbytes, self._piece_bytes)
        wider = 4 // FLOATS[entry.element]  # residuals are fp32
        lost = BlobWriter(folder, wider * entry.nbytes, wider * self._piece_bytes, temporary=False)
        for offset, length in pieces:
            carried = residual.read(wider * offset, wider * length) if residual else None
            left = np.empty(wider * length, np.uint8) if carried is None else carried
            old = base.read(offset, length) if base else None
            frame, piece_loss = codec.encode(
                source.read(offset, length), entry.element, old, carried, residual_out=left
            )
            spool.append(frame)
            digest.add(offset, frame)
            lost.write(wider * offset, left)
            loss.add(piece_loss)
        return _Choice(replace(entry, method=Method.MX, digest=digest.value()), spool, residual=lost.close(), loss=loss)

    def _push(self, first: int, count: int) -> None:
        frames, raw_bytes = self._outgoing.read(first, count)
        self._channel.ask(Message({"first": first}, frames))
        self._meter.advance(raw_bytes)

    def _remember(self) -> None:
        """Stages the residuals, and keeps on disk only the tensors that can save bytes in the next round."""
        holdings, loss = self._holdings, Loss()
        holdings.staged, holdings.staged_for = dict(holdings.residuals), self._manifest.tag
        holdings.changing = set()
        for source, choice in zip(self._sources, self._choices, strict=True):
            name, sent = source.spec.name, self._received.get(source.spec.name)
            loss.add(choice.loss or Loss())
            if choice.residual:
                holdings.staged[name] = choice.residual
            elif not choice.unchanged:
                holdings.staged.pop(name, None)
            if not choice.unchanged:
                holdings.changing.add(name)
                if not (sent and sent.replica):
                    holdings.trained.pop(name, None)
            elif choice.entry.method == Method.HELD and name not in holdings.trained:
                holdings.trained[name] = store_blob(holdings.folder, source, self._piece_bytes, temporary=False)
        holdings.staged = {
            name: blob for name, blob in holdings.staged.items() if name in self._received or name in holdings.changing
        }
        self._meter.error = loss.relative
        holdings.save()
