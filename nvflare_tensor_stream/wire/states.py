"""Every state of a task and of a stream, and every move between them. Anything not listed is a peer's mistake."""

from __future__ import annotations

from enum import Enum
from typing import TypeVar

from ..errors import PeerError


class Stage(Enum):
    """Where a task's transfers stand."""

    ASSIGNED = "before any transfer"
    DOWNLOADING = "during the download"
    DOWNLOADED = "after the download"
    UPLOADING = "during the upload"
    UPLOADED = "after the upload"


class Position(Enum):
    """Where a stream stands."""

    BETWEEN = "between tensors"
    INSIDE = "inside a tensor"


class Move(Enum):
    IDENTIFY = "a request for hashes"
    PULL = "a pull"
    FINISH_DOWN = "the end of the download"
    PUSH = "a push"
    FINISH_UP = "the end of the upload"
    ENTRY = "an entry"
    FRAME = "a frame"
    CHECKSUM = "a checksum"
    END = "the end of the stream"


_MOVES: dict[tuple[Enum, Move], Enum] = {
    (Stage.ASSIGNED, Move.IDENTIFY): Stage.ASSIGNED,
    (Stage.ASSIGNED, Move.PULL): Stage.DOWNLOADING,
    (Stage.ASSIGNED, Move.PUSH): Stage.UPLOADING,  # the task had no tensors
    (Stage.DOWNLOADING, Move.PULL): Stage.DOWNLOADING,
    (Stage.DOWNLOADING, Move.FINISH_DOWN): Stage.DOWNLOADED,
    (Stage.DOWNLOADED, Move.PUSH): Stage.UPLOADING,
    (Stage.UPLOADING, Move.PUSH): Stage.UPLOADING,
    (Stage.UPLOADING, Move.FINISH_UP): Stage.UPLOADED,
    (Position.BETWEEN, Move.ENTRY): Position.INSIDE,
    (Position.BETWEEN, Move.END): Position.BETWEEN,
    (Position.INSIDE, Move.FRAME): Position.INSIDE,
    (Position.INSIDE, Move.CHECKSUM): Position.BETWEEN,
    (Position.INSIDE, Move.ENTRY): Position.INSIDE,  # the sender gave up on that way of sending the tensor
}

S = TypeVar("S", Stage, Position)


def after(state: S, move: Move) -> S:
    """Returns the state that a move leads to. Raises `PeerError` if the move is not allowed in this state."""
    following = _MOVES.get((state, move))
    if not isinstance(following, type(state)):
        raise PeerError(f"{move.value} came {state.value}")
    return following
