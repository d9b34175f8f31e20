"""One client's task, as the server sees it: it answers that client's calls until the result is in."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...codecs import TABLE
from ...errors import PeerError
from ...options import Options
from ...scratch.folder import Folder
from ...system import collector
from ...wire.calls import DOWN, UP, Call, Finish, Identify, Opening, Pull, Push, Reply, Request, Taken, Verdict
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.records import Reason, count_fallbacks
from ...wire.states import Move, Stage, after
from ..link.host import Host
from ..link.meter import Meter
from .ahead import Ahead
from .download import ServedDownload
from .feed import Stream
from .replicas import Replicas
from .results import Result
from .sources import Assignment, TaskData
from .upload import Bases, ReceivedUpload


class Shared(NamedTuple):
    """What all of a job's sessions use."""

    folder: Folder
    options: Options
    replicas: Replicas
    ahead: Ahead
    on_progress: Callable[[Assignment, Meter], None]
    on_done: Callable[[Assignment, Meter], None]


class Session:
    def __init__(self, assignment: Assignment, data: TaskData | None, shared: Shared) -> None:
        self.assignment = assignment
        self.token = secrets.token_urlsafe(16)
        self.used = False
        self._shared = shared
        self._stage = Stage.ASSIGNED
        self._download: ServedDownload | None = None
        self._upload: ReceivedUpload | None = None
        self._meters: dict[str, Meter] = {}
        self._disk_bytes = data.manifest.distinct_bytes if data else 0
        if data:
            meter = self._meter(DOWN, data.manifest.raw_bytes)
            with shared.folder.needing(self._disk_bytes):
                self._download = ServedDownload(assignment, data, shared.replicas, shared.options, meter)
        self._next_model, self.stream = shared.ahead.open(assignment) if data else (None, None)
        self._earlier: Stream | None = None  # what the site was sent ahead of this task
        self._hosts = {
            direction: Host(partial(self._run, direction), shared.options.timeout) for direction in (DOWN, UP)
        }

    @property
    def is_outlined(self) -> bool:
        return self._next_model is not None

    def start(self) -> None:
        """Notes that the site has turned to this task."""
        self.used, self._earlier = True, self._shared.ahead.retire(self.assignment.client, self.stream)

    def answer(self, direction: str, request: Request, call: Call) -> Reply:
        return self._hosts[direction].answer(request, call)

    def count(self, direction: str, wire_bytes: int) -> None:
        if meter := self._meters.get(direction):
            meter.count(wire_bytes)

    def take_result(self, manifest: Manifest) -> Result:
        upload, download = self._upload, self._download
        if self._stage != Stage.UPLOADED or upload is None:
            raise PeerError("the result arrived without its tensors")
        result = upload.take(manifest)
        if download and self.assignment.training:
            sent = download.manifest
            bases = {spec.name: download.sent.get(sent.ties.get(index, index)) for index, spec in enumerate(sent.specs)}
            for index, (spec, stored) in enumerate(zip(manifest.specs, result.stored, strict=True)):
                if stored.changed and (base := bases.get(spec.name)):
                    self._shared.replicas.note_changed(base.key, index in upload.exact)
                    if upload.reasons.get(index) == Reason.MASK:
                        self._shared.replicas.note_needed_exactly(base.key)
        return result

    def close(self) -> None:
        collector.note_garbage(self._disk_bytes)
        for host in self._hosts.values():
            host.close()
        if self._download:
            self._download.close()
        self._download = self._upload = self._next_model = self._earlier = self.stream = None

    def _run(self, direction: str, call: Call) -> Reply:
        if isinstance(call, Push) and direction == UP:
            self._stage = after(self._stage, Move.PUSH)
            if not self._meters.get(UP):
                self._open(expect(call.opening, Opening, "the upload's opening"))
        with self._shared.folder.needing(self._disk_bytes):
            download, upload = self._download, self._upload
            if direction == DOWN and download and isinstance(call, Identify):
                self._stage = after(self._stage, Move.IDENTIFY)
                return download.identify(call)
            if direction == DOWN and download and isinstance(call, Pull):
                self._stage = after(self._stage, Move.PULL)
                return download.pull(call)
            if direction == DOWN and download and isinstance(call, Finish):
                self._stage = after(self._stage, Move.FINISH_DOWN)
                download.finish(self._earlier)
                self._earlier = None
                if self.assignment.training:
                    self._shared.ahead.compare(download)
                return self._report(download.meter, call)
            if direction == UP and upload and isinstance(call, Push):
                upload.push(call.data[0])
                return Taken()
            if direction == UP and upload and isinstance(call, Finish):
                return self._finish_upload(upload, call)
        raise PeerError(f"a {type(call).__name__.lower()} has no place in this task's {direction}load")

    def _open(self, opening: Opening) -> None:
        shared, task = self._shared, self.assignment
        # A training result needs no replica, since its task has its bases.
        bases = Bases(
            self._download.sent if self._download else {}, {} if task.training else shared.replicas.held_by(task.client)
        )
        meter = self._meter(UP, opening.raw_bytes)
        with shared.folder.needing(opening.distinct_bytes):
            self._upload = ReceivedUpload(opening, bases, task.packed, shared.folder, shared.options, meter)
        self._disk_bytes = max(self._disk_bytes, opening.distinct_bytes)
        if model := self._next_model:
            model.download = model.download or self._download
            self._upload.report_to(model.arrivals, task.client)

    def _finish_upload(self, upload: ReceivedUpload, call: Finish) -> Verdict:
        following = after(self._stage, Move.FINISH_UP)
        again, wrong = upload.verdict()
        if again or wrong:
            return Verdict(again, wrong, 0.0)
        for sent in upload.unchanged.values() if self.assignment.training else ():
            self._shared.replicas.note_unchanged(self.assignment.client, sent.key, sent.source, sent.quantisable)
        self._stage = following
        upload.meter.error = call.error if math.isfinite(call.error) else 0.0
        if TABLE[self._shared.options.codec].lossy:
            upload.meter.fallbacks = count_fallbacks(upload.reasons.values())
        return self._report(upload.meter, call)

    def _meter(self, direction: str, raw_bytes: int) -> Meter:
        meter = self._meters[direction] = Meter(
            direction, raw_bytes, partial(self._shared.on_progress, self.assignment)
        )
        return meter

    def _report(self, meter: Meter, call: Finish) -> Verdict:
        meter.retries, meter.site_peak_bytes, meter.site_disk_bytes = call.retries, call.peak_bytes, call.disk_bytes
        meter.stop()
        self._shared.on_done(self.assignment, meter)
        if self.assignment.packed:  # no model is in memory, so messages are most of what the server uses
            collector.trim()
        return Verdict([], [], meter.error)
