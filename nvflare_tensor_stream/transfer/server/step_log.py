"""The steps that led to a replica, kept for the clients that sat out a round."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...scratch.blobs import Space, Spool
from ...system.workers import Workers
from ...wire.records import MOST_STEPS, Plan, join_frames
from ..encoding import Encoding

# They all travel in one entry.
_MOST_PREAMBLE_BYTES = 8 << 20


class Step:
    """A tensor's frames, encoded once for every site that needs them."""

    def __init__(self, plan: Plan, encoding: Encoding, space: Space, workers: Workers) -> None:
        self.plan, self.preamble = plan, encoding.codec.preamble
        self.frames = Spool(space, encoding.codec.form)
        for number, frame in enumerate(encoding.frames(workers)):
            self.frames[number] = frame
        self.loss, self.masked = encoding.loss, encoding.masked
        self.nbytes = len(self.preamble) + self.frames.nbytes


def since(steps: Sequence[Step], base: bytes) -> Sequence[Step]:
    """The fewest steps that bring this copy up to date."""
    return next(steps[index:] for index in reversed(range(len(steps))) if steps[index].plan.base == base)


def still_needed(steps: Sequence[Step], held: Collection[bytes]) -> Sequence[Step]:
    """From the oldest that applies to a copy that some site holds."""
    return next((steps[index:] for index, step in enumerate(steps) if step.plan.base in held), ())


def extended(older: Sequence[Step], new: Step, tensor_bytes: int) -> tuple[Step, ...]:
    """The new step, after as many older ones as leave the whole smaller than the tensor."""
    steps: tuple[Step, ...] = (new,)
    for step in reversed(older):
        longer = (step, *steps)
        preambles, nbytes = sum(len(each.preamble) for each in longer), sum(each.nbytes for each in longer)
        if len(longer) > MOST_STEPS or preambles > _MOST_PREAMBLE_BYTES or nbytes >= tensor_bytes:
            break
        steps = longer
    return steps


def frames_of(steps: Sequence[Step]) -> Iterator[Any]:
    """One frame for each piece, which holds that piece's frame from every step."""
    for number in range(len(steps[0].frames) if steps else 0):
        yield join_frames([step.frames[number] for step in steps])
