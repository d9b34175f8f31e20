"""The steps that led to a replica, kept for the clients that sat out a round."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...codecs.base import Writable
from ...codecs.differences import Encoding
from ...scratch.blobs import Space, Spool
from ...wire.records import MOST_STEPS, join_frames

# They all travel in one entry.
_MOST_PREAMBLE_BYTES = 8 << 20


class Step:
    """A tensor's frames, encoded once for every client that needs them. `base` is the digest that they apply to."""

    def __init__(
        self, codec: str, encoding: Encoding, base: bytes, space: Space, applied: Writable | None = None
    ) -> None:
        self.codec, self.base = codec, base
        self.preamble = encoding.codec.preamble
        self.frames = Spool(space, encoding.codec)
        for frame in encoding.frames(applied):
            self.frames.append(frame)
        self.loss, self.masked = encoding.loss, encoding.masked

    def shrunk(self) -> Step:
        """The same step, without the room that its frames turned out not to need. Downloads may be reading this one."""
        step = copy.copy(self)
        step.frames = self.frames.shrunk()
        return step


def since(steps: Sequence[Step], holds: Collection[bytes]) -> Sequence[Step]:
    """The fewest steps that bring one of these copies up to date, if any do."""
    return next((steps[index:] for index in reversed(range(len(steps))) if steps[index].base in holds), ())


def still_needed(steps: Sequence[Step], held: Collection[bytes]) -> Sequence[Step]:
    """From the oldest that applies to a copy that some client holds."""
    return next((steps[index:] for index, step in enumerate(steps) if step.base in held), ())


def extended(older: Sequence[Step], new: Sequence[Step], tensor_bytes: int) -> tuple[Step, ...]:
    """The new steps, after as many older ones as leave the whole smaller than the tensor."""
    steps = tuple(new)
    for step in reversed(older):
        longer = (step.shrunk(), *steps)
        preambles = sum(len(each.preamble) for each in longer)
        nbytes = preambles + sum(each.frames.nbytes for each in longer)
        if len(longer) > MOST_STEPS or preambles > _MOST_PREAMBLE_BYTES or nbytes >= tensor_bytes:
            break
        steps = longer
    return steps


def frames_of(steps: Sequence[Step]) -> Iterator[Any]:
    """One frame for each piece, which holds that piece's frame from every step."""
    return (join_frames([step.frames[number] for step in steps]) for number in range(len(steps[0].frames)))
