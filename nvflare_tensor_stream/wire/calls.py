"""The calls that a client makes during a transfer, and the server's replies.

Calls are numbered from 0 in each transfer. The server runs each once, in order, however often and in whatever order
they arrive, so any request is safe to repeat. A field named `data` travels as the message's body.
"""

from __future__ import annotations

import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from .message import Message, decode, encode

DOWN, UP = "down", "up"
# A site can have three copies of a tensor: one that was sent ahead, one for training and one for evaluation.
MOST_COPIES = 3
WANT_BYTES = 64  # the most that one entry of `Pull.wants` takes: an index and `MOST_COPIES` digests
HASH_BYTES = 36  # the most that one entry of `Hashes.hashes` takes
MOST_OUTLINE_BYTES = 16 << 20

Count = Annotated[int, Meta(ge=0)]
Digests = Annotated[list[Annotated[bytes, Meta(max_length=16)]], Meta(max_length=MOST_COPIES)]


class _Content(Struct, tag_field="kind", tag=str.lower, frozen=True):
    pass


class Identify(_Content, frozen=True):
    """Asks for the content hashes of some of the task's tensors. It comes before any pull."""

    indices: list[Count]


class Pull(_Content, frozen=True):
    """Asks for the next chunk of a download, and adds tensors to those that the stream is to carry."""

    wants: list[tuple[Count, Digests]]  # each tensor's index, and the digests of the client's copies of it
    room: Annotated[int, Meta(gt=0)]  # the most bytes that the chunk may have


class Opening(Struct, frozen=True):
    """What the first push announces about the whole upload."""

    tag: str  # the tag of the manifest that will follow as the task's result
    count: Count  # the number of tensors in the result
    distinct_bytes: Count
    raw_bytes: Count
    outline_bytes: Annotated[int, Meta(ge=0, le=MOST_OUTLINE_BYTES)] = 0  # the first pushes hold only the outline


class Outline(Struct, frozen=True):
    """What the server needs to know of a result to fold its tensors as they arrive."""

    tensors: bytes  # the manifest's rows
    differences: bool
    steps: Annotated[float, Meta(gt=0, le=sys.float_info.max)]
    metrics: dict[str, float] | None


class Push(_Content, frozen=True):
    """Gives the next chunk of an upload."""

    opening: Opening | None  # only in the first push
    data: Any


class Finish(_Content, frozen=True):
    """Says that the stream has ended, with the client's figures."""

    retries: int
    error: float
    peak_bytes: int
    disk_bytes: int  # the peak size of the client's working folder


class Poll(_Content, frozen=True):
    """Asks again for the reply to a call that the server is known to have."""


class Hashes(_Content, frozen=True):
    hashes: list[Annotated[bytes, Meta(min_length=32, max_length=32)]]


class Chunk(_Content, frozen=True):
    drained: bool  # the server has nothing more to send for now
    data: Any


class Taken(_Content, frozen=True):
    """The reply to a push."""


class Verdict(_Content, frozen=True):
    """The reply to `Finish`. The transfer is complete if both lists are empty."""

    again: list[int]  # tensors to send once more, with no base, because the server's has changed
    wrong: list[int]  # tensors that are not what the client said they were
    error: float


class Pending(_Content, frozen=True):
    """The reply which says that the server has the call, but no answer to it yet."""

    working: bool  # false if the server is stuck, or waits for an earlier call that has not arrived


class Refusal(_Content, frozen=True):
    cause: Literal["retry", "over", "error"]  # a damaged or stale request; a task that has ended; anything else
    text: str


Call = Identify | Pull | Push | Finish | Poll
Reply = Hashes | Chunk | Taken | Verdict | Pending | Refusal


class Request(Struct, frozen=True):
    """The head of a message that carries a call."""

    token: str
    serial: int  # differs for every request of a job, so that a stray reply is never taken for another's
    number: int  # the call's number, which stays the same when the call is repeated
    oldest: int  # the client has the replies to all calls before this one


class Response(Struct, frozen=True):
    serial: int  # the request's serial, or -1 if the request could not be read
    number: int
    held: int  # the microseconds that the request spent at the server


def pack(head: Request | Response, content: Call | Reply) -> bytearray:
    if isinstance(content, Push | Chunk):
        return Message(encode((head, replace(content, data=None))), content.data).pack()
    return Message(encode((head, content))).pack()


def parse_request(packed: Any) -> tuple[Request, Call]:
    return _parse(packed, _REQUEST, "a request")


def parse_response(packed: Any) -> tuple[Response, Reply]:
    return _parse(packed, _RESPONSE, "a reply")


_REQUEST, _RESPONSE = tuple[Request, Call], tuple[Response, Reply]


def _parse(packed: Any, kind: Any, what: str) -> tuple[Any, Any]:
    message = Message.parse(packed)
    head, content = decode(message.header, kind, what)
    return head, replace(content, data=message.body) if isinstance(content, Push | Chunk) else content
