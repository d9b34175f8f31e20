"""Tensors and encoded frames in files."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..wire.plan import Digest, inspect, spans
from ..wire.tensors import Bytes, Readable
from .folder import DiskFile, Folder


@dataclass(eq=False)
class Blob:
    """A tensor's bytes, and the digest that they had when they were written."""

    file: DiskFile
    digest: bytes

    @property
    def nbytes(self) -> int:
        return self.file.nbytes

    def read(self, offset: int, length: int) -> Bytes:
        return self.file.read(offset, length)

    def intact(self, piece_bytes: int) -> bool:
        return has_digest(self, self.digest, piece_bytes)


class Checked:
    """Reads a blob piece by piece, and so learns whether it is intact without a pass of its own.

    Whatever was made from it counts only if `intact()` is true after the last piece.
    """

    def __init__(self, blob: Blob, piece_bytes: int) -> None:
        self.nbytes, self.digest = blob.nbytes, blob.digest
        self._blob = blob
        self._seen = Digest(blob.nbytes, piece_bytes)

    def read(self, offset: int, length: int) -> Bytes:
        try:
            data = self._blob.read(offset, length)
        except OSError:
            return np.zeros(length, np.uint8)
        self._seen.add(offset, data)
        return data

    def intact(self) -> bool:
        return self._seen.value() == self.digest


def has_digest(source: Readable, digest: bytes, piece_bytes: int) -> bool:
    try:
        return inspect(source, piece_bytes).digest == digest
    except OSError:
        return False


class BlobWriter:
    def __init__(self, folder: Folder, nbytes: int, piece_bytes: int, *, temporary: bool) -> None:
        self._file = folder.create(nbytes, temporary=temporary)
        self._digest = Digest(nbytes, piece_bytes)

    def write(self, offset: int, piece: Bytes) -> None:
        self._file.write(offset, piece)
        self._digest.add(offset, piece)

    def close(self) -> Blob:
        return Blob(self._file, self._digest.value())


def store_blob(folder: Folder, source: Readable, piece_bytes: int, *, temporary: bool) -> Blob:
    writer = BlobWriter(folder, source.nbytes, piece_bytes, temporary=temporary)
    for offset, length in spans(source.nbytes, piece_bytes):
        writer.write(offset, source.read(offset, length))
    return writer.close()


class Spool:
    """A tensor's frames, encoded once and read as often as they are asked for."""

    def __init__(self, folder: Folder, most_bytes: int) -> None:
        self._file = folder.create(most_bytes)
        self._ends = array("q", [0])

    def append(self, frame: Any) -> None:
        self._file.write(self._ends[-1], frame)
        self._ends.append(self._ends[-1] + len(frame))

    def frame(self, number: int) -> Bytes:
        return self._file.read(self._ends[number], self._ends[number + 1] - self._ends[number])
