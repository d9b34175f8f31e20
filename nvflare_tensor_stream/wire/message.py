"""One message on the link: version (1 byte), checksum (8), header length (4), a msgpack header, and a body."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast, get_origin, get_type_hints

import msgpack
import xxhash

from ..errors import PeerError, Retry

WIRE_VERSION = 4
# Room that a message needs beside its body, or beside the list that a call carries.
MESSAGE_OVERHEAD = 384

_PREFIX = struct.Struct("<BQI")
_CHECKED_FROM = 9

T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    header: dict[str, Any]
    body: Sequence[Any] = ()  # buffers, which arrive joined as one

    def pack(self) -> bytearray:
        header = msgpack.packb(self.header)
        packed = bytearray().join([_PREFIX.pack(0, 0, len(header)), header, *self.body])
        checksum = xxhash.xxh3_64(memoryview(packed)[_CHECKED_FROM:], WIRE_VERSION).intdigest()
        _PREFIX.pack_into(packed, 0, WIRE_VERSION, checksum, len(header))
        return packed

    @classmethod
    def parse(cls, packed: Any) -> Message:
        """Damage on the way raises `Retry`. A message that was sent malformed raises `PeerError`."""
        if not isinstance(packed, bytes | bytearray | memoryview) or len(packed) < _PREFIX.size:
            raise Retry("a message arrived cut short")
        view = memoryview(packed)
        version, checksum, header_bytes = _PREFIX.unpack_from(view)
        if checksum != xxhash.xxh3_64(view[_CHECKED_FROM:], version).intdigest():
            raise Retry("a message failed its checksum")
        if version != WIRE_VERSION:
            raise PeerError(f"a message is in wire version {version}, not {WIRE_VERSION}")
        end = _PREFIX.size + header_bytes
        return cls(expect(unpack(view[_PREFIX.size : end]), dict, "a message's header"), [view[end:]])


def unpack(data: Any) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise PeerError(f"a message is not valid msgpack ({type(error).__name__})") from None


def build(kind: type[T], fields: Any, what: str) -> T:
    """A dataclass from a peer's map of its fields, each checked for its type. Any other key is ignored."""
    given = expect(fields, dict, what)
    hints = _types(cast(Any, kind))
    return kind(**{name: expect(given.get(name), hint, f"{name!r} in {what}") for name, hint in hints.items()})


def expect_row(row: Any, kinds: Sequence[type], what: str) -> list[Any]:
    if len(expect(row, list, what)) != len(kinds):
        raise PeerError(f"{what} does not have {len(kinds)} fields")
    if tuple(map(type, row)) == kinds:
        return list(row)
    return [expect(value, kind, f"a field of {what}") for value, kind in zip(row, kinds, strict=True)]


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise PeerError(f"{what} should be of type {kind.__name__}, not {type(value).__name__}")
    return value


@cache
def _types(kind: Any) -> dict[str, type]:
    return {name: get_origin(hint) or hint for name, hint in get_type_hints(kind).items()}
