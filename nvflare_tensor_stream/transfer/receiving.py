"""The receive loop, which serves both directions: chunks in, whole tensors out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..codecs import RAW, TABLE, codec_for
from ..codecs.base import RUN_PIECES, Bytes, Memory, Readable, Span, Writable
from ..codecs.differences import restore
from ..errors import BaseMismatch, PeerError
from ..scratch.folder import keeping_files_open
from ..system import collector
from ..system.workers import PoolJob, Workers, stop
from ..tensors.facts import Digest, Zeros
from ..wire.records import Entry, Joiner, Kind, Method, split_frames
from ..wire.states import Move, Position, after
from .link.meter import Meter

_MOVES = {Kind.ENTRY: Move.ENTRY, Kind.FRAME: Move.FRAME, Kind.CHECKSUM: Move.CHECKSUM}


class Sink(Protocol):
    """Where one tensor's frames go."""

    def put(self, offset: int, length: int, frame: Any) -> None:
        """Takes one piece's frame, on any thread and in any order. The frame is None for a tensor that has none."""

    def end(self, checksum: bytes) -> None:
        """Ends the tensor. It is called after every piece has been put, on the thread that feeds the receiver."""


class Callbacks(NamedTuple):
    """A `Sink` made of two functions."""

    put: Callable[[int, int, Any], None]
    end: Callable[[bytes], None]


class _Open(NamedTuple):
    entry: Entry
    sink: Sink
    pieces: Iterator[Span]
    run: list[tuple[int, int, Any]]  # the pieces that have arrived, and are in no job yet


class Receiver:
    """Turns chunks into tensors, decoding on the pool. A tensor may end in a later `feed`, or else in `flush`."""

    def __init__(self, job_codec: str, meter: Meter, workers: Workers) -> None:
        self._job_codec = job_codec
        self._meter = meter
        self._workers = workers
        self._joiner = Joiner()
        self._position = Position.BETWEEN
        self._open: _Open | None = None
        self._jobs: deque[PoolJob[None]] = deque()  # the decoding jobs, and each tensor's end after its last run
        self._unended: set[int] = set()

    @collector.paused()
    @keeping_files_open()
    def feed(self, chunk: Any, begin: Callable[[Entry], Sink]) -> None:
        for kind, content in self._joiner.records(chunk):
            self._position = after(self._position, _MOVES[Kind(kind)])
            if kind == Kind.ENTRY or self._open is None:
                self._begin(Entry.parse(content), begin)
            elif kind == Kind.FRAME:
                self._take_frame(self._open, content)
            else:
                self._take_checksum(self._open, bytes(content))
        while self._jobs and (self._jobs[0].done or not self._jobs[0].nbytes):
            self._jobs.popleft().result()

    @keeping_files_open()
    def flush(self) -> None:
        if self._open:
            self._submit(self._open)
        for job in reversed(self._jobs):  # this thread helps the pool, from the far end of the queue
            if job.nbytes:
                job.run()
        while self._jobs:
            self._jobs.popleft().result()
        self._unended.clear()

    def check_ended(self) -> None:
        after(self._position, Move.END)
        if not self._joiner.between_records:
            raise PeerError("the stream ends inside a record")

    def close(self) -> None:
        """Stops the decoding, so that no thread writes to a sink afterwards."""
        stop(self._jobs)
        self._jobs.clear()

    def _begin(self, entry: Entry, begin: Callable[[Entry], Sink]) -> None:
        for codec, _ in entry.steps:
            if TABLE[codec].lossy and not TABLE[self._job_codec].lossy:
                raise PeerError(f"a tensor came in the lossy codec {codec}, but the job's is {self._job_codec}")
        if self._open or entry.plan.method == Method.COPY or entry.position in self._unended:
            self.flush()  # the entry builds on an earlier tensor, or replaces one
        self._unended.add(entry.position)
        self._meter.note_entry(entry)
        self._open = _Open(entry, begin(entry), entry.form.pieces(), [])

    def _take_frame(self, tensor: _Open, frame: Any) -> None:
        if tensor.entry.plan.method != Method.FRAMES or (piece := next(tensor.pieces, None)) is None:
            raise PeerError("a tensor has more frames than pieces")
        self._add(tensor, piece, frame)
        self._meter.note_frame(tensor.entry, piece[1], len(frame))

    def _take_checksum(self, tensor: _Open, checksum: bytes) -> None:
        if tensor.entry.plan.method != Method.FRAMES:
            for piece in tensor.pieces:
                self._add(tensor, piece, None)
            self._meter.advance(tensor.entry.form.nbytes, skipped=True)
        elif next(tensor.pieces, None):
            raise PeerError("a tensor has fewer frames than pieces")
        self._submit(tensor)
        self._open = None
        if self._workers.takes(tensor.entry.form.nbytes):
            self._jobs.append(PoolJob(partial(tensor.sink.end, checksum), 0))
        else:
            tensor.sink.end(checksum)

    def _add(self, tensor: _Open, piece: Span, frame: Any) -> None:
        tensor.run.append((*piece, frame))
        if len(tensor.run) == RUN_PIECES:
            self._submit(tensor)

    def _submit(self, tensor: _Open) -> None:
        run, tensor.run[:] = tensor.run.copy(), ()
        if not self._workers.takes(nbytes := sum(length for _, length, _ in run)):
            _put(tensor.sink, run)
            return
        self._jobs.append(self._workers.submit(partial(_put, tensor.sink, run), nbytes))
        while self._workers.is_full(self._jobs):
            self._jobs.popleft().result()


def _put(sink: Sink, run: list[tuple[int, int, Any]]) -> None:
    with keeping_files_open():
        for piece in run:
            sink.put(*piece)


class Rebuild:
    """Makes a tensor's bytes, a piece at a time, from its base and its frames, into memory or a file.

    With no `out` it only works out their digest.
    """

    def __init__(self, entry: Entry, base: Readable | None, out: Writable | None) -> None:
        self.digest = Digest(entry.form)
        self._codecs = [codec_for(codec, entry.form, preamble) for codec, preamble in entry.steps]
        self._base = Zeros() if entry.plan.method == Method.ZERO else base
        self._out = out
        self._verbatim = len(self._codecs) == 1 and entry.plan.codec == RAW and base is None
        if not self._codecs and self._base is None:
            raise PeerError("a tensor refers to a base that does not exist")

    def put(self, offset: int, length: int, frame: Any) -> None:
        try:
            self._put(offset, length, frame)
        except BaseMismatch:
            return  # the digest lacks this piece, so the checksum fails as it does for any other damaged base

    def _put(self, offset: int, length: int, frame: Any) -> None:
        if isinstance(self._out, Memory):
            piece = self._decode(offset, frame, self._out.read(offset, length))
        else:
            verbatim = self._verbatim and len(frame) == length
            piece = (
                np.frombuffer(frame, np.uint8) if verbatim else self._decode(offset, frame, np.empty(length, np.uint8))
            )
            if self._out:
                self._out.write(offset, piece)
        self.digest.add(offset, piece)

    def _decode(self, offset: int, frame: Any, piece: Bytes) -> Bytes:
        base = self._base.read(offset, len(piece)) if self._base else None
        if self._codecs:
            for codec, part in zip(self._codecs, split_frames(frame, len(self._codecs)), strict=True):
                restore(codec, offset, part, base, piece)
                base = piece
        elif base is not None:
            piece[:] = base
        return piece
