"""The calls that a client makes during a transfer, and the server's replies.

Calls are numbered from 0 in each transfer. The server runs each once, in order, however often and in whatever order
they arrive, so any request is safe to repeat. A field named `data` travels as the message's body.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import PeerError
from .message import Message, build, expect

DOWN, UP = "down", "up"
# The most that one entry of `Pull.wants` takes: an index and two digests.
WANT_BYTES = 48
# And of `Hashes.hashes`.
HASH_BYTES = 36


@dataclass(frozen=True)
class Identify:
    """Asks for the content hashes of some of the task's tensors. It comes before any pull."""

    indices: list[Any]


@dataclass(frozen=True)
class Pull:
    """Asks for the next chunk of a download, and adds tensors to those that the stream is to carry."""

    wants: list[Any]  # [tensor's index, [digests of the copies of it that the client holds]]
    room: int  # the most bytes that the chunk may have
    slow: bool  # the client's link is slow enough for compression to pay


@dataclass(frozen=True)
class Push:
    """Gives the next chunk of an upload."""

    opening: dict[str, Any]  # the fields of an `Opening` in the first push, and empty in the others
    data: list[Any]


@dataclass(frozen=True)
class Opening:
    tag: str  # of the manifest that will follow as the task's result
    count: int  # of its tensors
    distinct_bytes: int
    raw_bytes: int


@dataclass(frozen=True)
class Finish:
    """Says that the stream has ended, with the client's figures."""

    retries: int
    error: float
    peak_bytes: int
    disk_bytes: int  # the peak of its working folder
    slow: bool  # as in `Pull`


@dataclass(frozen=True)
class Poll:
    """Asks again for the reply to a call that the server is known to have."""


@dataclass(frozen=True)
class Hashes:
    hashes: list[Any]


@dataclass(frozen=True)
class Chunk:
    drained: bool  # nothing that was wanted so far is left to send
    data: list[Any]


@dataclass(frozen=True)
class Taken:
    """The reply to a push."""


@dataclass(frozen=True)
class Verdict:
    """The reply to `Finish`. The transfer is complete if both lists are empty."""

    again: list[Any]  # tensors to send once more, with no base, because the server's has changed
    wrong: list[Any]  # tensors that are not what the client said they were
    error: float


@dataclass(frozen=True)
class Pending:
    """The server has the call, but no reply to it yet."""

    working: bool  # false if the server is stuck, or waits for an earlier call that has not arrived


@dataclass(frozen=True)
class Refusal:
    cause: str  # "retry" for a damaged or stale request, "over" for a task that has ended, and otherwise "error"
    text: str


Call = Identify | Pull | Push | Finish | Poll
Reply = Hashes | Chunk | Taken | Verdict | Pending | Refusal
_CALLS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Identify, Pull, Push, Finish, Poll)}
_REPLIES: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Hashes, Chunk, Taken, Verdict, Pending, Refusal)}


@dataclass(frozen=True)
class Request:
    token: str
    serial: int  # differs for every request of a job, so that a stray reply is never taken for another's
    number: int
    oldest: int  # the client has the replies to all calls before this one


@dataclass(frozen=True)
class Response:
    serial: int  # the request's, or -1 if it could not be read
    number: int
    held: int  # the microseconds that the request spent at the server
    busy: bool = False  # the server is short of CPU time


def pack(head: Request | Response, content: Call | Reply) -> bytearray:
    fields = dict(vars(content))
    body = fields.pop("data", ())
    return Message({**vars(head), "kind": type(content).__name__.lower(), **fields}, body).pack()


def parse_request(packed: Any) -> tuple[Request, Call]:
    message = Message.parse(packed)
    return build(Request, message.header, "a request"), _content(message, _CALLS)


def parse_response(packed: Any) -> tuple[Response, Reply]:
    message = Message.parse(packed)
    return build(Response, message.header, "a reply"), _content(message, _REPLIES)


def _content(message: Message, kinds: dict[str, Any]) -> Any:
    name = expect(message.header.get("kind"), str, "a message's kind")
    if name not in kinds:
        raise PeerError(f"a message is of the unknown kind {name[:40]!r}")
    return build(kinds[name], {**message.header, "data": message.body}, f"a {name} message")
