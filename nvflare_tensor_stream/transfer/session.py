"""One client's task, as the server sees it: it answers that client's requests until the result is in."""

from __future__ import annotations

import math
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import msgpack

from .. import memory
from ..errors import PeerError, Retry, TaskOver
from ..options import Options
from ..store.folder import Folder
from ..transport.channel import in_thread
from ..transport.meter import Meter
from ..wire.manifest import Manifest
from ..wire.message import Message, expect, unpack
from ..wire.plan import Facts, Method
from .intake import Intake
from .offer import Offer, Sent, TaskData
from .replicas import Replicas

_LONGEST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    client: str
    address: str  # the client's cell; its job cells are named below it
    task_id: str
    task_name: str
    round: int | None
    training: bool


class Session:
    def __init__(
        self,
        assignment: Assignment,
        data: TaskData | None,
        replicas: Replicas,
        folder: Folder,
        options: Options,
        on_progress: Callable[[Assignment, Meter], None],
        on_done: Callable[[Assignment, Meter], None],
    ) -> None:
        self.assignment = assignment
        self.token = secrets.token_hex(16)
        self._replicas = replicas
        self._folder = folder
        self._options = options
        self._on_progress = lambda meter: on_progress(assignment, meter)
        self._on_done = on_done
        self._offer: Offer | None = None
        self._intake: Intake | None = None
        if data:
            meter = Meter("down", data.manifest.raw_bytes, self._on_progress)
            self._offer = Offer(assignment.client, data, assignment.training, replicas, options, meter)
        self._disk_bytes = data.manifest.distinct_bytes if data else 0
        self._calls: dict[str, tuple[int, Future[bytes]]] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()
        self._closed = False

    def answer(self, direction: str, request: Message) -> Message:
        if "call" in request.header:
            return self._answer_call(direction, request)
        with self._folder.needing(self._disk_bytes):
            if direction in self._reported:
                raise Retry("the transfer is already complete")
            if direction == "down":
                return Message({}, self._offered().read(request.field("first", int), request.field("count", int)))
            self._taken().assembly.accept(request.field("first", int), request.frames)
            return Message({})

    def count(self, direction: str, wire_bytes: int) -> None:
        if transfer := self._offer if direction == "down" else self._intake:
            transfer.meter.count(wire_bytes)

    def take_result(self, manifest: Manifest) -> dict[Any, Any]:
        intake = self._taken()
        with self._folder.needing(intake.nbytes):
            content = intake.take(manifest)
        if self._offer and self.assignment.training:
            keys = {
                spec.name: sent.key for spec, sent in zip(self._offer.manifest.specs, self._offer.sent, strict=False)
            }
            changed: list[bool] = []
            for spec, entry in zip(manifest.specs, intake.entries, strict=True):
                repeats = entry.method in (Method.COPY, Method.TIED)
                changed.append(changed[entry.ref] if repeats else entry.method.has_pieces)
                if changed[-1] and spec.name in keys:
                    self._replicas.note_changed(keys[spec.name])
        return content

    def close(self) -> None:
        memory.note_garbage(self._disk_bytes)
        self._closed = True
        self._offer = self._intake = None
        self._calls = {}

    def _answer_call(self, direction: str, request: Message) -> Message:
        """Starts a call the first time that it is asked for. A reply with no frame means that it is still running."""
        number, name = request.field("call", int), request.field("name", str)
        with self._lock:
            last, future = self._calls.get(direction, (-1, None))
            if future is None or number != last:
                if number < last or (future and not future.done()):
                    raise Retry("a request came out of order")
                if len(request.frames) != 1:
                    raise PeerError("a call has no arguments")
                arguments = expect(unpack(request.frames[0]), list, "a call's arguments")
                future = in_thread(lambda: msgpack.packb(self._call(direction, name, arguments)))
                self._calls[direction] = number, future
        if not wait([future], min(_LONGEST_WAIT_SECONDS, self._options.timeout / 16)).done:
            return Message({})
        return Message({}, [future.result()])

    def _call(self, direction: str, name: str, arguments: list[Any]) -> Any:
        if direction in self._reported:
            raise PeerError("the transfer is already complete")
        match direction, name, arguments:
            case "up", "begin", [str(tag), int(count), int(nbytes), int(raw_bytes)] if not self._intake:
                return self._begin(tag[:64], count, nbytes, raw_bytes)
        with self._folder.needing(self._disk_bytes):
            match direction, name, arguments:
                case "down", "plan", [int(first), holds]:
                    return self._offered().plan(first, holds, self._check)
                case "up", "declare", [int(first), rows]:
                    return self._declare(first, rows)
                case "up", "verify", []:
                    return self._taken().verify()
                case _, "done", [int(retries), float(error), int(peak_bytes)]:
                    return self._done(direction, retries, error, peak_bytes)
        raise PeerError(f"the call {name[:40]!r} is unknown, out of place, or has the wrong arguments")

    def _begin(self, tag: str, count: int, nbytes: int, raw_bytes: int) -> None:
        meter = Meter("up", max(raw_bytes, 0), self._on_progress)
        sent = self._offer.sent if self._offer else []
        # A training result needs none of these, and must not keep last round's replicas alive.
        replicas = {} if self.assignment.training else self._replicas.held_by(self.assignment.client)
        held = {digest: Sent(key, blob, Facts(digest, False, False)) for digest, (key, blob) in replicas.items()}
        with self._folder.needing(nbytes):
            self._intake = Intake(tag, count, nbytes, sent, held, self._folder, self._options, meter)
        self._disk_bytes = max(self._disk_bytes, nbytes)

    def _declare(self, first: int, rows: Any) -> bool:
        intake = self._taken()
        if not intake.declare(first, rows, self._check):
            return False
        for entry in intake.entries[first:]:
            if entry.method == Method.HELD and self.assignment.training:
                offer = self._offered()
                sent, spec = offer.sent[entry.ref], offer.manifest.specs[entry.ref]
                self._replicas.note_unchanged(self.assignment.client, sent.key, spec, sent.source, sent.facts)
        return True

    def _done(self, direction: str, retries: int, error: float, peak_bytes: int) -> float:
        if direction == "down":
            meter = self._offered().meter
            self._offered().close()
        else:
            meter = self._taken().meter
            meter.error = error if math.isfinite(error) else 0.0
        self._reported.add(direction)
        meter.retries, meter.site_peak_bytes = retries, peak_bytes
        meter.stop()
        self._on_done(self.assignment, meter)
        return meter.error

    def _check(self) -> None:
        if self._closed:
            raise TaskOver("the server no longer waits for this task")

    def _offered(self) -> Offer:
        offer = self._offer
        self._check()
        if offer is None:
            raise PeerError("the task has no tensors")
        return offer

    def _taken(self) -> Intake:
        intake = self._intake
        self._check()
        if intake is None:
            raise PeerError("the result arrived without its tensors")
        return intake
