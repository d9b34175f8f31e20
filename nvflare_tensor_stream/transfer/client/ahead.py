"""Stepping ahead: with a coarse codec, the trainer starts from its copy plus what its site still owes the server.

Otherwise it would learn again, in each round, what it has already learnt but not yet sent. The residual is of results
that the site's filters have passed, so nothing that they removed can come back through it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...codecs.base import Bytes, Memory
from ...codecs.differences import residual_size, step_ahead
from ...policy.steps import is_borne_out
from ...scratch.blobs import Blob, is_intact
from ...scratch.copies import Holdings
from ...tensors.facts import glimpse, inspect
from ...tensors.spec import Spec
from ...wire.records import Terms


class Received(NamedTuple):
    """A tensor of the task, as a base for the result."""

    position: int
    spec: Spec
    digest: bytes
    base: Blob | None  # the stored copy, if the server takes a difference from it
    terms: Terms
    seen: bytes  # the digest of what the trainer was given
    glimpse: bytes  # and its first bytes
    ahead: Blob | None = None  # the residual that was added for the trainer


def step_all_ahead(received: dict[int, Received], memory: Sequence[Bytes], holdings: Holdings) -> None:
    """Tensors that arrived equal stay equal, since the trainer may load them into one parameter."""
    equals: dict[Hashable, list[Received]] = {}
    for given in received.values():
        equals.setdefault((given.digest, given.spec.form), []).append(given)
    for group in equals.values():
        residual = next(filter(None, (_sure_residual(given, holdings) for given in group)), None)
        if residual is None or not all(given.base for given in group):
            continue
        for given in group:
            form, tensor = given.spec.form, Memory(memory[given.position])
            for offset, length in form.pieces():
                piece = tensor.read(offset, length)
                step_ahead(form, offset, piece, residual.extent, piece)
            seen, start = inspect(tensor, form).digest, glimpse(tensor, form)
            received[given.position] = given._replace(ahead=residual, seen=seen, glimpse=start)


def _sure_residual(given: Received, holdings: Holdings) -> Blob | None:
    """Not of a tensor that the trainer has stopped changing, nor of a result that the server may have dropped."""
    name, residual = given.spec.name, holdings.residuals.get(given.spec.name)
    if residual is None or name not in holdings.changing or residual.extent.nbytes != residual_size(given.spec.form):
        return None
    sure = is_borne_out(holdings.doubts.get(residual.digest, 0.0), given.terms.pace)
    return residual if sure and is_intact(residual.extent, residual.digest) else None
