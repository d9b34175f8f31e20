"""The sending half of a transfer, in either direction: any piece, as often as it is asked for."""

from __future__ import annotations

import threading

from ..codecs import codec_for
from ..codecs.planes import PlaneCodec
from ..errors import PeerError
from ..options import Options
from ..store.blobs import Spool
from ..store.folder import Folder
from ..wire.message import FRAME_OVERHEAD, MESSAGE_OVERHEAD
from ..wire.plan import Entry, Pieces, piece_size, spans
from ..wire.tensors import Bytes, Readable

# Where a tensor's frames come from: its own bytes, or a spool. None if it has no pieces.
Frames = Readable | Spool | None


class Outgoing:
    def __init__(self, options: Options) -> None:
        self.pieces = Pieces(piece_size(options.chunk_bytes))
        self._options = options
        self._frames: list[Frames] = []
        self._lock = threading.Lock()

    def add(self, entry: Entry, frames: Frames) -> list[tuple[int, int]]:
        """Adds the next tensor. Returns its pieces, each with the most bytes that its frame takes."""
        with self._lock:
            self._frames.append(frames)
            pieces = self.pieces.add(entry)
        codec = codec_for(entry.method, self._options.codec)
        return [(piece, codec.bound(self.pieces.locate(piece)[2], entry.element)) for piece in pieces]

    def read(self, first: int, count: int) -> tuple[list[Bytes], int]:
        """A run of frames, and the bytes of tensor that they stand for."""
        frames, raw_bytes, room = [], 0, self._options.chunk_bytes - MESSAGE_OVERHEAD
        for piece in range(first, first + count):
            with self._lock:
                index, offset, length = self.pieces.locate(piece)
            source = self._frames[index]
            assert source is not None
            if isinstance(source, Spool):
                frames.append(source.frame(offset // self.pieces.piece_bytes))
            else:
                frames.append(source.read(offset, length))
            raw_bytes += length
            room -= len(frames[-1]) + FRAME_OVERHEAD
            if room < 0:
                raise PeerError("more than a chunk was asked for at once")
        return frames, raw_bytes


def spool_planes(folder: Folder, source: Readable, element: str, base: Readable | None, piece_bytes: int) -> Spool:
    codec = PlaneCodec()
    pieces = list(spans(source.nbytes, piece_bytes))
    spool = Spool(folder, sum(codec.bound(length, element) for _, length in pieces))
    for offset, length in pieces:
        spool.append(codec.encode(source.read(offset, length), element, base.read(offset, length) if base else None))
    return spool
