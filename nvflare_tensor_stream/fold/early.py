"""Folds a round's results while they are still arriving, so that the next model can be sent ahead.

It works from what the uploads have announced, before any result has been accepted. The mean uses its work only if the
accepted results turn out to be the very same, and otherwise folds them afresh. Either way the model has the same bits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ..checkpoint.ties import left_out
from ..codecs.base import Span
from ..errors import PayloadError, StorageError
from ..tensors.spec import WEIGHTS_PREFIX, Spec
from ..transfer.link.threads import in_thread
from ..transfer.server.arrivals import Announced, Halted, Incoming
from ..transfer.server.next_model import NextModel
from ..wire.calls import Outline
from .folding import Layout, Output
from .mean import Begun, Mean
from .pieces import is_moved
from .slots import Operand, Slot, Term, in_batches


class SettledRound(NamedTuple):
    """What the aggregator has settled for a round."""

    mean: Mean  # starts from the global model, and has no result in it
    output: Output
    last: Layout | None  # the previous round's layout, which this round is expected to repeat
    weights: dict[str, float]  # each site's weight
    wanted: Callable[[str], bool]


class _SitePart(NamedTuple):
    """What one site has announced for one tensor."""

    site: str
    result: Announced
    position: int  # the index, in the result, of the tensor that travels for this name
    spec: Spec
    weight: float

    def incoming(self) -> Incoming | None:
        return self.result.tensors.get(self.position)


class _LeftToMean(Exception):
    """A tensor is left for the mean to fold."""


class EarlyFold:
    """Folds a round's uploads as they arrive, on a thread of its own.

    `settle` is given each site's outline, and may raise `Halted`. `on_halt` is told why the work ended early.
    """

    def __init__(
        self, model: NextModel, settle: Callable[[dict[str, Outline]], SettledRound], on_halt: Callable[[str], None]
    ) -> None:
        self._model = model
        self._begun: Begun | None = None
        self._is_awaited = False
        self._ended = threading.Event()
        in_thread(lambda: self._run(settle, on_halt))

    def hand_over(self) -> Begun | None:
        """Returns the work done so far, once all results are in. The rest is faster on all the pool's threads."""
        self._is_awaited = True
        self._model.arrivals.close()
        self._ended.wait()
        begun, self._begun = self._begun, None
        return begun

    def _run(self, settle: Callable[[dict[str, Outline]], SettledRound], on_halt: Callable[[str], None]) -> None:
        try:
            results = self._model.arrivals.results()
            self._fold(results, settle({site: result.outline for site, result in results.items()}))
        except Halted as halted:
            if str(halted):
                on_halt(str(halted))
        except PayloadError:
            on_halt("a result has a value that cannot be averaged")
        except (OSError, StorageError):
            self._begun = None
            on_halt("the server's disk is full or has failed")
        except Exception as error:  # the mean will meet the same error, and fail the round for it
            self._begun = None
            on_halt(f"the fold met a {type(error).__name__}")
        finally:
            self._model.end()
            self._ended.set()

    def _fold(self, results: dict[str, Announced], round: SettledRound) -> None:
        mean, model, parts = round.mean, self._model, _parts(results, round)
        layout = mean.expected_layout(round.output, round.last)
        model.open(mean.room_for(round.output.optimizer))
        self._begun = begun = Begun(mean.begin(layout, round.output), {})
        seen: set[Hashable] = set()
        for name in parts:
            if self._is_awaited and model.goes_ahead:
                return
            terms = self._wait(parts[name], 0, 1)[1]
            slot = mean.empty_slot(name, [part.weight for part in parts[name]])
            slot.terms = [term for term in terms if not mean.is_unchanged(slot, term)]
            content: Any = tuple((term.tensor.data, term.weight) for term in slot.terms)
            batches, data = self._batches(name, slot, parts[name], round, begun), begun.folding.file.extent(name)
            plans = [each.plan for each in map(_SitePart.incoming, parts[name]) if each]
            is_new = bool(content) and content not in seen
            try:
                source = model.offer(str(name), slot.current.spec, data, batches, plans, is_new=is_new)
            except _LeftToMean:
                continue
            seen.add(content)
            if source:
                begun.folding.sources[name] = source

    def _batches(
        self, name: str, slot: Slot, parts: list[_SitePart], round: SettledRound, begun: Begun
    ) -> Iterator[list[Span]]:
        """Folds a tensor's pieces as they come, and yields the byte spans of each batch once it is written."""
        mean, pieces, done, is_sifted = round.mean, list(slot.pieces()), 0, False
        if name in round.output.parameters:
            coming = (piece for number, piece in enumerate(pieces) if self._wait(parts, number + 1, len(pieces)))
            if is_moved(slot, coming) != (name in begun.folding.layout.trained):
                raise _LeftToMean
        while done < len(pieces):
            ready, terms = self._wait(parts, done + 1, len(pieces))
            if not (is_sifted or all(mean.is_unchanged(slot, term) or mean.is_safe(slot, term) for term in terms)):
                (ready, terms), is_sifted = self._wait(parts, len(pieces), len(pieces)), True
                changes, unsettled = mean.sift((name, slot, term) for term in terms)
                if unsettled:
                    raise _LeftToMean
                slot.terms = sorted((term for _, term in changes), key=lambda term: term.site)
            lot, done = pieces[done:ready], ready
            begun.folding.write(in_batches(((name, slot), piece) for piece in lot))
            yield [(first * slot.current.spec.itemsize, count * slot.current.spec.itemsize) for first, count in lot]
        begun.slots[name] = slot

    def _wait(self, parts: list[_SitePart], least: int, count: int) -> tuple[int, list[Term]]:
        """Waits until `least` of a tensor's `count` pieces have come from each site. The last needs the checksum too.

        Returns how many pieces have come, and the sites' terms as far as they are known.
        """

        def look() -> tuple[int, list[Term]] | None:
            found = [each for each in map(_SitePart.incoming, parts) if each]
            ready = min((count if each.whole else min(each.pieces, count - 1) for each in found), default=count)
            return (ready, list(map(_term, parts, found))) if len(found) == len(parts) and ready >= least else None

        return self._model.arrivals.wait(look)


def _term(part: _SitePart, incoming: Incoming) -> Term:
    operand = Operand(part.spec, incoming.stored.data, incoming.stored, incoming.peak)
    return Term(operand, part.result.outline.differences, part.weight, part.site)


def _parts(results: dict[str, Announced], round: SettledRound) -> dict[str, list[_SitePart]]:
    """Returns what the sites have announced for each of the model's tensors, in the order in which they will come."""
    parts: dict[str, list[_SitePart]] = {}
    specs = round.mean.specs()
    for site, result in sorted(results.items()):
        weights = (index for index, spec in enumerate(result.specs) if spec.name.startswith(WEIGHTS_PREFIX))
        indices = {result.specs[index].key: index for index in weights if round.wanted(result.specs[index].key)}
        indices |= {name: indices[given] for name, given in left_out(round.mean.ties, indices) if round.wanted(name)}
        for name, index in indices.items() if round.weights[site] else ():
            if name not in specs or specs[name].shape != result.specs[index].shape:
                raise Halted(f"the result of {site} has other tensors than the model")
            part = _SitePart(site, result, result.ties.get(index, index), result.specs[index], round.weights[site])
            parts.setdefault(name, []).append(part)
    return parts | {name: [] for name in specs if name not in parts}
