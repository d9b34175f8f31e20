"""One message on the link: version (1 byte), checksum (8), header length (4), a msgpack header, and a body."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
import xxhash

from ..errors import PeerError, Retry

WIRE_VERSION = 4
# A message needs this many bytes beside its body, or beside the list that a call carries.
MESSAGE_OVERHEAD = 384

_PREFIX = struct.Struct("<BQI")
_CHECKED_FROM = 9

T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    header: bytes | memoryview
    body: Sequence[Any] = ()  # buffers, which arrive joined as one

    def pack(self) -> bytearray:
        packed = bytearray().join([_PREFIX.pack(0, 0, len(self.header)), self.header, *self.body])
        checksum = xxhash.xxh3_64(memoryview(packed)[_CHECKED_FROM:], WIRE_VERSION).intdigest()
        _PREFIX.pack_into(packed, 0, WIRE_VERSION, checksum, len(self.header))
        return packed

    @classmethod
    def parse(cls, packed: Any) -> Message:
        """Unpacks a message. Raises `Retry` if it was damaged on the way, and `PeerError` for another wire version."""
        if not isinstance(packed, bytes | bytearray | memoryview) or len(packed) < _PREFIX.size:
            raise Retry("a message arrived cut short")
        view = memoryview(packed)
        version, checksum, header_bytes = _PREFIX.unpack_from(view)
        if checksum != xxhash.xxh3_64(view[_CHECKED_FROM:], version).intdigest():
            raise Retry("a message failed its checksum")
        if version != WIRE_VERSION:
            raise PeerError(f"a message is in wire version {version}, not {WIRE_VERSION}")
        end = _PREFIX.size + header_bytes
        return cls(view[_PREFIX.size : end], [view[end:]])


encode = msgspec.msgpack.encode


def decode(data: Any, kind: Any, what: str) -> Any:
    """Returns a peer's msgpack as a value of this type, or raises `PeerError`."""
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        raise PeerError(f"{what} is malformed: {error!s:.200}") from None


def convert(value: Any, kind: type[T], what: str) -> T:
    """Returns plain values that NVFlare has carried as a value of this type, or raises `PeerError`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise PeerError(f"{what} is malformed: {error!s:.200}") from None


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise PeerError(f"{what} should be of type {kind.__name__}, not {type(value).__name__}")
    return value


_decoder = cache(msgspec.msgpack.Decoder)
