"""The receiving half of a transfer, in either direction: pieces in any order, whole tensors or an error."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..codecs import Codec, codec_for
from ..errors import PeerError, Retry
from ..options import Options
from ..transport.meter import Meter
from ..wire.plan import NO_REF, Digest, Entry, Method, Pieces, Zeros, piece_size, spans
from ..wire.tensors import Bytes, Readable

_MISSING, _WRITING, _DONE = 0, 1, 2


class Sink(Readable, Protocol):
    def write(self, offset: int, data: Bytes) -> None: ...


@dataclass
class _Target:
    sink: Sink
    base: Readable | None
    codec: Codec
    digest: Digest
    hashes_frames: bool


class Assembly:
    def __init__(self, options: Options, meter: Meter) -> None:
        self.pieces = Pieces(piece_size(options.chunk_bytes))
        self._codec = options.codec
        self._meter = meter
        self._targets: list[_Target] = []
        self._states = bytearray()
        self._lock = threading.Lock()

    def add(self, entry: Entry, sink: Sink | None, base: Readable | None) -> list[tuple[int, int]]:
        """Makes ready for the next tensor. Returns its pieces, each with the most bytes that its frame takes."""
        if entry.method in (Method.COPY, Method.TIED):
            if not 0 <= entry.ref < len(self._targets) or self.pieces.entries[entry.ref].nbytes != entry.nbytes:
                raise PeerError("a tensor is said to repeat one that is not like it")
            base = self._targets[entry.ref].sink
        elif entry.method == Method.ZERO:
            base = Zeros(entry.nbytes)
        elif base is None and (entry.method == Method.HELD or entry.ref != NO_REF):
            raise PeerError("a tensor refers to a base that does not exist")
        if base is not None and base.nbytes != entry.nbytes:
            raise PeerError("a tensor refers to a base of another size")
        # On the way up the client cannot know the sum: the server adds the difference to its own, exact model.
        hashes_frames = entry.method == Method.MX and self._meter.direction == "up"
        target = _Target(
            sink or self._targets[entry.ref].sink,
            base,
            codec_for(entry.method, self._codec),
            Digest(entry.nbytes if sink else 0, self.pieces.piece_bytes),
            hashes_frames,
        )
        with self._lock:
            self._targets.append(target)
            pieces = self.pieces.add(entry)
            self._states.extend(bytes(len(pieces)))
        if entry.method in (Method.HELD, Method.ZERO):
            self._copy_base(target)
        if not entry.method.has_pieces:
            self._meter.advance(entry.nbytes, skipped=True)
        return [(piece, target.codec.bound(self.pieces.locate(piece)[2], entry.element)) for piece in pieces]

    def accept(self, first: int, frames: Sequence[Any]) -> None:
        """Takes a run of pieces. Each is written once, so a finished tensor never changes."""
        for piece, frame in enumerate(frames, first):
            with self._lock:
                index, offset, length = self.pieces.locate(piece)
                if self._states[piece] == _DONE:
                    continue
                if self._states[piece] == _WRITING:
                    raise Retry("the same piece is still being written")
                self._states[piece] = _WRITING
            state = _MISSING
            try:
                target = self._targets[index]
                base = target.base.read(offset, length) if target.base else None
                data = target.codec.decode(frame, length, self.pieces.entries[index].element, base)
                target.digest.add(offset, frame if target.hashes_frames else data)
                target.sink.write(offset, data)
                state = _DONE
            finally:
                self._states[piece] = state
            self._meter.advance(length)

    def finish(self) -> list[int]:
        """Fills in the repeated tensors. Returns the tensors that are not what the sender described."""
        if missing := len(self._states) - self._states.count(_DONE):
            raise PeerError(f"the transfer was declared complete with {missing} pieces missing")
        wrong = []
        for index, (entry, target) in enumerate(zip(self.pieces.entries, self._targets, strict=True)):
            if entry.method == Method.COPY:
                self._copy_base(target)
            elif entry.method != Method.TIED and target.digest.value() != entry.digest:
                wrong.append(index)
        return wrong

    def _copy_base(self, target: _Target) -> None:
        assert target.base is not None
        for offset, length in spans(target.base.nbytes, self.pieces.piece_bytes):
            data = target.base.read(offset, length)
            target.digest.add(offset, data)
            target.sink.write(offset, data)
