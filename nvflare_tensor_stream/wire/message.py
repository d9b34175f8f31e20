"""One message on the link: version (1 byte), checksum (8), header length (4), a msgpack header, and frames."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgpack
import xxhash

from ..errors import PeerError, Retry

WIRE_VERSION = 1
# Room that a message needs beside its frames, and that each frame needs beside its bytes.
MESSAGE_OVERHEAD = 256
FRAME_OVERHEAD = 16

_PREFIX = struct.Struct("<BQI")
_CHECKED_FROM = 9

T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    header: dict[str, Any]
    frames: Sequence[Any] = ()

    def field(self, name: str, kind: type[T]) -> T:
        return expect(self.header.get(name), kind, f"the message's {name!r}")

    def pack(self) -> bytearray:
        header = msgpack.packb([self.header, [len(frame) for frame in self.frames]])
        packed = bytearray().join([_PREFIX.pack(0, 0, len(header)), header, *(memoryview(f) for f in self.frames)])
        checksum = xxhash.xxh3_64_intdigest(memoryview(packed)[_CHECKED_FROM:], WIRE_VERSION)
        _PREFIX.pack_into(packed, 0, WIRE_VERSION, checksum, len(header))
        return packed

    @classmethod
    def parse(cls, packed: Any) -> Message:
        """Damage on the way raises `Retry`. A message that was sent malformed raises `PeerError`."""
        if not isinstance(packed, bytes | bytearray | memoryview) or len(packed) < _PREFIX.size:
            raise Retry("a message arrived cut short")
        view = memoryview(packed)
        version, checksum, header_bytes = _PREFIX.unpack_from(view)
        if checksum != xxhash.xxh3_64_intdigest(view[_CHECKED_FROM:], version):
            raise Retry("a message failed its checksum")
        if version != WIRE_VERSION:
            raise PeerError(f"a message is in wire version {version}, not {WIRE_VERSION}")
        offset = _PREFIX.size + header_bytes
        parts = expect(unpack(view[_PREFIX.size : offset]), list, "a message's header")
        if len(parts) != 2:
            raise PeerError("a message's header does not have two parts")
        frames = []
        for length in expect(parts[1], list, "a message's frame lengths"):
            if expect(length, int, "a frame's length") < 0:
                raise PeerError("a frame has a negative length")
            frames.append(view[offset : offset + length])
            offset += length
        if offset != len(view):
            raise PeerError("a message's frames do not add up to its length")
        return cls(expect(parts[0], dict, "a message's header"), frames)


def unpack(data: memoryview) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise PeerError(f"a message's header is not valid msgpack ({type(error).__name__})") from None


def expect_row(row: Any, kinds: Sequence[type], what: str) -> list[Any]:
    if len(expect(row, list, what)) != len(kinds):
        raise PeerError(f"{what} does not have {len(kinds)} fields")
    return [expect(value, kind, f"a field of {what}") for value, kind in zip(row, kinds, strict=True)]


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise PeerError(f"{what} should be of type {kind.__name__}, not {type(value).__name__}")
    return value
