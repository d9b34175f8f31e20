"""The receive loop, which serves both directions: chunks in, whole tensors out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from ..codecs import RAW, TABLE, codec_for
from ..codecs.base import Bytes, Readable, Writable
from ..codecs.differences import restore
from ..errors import PeerError
from ..scratch.folder import keeping_files_open
from ..system import collector
from ..tensors.facts import Hash, Zeros
from ..wire.records import Entry, Joiner, Kind, Method, split_frames
from ..wire.states import Move, Position, after
from .link.meter import Meter

_MOVES = {Kind.ENTRY: Move.ENTRY, Kind.FRAME: Move.FRAME, Kind.SEAL: Move.SEAL}


class Target(Protocol):
    """Where one tensor's frames go."""

    def put(self, offset: int, length: int, frame: Any) -> None: ...

    def digest(self) -> bytes:
        """Completes the tensor, and returns what its seal should be."""


class Destination(Protocol):
    def begin(self, entry: Entry) -> Target: ...

    def end(self, entry: Entry, seal: bytes, *, matches: bool) -> None: ...


class Receiver:
    def __init__(self, job_codec: str, meter: Meter) -> None:
        self._job_codec = job_codec
        self._meter = meter
        self._joiner = Joiner()
        self._position = Position.BETWEEN
        self._open: tuple[Entry, Target, Iterator[tuple[int, int]]] | None = None

    @collector.paused()
    @keeping_files_open()
    def feed(self, chunk: Any, destination: Destination) -> None:
        for kind, content in self._joiner.records(chunk):
            self._position = after(self._position, _MOVES[Kind(kind)])
            if kind == Kind.ENTRY or self._open is None:
                self._begin(Entry.parse(content), destination.begin)
                continue
            entry, target, pieces = self._open
            piece = next(pieces, None)
            if (piece is None) != (kind == Kind.SEAL):
                raise PeerError("a tensor has more or fewer frames than pieces")
            if piece:
                target.put(*piece, content)
                self._meter.frame_bytes[entry.purpose] += len(content)
                self._meter.advance(piece[1])
                continue
            self._open = None
            destination.end(entry, bytes(content), matches=target.digest() == content)
            if entry.method != Method.FRAMES:
                self._meter.advance(entry.form.nbytes, skipped=True)

    def check_ended(self) -> None:
        after(self._position, Move.END)
        if not self._joiner.between_records:
            raise PeerError("the stream ends inside a record")

    def _begin(self, entry: Entry, begin: Callable[[Entry], Target]) -> None:
        for codec, _ in entry.steps:
            if TABLE[codec].lossy and not TABLE[self._job_codec].lossy:
                raise PeerError(f"a tensor came in the lossy codec {codec}, but the job's is {self._job_codec}")
        self._open = entry, begin(entry), entry.form.pieces() if entry.method == Method.FRAMES else iter(())


class Rebuild:
    """Makes a tensor's bytes, a piece at a time, from its base and its frames.

    They are decoded straight into `memory` if there is any, and written to `copy`, which may be the base itself.
    """

    def __init__(self, entry: Entry, base: Readable | None, memory: Bytes | None, copy: Writable | None) -> None:
        self._form = entry.form
        self._codecs = [codec_for(codec, entry.form, preamble) for codec, preamble in entry.steps]
        self._base = Zeros() if entry.method == Method.ZERO else base
        self._memory = memory
        self._copy = copy
        self._hash = Hash()
        self._verbatim = len(self._codecs) == 1 and entry.codec == RAW and base is None and memory is None
        if not self._codecs and self._base is None:
            raise PeerError("a tensor refers to a base that does not exist")

    def put(self, offset: int, length: int, frame: Any) -> None:
        base = self._base.read(offset, length) if self._base else None
        if self._verbatim and len(frame) == length:
            piece = np.frombuffer(frame, np.uint8)
        else:
            piece = np.empty(length, np.uint8) if self._memory is None else self._memory[offset : offset + length]
            if self._codecs:
                for codec, part in zip(self._codecs, split_frames(frame, len(self._codecs)), strict=True):
                    restore(codec, offset, part, base, piece)
                    base = piece
            elif base is not None:
                piece[:] = base
        self._hash.update(piece.data)
        if self._copy:
            self._copy.write(offset, piece)

    def digest(self) -> bytes:
        for offset, length in () if self._codecs else self._form.pieces():
            self.put(offset, length, None)
        return self._hash.digest()
