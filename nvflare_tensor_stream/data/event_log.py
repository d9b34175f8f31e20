"""Streams the scalars out of TensorBoard event files.

An event file is a run of records: an 8-byte length, its checksum, an `Event` message, and that message's checksum.
TensorBoard's own readers decode every record and keep every tag. This one holds one block of the file at a time, and
decodes only the records that contain a wanted tag.
"""

from __future__ import annotations

import math
import os
import re
import struct
import warnings
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

from ..system.text import printable

BLOCK_BYTES = 4 << 20
_OPENING_RECORDS = 8
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _LENGTH.size + _CHECKSUM.size
_FRAMING_BYTES = _HEADER_BYTES + _CHECKSUM.size

Point = tuple[str, float, int, float]  # tag, wall time, step, value


def find_event_files(folder: Path) -> list[Path]:
    """Returns every event file under a folder. Names begin with the time, so each run's files come oldest first."""
    files: list[Path] = []
    # `os.walk` passes over a folder that a running job removes meanwhile.
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link to a folder that contains `parent` would be followed for ever.
        way = [each.resolve() for each in (Path(parent), *Path(parent).parents) if each.is_relative_to(folder)]
        targets = {name: Path(parent, name).resolve() for name in folders}
        folders[:] = [name for name in folders if not any(each.is_relative_to(targets[name]) for each in way)]
        files += [Path(parent, name) for name in names if "tfevents" in name]
    return sorted(file for file in files if file.is_file() and is_event_file(file))


def is_event_file(file: Path) -> bool:
    """Tells whether a file is an event file. A file too short to tell counts, since its writer has just opened it."""
    with file.open("rb") as stream:
        header = stream.read(_HEADER_BYTES)
    return len(header) < _HEADER_BYTES or _intact(header[: _LENGTH.size], header, _LENGTH.size)


def read_scalars(file: Path, tags: Collection[str] | None = None) -> Iterator[Point]:
    """Yields the points of the given tags, or of all, in the order written. A truncated last record is left out."""
    from tensorboard.compat.proto.event_pb2 import Event

    # In the message, a tag is its length and then its text. Under 128 the length is one byte.
    names = [tag.encode() for tag in tags or ()]
    needles = [re.escape(bytes([len(name)]) + name if len(name) < 128 else name) for name in names]
    for record in _records(file, re.compile(b"|".join(needles))):
        event: Any = Event.FromString(record)
        for entry in event.summary.value:
            if tags is None or entry.tag in tags:
                number = entry.simple_value if entry.HasField("simple_value") else _tensor_scalar(entry)
                if number is not None:
                    yield entry.tag, event.wall_time, event.step, number


def withdrawn_from(file: Path) -> int | None:
    """Returns the `purge_step` of the file's writer, if any. The run's earlier points from that step on are void."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `read_scalars` reports any damage
        events: list[Any] = list(map(Event.FromString, islice(_records(file, re.compile(b"")), _OPENING_RECORDS)))
    return next((event.step for event in events if event.session_log.status == SessionLog.START), None)


def _tensor_scalar(entry: Any) -> float | None:
    if not entry.HasField("tensor") or math.prod(dim.size for dim in entry.tensor.tensor_shape.dim) != 1:
        return None
    if entry.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    if numbers := entry.tensor.float_val or entry.tensor.double_val:
        return numbers[0]
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(entry.tensor)
    return float(array.item()) if array.dtype.kind in "biuf" else None


def _records(file: Path, wanted: re.Pattern[bytes]) -> Iterator[bytes]:
    """Yields the intact records in which `wanted` matches, and warns of damage."""
    length_at = _LENGTH.unpack_from
    with file.open("rb") as stream:
        # The size is taken once, so that reading ends even while a writer keeps appending.
        size = os.fstat(stream.fileno()).st_size
        offset, needed = 0, _FRAMING_BYTES
        while offset + needed <= size:
            stream.seek(offset)
            block = stream.read(min(max(needed, BLOCK_BYTES), size - offset))
            if len(block) < needed:
                return
            block_end, last_start = len(block), len(block) - _FRAMING_BYTES
            start, hit = 0, -1
            while start <= last_start:
                end = start + _FRAMING_BYTES + length_at(block, start)[0]
                if end > block_end:
                    break
                if hit < start:
                    hit = match.start() if (match := wanted.search(block, start)) else block_end
                if hit < end:
                    record = block[start + _HEADER_BYTES : end - _CHECKSUM.size]
                    if _intact(record, block, end - _CHECKSUM.size):
                        yield record
                    elif record:  # a crash can leave zeros where records were due
                        warnings.warn(f"{printable(file)} has a damaged record, which was left out", stacklevel=2)
                start = end
            offset, needed = offset + start, _FRAMING_BYTES
            if start <= last_start:
                # This length decides how much is read next, so it has to be genuine.
                if not _intact(block[start : start + _LENGTH.size], block, start + _LENGTH.size):
                    warnings.warn(f"{printable(file)} is damaged at byte {offset}; the rest was left out", stacklevel=2)
                    return
                needed = end - start


def _intact(data: bytes, block: bytes, checksum_at: int) -> bool:
    crc = crc32c(data)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return masked == _CHECKSUM.unpack_from(block, checksum_at)[0]
