"""Makes a step of a replica, and keeps the steps that clients which sat out a round still need."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ...codecs import Target, encoder_for
from ...codecs.base import Form, Readable, Span
from ...codecs.zeros import count_zeros
from ...scratch.blobs import Checked, Extent, Hashed, Space, Spool
from ...system.workers import Workers
from ...wire.records import MOST_STEPS, Plan, join_frames
from ..encoding import Encoding

# The preambles of all the steps that a site lacks travel in one entry.
_MOST_PREAMBLE_BYTES = 8 << 20
# If less than this share of a tensor's values are zero, a mask of the zeros costs a result next to nothing.
_SPARSE_SHARE = 1 / 1024


class Step:
    """A tensor's frames, encoded once for every site that needs them. It does not keep the tensor."""

    def __init__(self, plan: Plan, encoding: Encoding, space: Space) -> None:
        self.plan, self.preamble, self.loss, self.masked = plan, encoding.codec.preamble, encoding.loss, False
        self.frames = Spool(space, encoding.codec.form)

    @property
    def nbytes(self) -> int:
        return len(self.preamble) + self.frames.nbytes


class Stride:
    """One pass that encodes a tensor as a `step` from a base, if it has one.

    With a `place`, it also writes there what the sites will then hold. The place may be where the base lies.
    """

    def __init__(
        self,
        plan: Plan,
        target: Target | None,
        form: Form,
        data: Readable,
        base: Readable | None,
        place: Extent | None,
        space: Space,
    ) -> None:
        self.target, self.place = target, place
        self.digest, self.sketch, self.same_zeros = b"", None, True  # facts about what was written to `place`
        self._base = Checked(base, plan.base, form) if base else None
        self._applied = Hashed(place, form) if place else None
        encoding = Encoding(encoder_for(plan.codec, form, target), data, self._base, applied=self._applied)
        self._encoding: Encoding | None = encoding
        self.step = Step(plan, encoding, space)

    def follows(self, plan: Plan | None, target: Target | None) -> bool:
        """Tells whether this plan would give the same frames."""
        own = self.step.plan
        return plan is not None and (own.codec, own.base, self.target) == (plan.codec, plan.base, target)

    def run(self, workers: Workers, batches: Iterable[Iterable[Span]] | None = None) -> bool:
        """Makes the pass, once. Returns False if it had to stop early, or if the base turns out to be damaged."""
        encoding, base, self._encoding, self._base = self._encoding, self._base, None, None
        if encoding is None:
            return False
        try:
            for number, frame in enumerate(encoding.frames(workers, batches)):
                self.step.frames[number] = frame
        except FileNotFoundError:
            return False
        if not (encoding.complete and (base is None or base.intact())):
            return False
        self.step.masked, form = encoding.masked, encoding.codec.form
        self.digest = self._applied.digest.value() if self._applied else b""
        if self.place and encoding.codec.lossy:
            sparse, self.sketch = encoding.zeros > _SPARSE_SHARE * form.count, encoding.sketch
            self.same_zeros = sparse and count_zeros(self.place, form) == encoding.zeros
        return True


def since(steps: Sequence[Step], base: bytes) -> Sequence[Step]:
    """Returns the fewest steps that bring the copy with the digest `base` up to date."""
    return next(steps[index:] for index in reversed(range(len(steps))) if steps[index].plan.base == base)


def still_needed(steps: Sequence[Step], held: Collection[bytes]) -> Sequence[Step]:
    """Returns the steps from the oldest one that applies to a copy that some site holds."""
    return next((steps[index:] for index, step in enumerate(steps) if step.plan.base in held), ())


def extended(older: Sequence[Step], new: Step, tensor_bytes: int) -> tuple[Step, ...]:
    """Returns the new step, preceded by as many older steps as fit one entry and are smaller than the tensor in all."""
    steps: tuple[Step, ...] = (new,)
    for step in reversed(older):
        longer = (step, *steps)
        preambles, nbytes = sum(len(each.preamble) for each in longer), sum(each.nbytes for each in longer)
        if len(longer) > MOST_STEPS or preambles > _MOST_PREAMBLE_BYTES or nbytes >= tensor_bytes:
            break
        steps = longer
    return steps


def frames_of(steps: Sequence[Step]) -> Iterator[Any]:
    """Yields one frame for each piece, which holds that piece's frame from every step."""
    for number in range(len(steps[0].frames) if steps else 0):
        yield join_frames([step.frames[number] for step in steps])
