"""The next round's model, which is offered to the sites a piece at a time as the fold makes it.

For each tensor this module foresees what the next task's download would send, and sends that now. Nothing rests on the
guess: the task names each tensor by its digest, and a site that holds another is sent the right one as usual.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from ...codecs import RAW, TABLE
from ...codecs.base import FLOATS, PIECE_VALUES, Readable, Span
from ...policy.plan import MIN_HELD_BYTES, plan_download
from ...system.workers import Workers
from ...tensors.spec import WEIGHTS_PREFIX, Spec
from ...wire.records import Entry, Method, Plan
from .arrivals import Arrivals, Halted
from .download import ServedDownload
from .feed import Feed, Offer
from .replicas import Replicas
from .sources import Source
from .step_log import Stride

Batches = Iterator[list[Span]]


class _Pieces:
    """The frames of `raw`, which are read from the new model's file."""

    def __init__(self, data: Readable) -> None:
        self.spans: list[Span] = []
        self._data = data

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, number: int) -> Any:
        return self._data.read(*self.spans[number])


class NextModel:
    """Offers the tensors that one round's fold makes to `takers`, the round's sites that are also in the next round.

    `may_send` is asked once, before the first offer.
    """

    def __init__(
        self,
        sites: Collection[str],
        takers: Collection[str],
        replicas: Replicas,
        workers: Workers,
        may_send: Callable[[], bool],
    ) -> None:
        self.takers = takers
        self.arrivals = Arrivals(sites)
        self.feed = Feed()
        self.download: ServedDownload | None = None  # any one site's download of this round's task
        self.digests: dict[str, bytes] = {}  # the digest of each tensor that the fold has made, by its name in the task
        self.goes_ahead = False
        self._replicas, self._workers, self._may_send = replicas, workers, may_send
        self._indices: dict[str, int] = {}
        self._firsts: dict[Hashable, Offer] = {}  # the first offer of each value, by its digest and form

    def open(self, needed_bytes: int) -> None:
        """Starts the offers, once every site has begun its upload. The fold's files will take `needed_bytes`."""
        results_bytes = (len(self.arrivals.sites) + 1) * self.download.manifest.raw_bytes if self.download else 0
        if not (
            self.download and self.download.has_room and self._replicas.folder.has_room(needed_bytes + results_bytes)
        ):
            raise Halted("the server has too little disk to spare")
        self._indices = {spec.name: index for index, spec in enumerate(self.download.manifest.specs)}
        self.goes_ahead = self._may_send()
        self.feed.is_ended = not self.goes_ahead

    def end(self) -> None:
        self.feed.is_ended, self.download = True, None
        self._firsts.clear()
        self.arrivals.halt()

    def offer(
        self, key: str, spec: Spec, data: Readable, batches: Batches, results: Sequence[Plan], *, is_new: bool
    ) -> Source | None:
        """Offers one tensor, and returns it as the task will find it.

        Each of `batches` is some more pieces that can be read from `data`; all are taken. `results` say how the sites
        sent the tensor. `is_new` is false if it is expected to equal its old value or an earlier tensor.
        """
        download, index = self.download, self._indices.get(WEIGHTS_PREFIX + key)
        if download is None or index is None or download.manifest.specs[index].layout != spec.layout:
            _take_all(batches)
            return None
        source = download.next_source(index, data)
        if self.goes_ahead and spec.nbytes >= MIN_HELD_BYTES:
            with contextlib.ExitStack() as offers:
                self._offer(_TensorOffers(download, index, source, self.feed, offers), batches, results, is_new)
        _take_all(batches)
        self.digests[WEIGHTS_PREFIX + key] = source.facts.digest
        return source

    def _offer(self, tensor: _TensorOffers, batches: Batches, results: Sequence[Plan], is_new: bool) -> None:
        download, index, source = tensor.download, tensor.index, tensor.source
        key, form, made = download.key_of(index), source.form, None

        def foresee(known: Source | None) -> tuple[Plan, Any]:
            wanted = download.wanted(index, known, ())
            plan, target = self._replicas.foresee(key, wanted, download.recipient, results)
            return plan if plan and plan.base else plan_download(None, wanted), target

        def send(plan: Plan, target: Any, batches: Batches) -> tuple[Offer, Stride | None] | None:
            if plan.codec == RAW:
                offer = tensor.offer(plan, pieces := _Pieces(source.data))
                for batch in batches:
                    pieces.spans += batch
                return offer, None
            stride = self._replicas.draft(key, plan, target, form, source.data)
            offer = tensor.offer(plan, stride.step.frames, stride.step.preamble)
            return (offer, stride) if stride.run(self._workers, batches) else None

        # A large tensor starts before its facts are known, unless its codec needs them.
        if is_new and form.count > PIECE_VALUES and form.element in FLOATS:
            guess, _ = foresee(None)
            if (guess.base or guess.codec == RAW) and not TABLE[guess.codec].takes_target:
                made = send(guess, None, batches)
        _take_all(batches)
        plan, target = foresee(source)
        if plan.method != Method.FRAMES or source.facts.digest == download.given(index):
            return
        if first := self._firsts.get((source.facts.digest, form)):
            tensor.offer(Plan(Method.COPY, ref=first.entry.position)).digest = first.digest
            return
        if not (made and (made[1].follows(plan, target) if made[1] else plan.codec == RAW)):
            made = send(plan, target, iter([list(form.pieces())]))
        if made:
            offer, stride = made
            self._replicas.note_draft(key, source, stride if plan.base else None)
            offer.reason, offer.digest = plan.reason, (stride and stride.digest) or source.facts.digest
            if stride:
                offer.loss = stride.step.loss
                offer.reason = plan.final_reason(stride.step.masked)
            self._firsts[source.facts.digest, form] = offer


class _TensorOffers:
    """Puts one tensor's offers in the feed. Each is settled when the next is made, or when `stack` closes."""

    def __init__(
        self, download: ServedDownload, index: int, source: Source, feed: Feed, stack: contextlib.ExitStack
    ) -> None:
        self.download, self.index, self.source = download, index, source
        self._feed, self._stack = feed, stack

    def offer(self, plan: Plan, frames: Any = (), preamble: bytes = b"") -> Offer:
        self._stack.close()
        entry = Entry(self.index, self.source.form, plan, preamble)
        self._feed.offers.append(offer := Offer(self.download.manifest.specs[self.index].name, entry, frames))
        self._stack.callback(setattr, offer, "is_settled", True)
        return offer


def _take_all(batches: Batches) -> None:
    for _ in batches:
        pass
