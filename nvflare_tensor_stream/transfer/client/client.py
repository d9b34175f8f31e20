"""A client's end of every transfer of a job. It makes all the calls, in both directions."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...codecs import RAW, Target
from ...errors import StorageError
from ...options import LEAN_CHUNK_BYTES, MAX_CHUNK_BYTES, Options
from ...scratch.buffers import Buffers
from ...scratch.cache_rules import JobCache
from ...scratch.copies import Copies
from ...scratch.folder import DiskFile, Folder
from ...system import collector, memory
from ...system.workers import workers
from ...wire.calls import DOWN, UP, Finish, Verdict
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.ticket import Ticket
from ..link.caller import Caller, Link
from ..link.meter import Meter
from ..link.threads import Pool
from ..link.window import MOST_BYTES, Window
from .cache_lookup import LocalModel
from .destinations import Destinations, TaskUse
from .download import Download, Received
from .prefetch import Prefetch
from .result_pass import Settings
from .upload import Outgoing, Upload

Send = Callable[[bytearray, float], Any]


class Client:
    """A site's state that lasts from one task to the next. `open` starts a task."""

    def __init__(self, folder: Folder, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.clock = clock
        self.options = options
        self.cache: JobCache | None = None
        self.hub_cache: Callable[[str], Sequence[LocalModel]] | None = None  # what the site has of a named model
        self.buffers = Buffers()
        self.pool, self.prefetch_pool = Pool(), Pool()
        self.prefetch: Prefetch | None = None  # set from an upload's start until the next download
        self.windows = {DOWN: Window(LEAN_CHUNK_BYTES), UP: Window(MAX_CHUNK_BYTES)}
        self.trainer_peak_bytes = 0  # the peak memory of a trainer in a process of its own
        self._copies: Copies | None = None

    def open(self, ticket: Ticket, aborted: Callable[[], bool], on_progress: Callable[[Meter], None]) -> ClientTask:
        if self._copies is None or self._copies.run != ticket.run:
            self._copies = Copies(self.folder, ticket.run)
        self._copies.take_back()
        self.windows[UP].most_chunk_bytes = min(max(ticket.message_bytes, LEAN_CHUNK_BYTES), MAX_CHUNK_BYTES)
        for window in self.windows.values():
            window.most_slack_bytes = ticket.slack_bytes or MOST_BYTES
        return ClientTask(self, self._copies, ticket, aborted, on_progress)

    def end_task(self) -> None:
        """Deletes the files that only the last task needed, and whatever its trainer left in the folder."""
        if self._copies:
            self._copies.take_back()

    def close(self) -> None:
        self.buffers.take([])
        if self.prefetch:
            self.prefetch.cancel()
        self.pool.close()
        self.prefetch_pool.close()
        self.folder.remove()


class ClientTask:
    """One task: a download, and later an upload."""

    def __init__(
        self,
        client: Client,
        copies: Copies,
        ticket: Ticket,
        aborted: Callable[[], bool],
        on_progress: Callable[[Meter], None],
    ) -> None:
        self._client = client
        self._copies = copies
        self._ticket = ticket
        self._aborted = aborted
        self._on_progress = on_progress
        self._received: dict[str, Received] = {}
        self._source: tuple[Manifest, Send] | None = None  # the download's manifest, and how its calls were sent
        self._stamps: dict[Path, tuple[int, int]] = {}

    def download(self, manifest: Manifest, send: Send, *, external: bool = False) -> tuple[list[Any], Meter]:
        """Returns the task's tensors and the meter. `external` says that the trainer has a process of its own."""
        options = self._client.options
        with self._transfer(DOWN, manifest, send) as (caller, meter):
            client, training = self._client, self._ticket.training
            prefetch, client.prefetch = client.prefetch, None
            ahead = prefetch.finish() if prefetch else {}
            recipient = TaskUse(external, sum(blob.extent.nbytes for blob in ahead.values()))
            keeps_bases = self._make_room(manifest.distinct_bytes) and options.codec != RAW
            places = Destinations(manifest, client.folder, client.buffers, recipient)
            download = Download(manifest, training, self._copies, places, workers(options.threads), ahead, keeps_bases)
            if (models := self._first_models()) or client.cache:
                download.look_up(client.cache.open() if client.cache else None, models, caller)
            download.run(caller, options, meter)
            meter.error = self._finish(caller, meter).error
            tensors = places.tensors()
        if prefetch:
            meter.absorb(prefetch.meter, 0)
        self._received, self._source = download.received(), (manifest, send)
        self._stamps = _stamps(file.path for file in places.files())
        return tensors, meter

    def hold(self, files: Iterable[DiskFile]) -> None:
        """Keeps the files in which the trainer has put its result, until the task ends."""
        self._copies.lend(files)

    def check_files(self) -> None:
        """Raises `StorageError` if a file that the trainer views has been written to. Deleting one does no harm."""
        for path, stamp in _stamps(self._stamps).items():
            if stamp != self._stamps[path]:
                raise StorageError(
                    f"the working file {path} was changed while the trainer had its tensors, so the result may be "
                    "wrong. Keep other programs out of that folder"
                )

    def upload(self, result: Outgoing, send: Send) -> Meter:
        manifest, training = result.manifest, self._ticket.training
        self._client.buffers.note_returned(result.tensors)
        opposite = self._client.windows[DOWN] if self._start_prefetch() else None
        with self._transfer(UP, manifest, send, opposite) as (caller, meter):
            options = self._client.options
            target = Target(self._ticket.error, options.bits or 0.0, unbiased=True)
            settings = Settings(options, target, workers(options.threads), final=self._ticket.outlined)
            upload = Upload(result, self._received, self._ticket, self._copies, settings)
            meter.advance(manifest.raw_bytes - manifest.distinct_bytes, skipped=True)
            indices = list(manifest.distinct)
            while indices:
                upload.push(indices, caller, meter)
                indices = upload.left_to_send(self._finish(caller, meter))
            if training:
                upload.commit()
        return meter

    def _start_prefetch(self) -> bool:
        """Starts to fetch the next model, if the server offers it and the folder has room for it."""
        client, ticket = self._client, self._ticket
        if client.prefetch:
            client.prefetch.cancel()
        client.prefetch = None
        with contextlib.suppress(OSError):  # the upload will say what is wrong
            if ticket.ahead and self._source and client.folder.has_room(self._source[0].raw_bytes):
                (manifest, send), windows = self._source, client.windows
                link = Link(send, windows[DOWN], client.prefetch_pool, self._aborted, client.clock, windows[UP])
                caller = Caller(link, ticket.ahead, ticket.message_bytes, client.options)
                bases = {name: received.copy for name, received in self._received.items()}
                client.prefetch = Prefetch(manifest, bases, client.folder, caller, client.options)
        return client.prefetch is not None

    def _make_room(self, nbytes: int) -> bool:
        """Tells whether there is room for exact bases. If there is none, the copies that only save bytes give way."""
        copies = self._copies
        if self._client.folder.has_room(nbytes) or (self._ticket.training and not copies.evaluated):
            return True
        if not self._ticket.training:
            copies.trained = {name: blob for name, blob in copies.trained.items() if name not in copies.changing}
            copies.save()
        return False

    def _first_models(self) -> Sequence[LocalModel]:
        """Returns the local models to search, in a site's first task only. Later its copies serve instead."""
        copies, find = self._copies, self._client.hub_cache
        first = not (copies.trained or copies.changing or copies.evaluated)
        return find(self._ticket.hub_model) if find and first and self._ticket.hub_model else ()

    @contextlib.contextmanager
    def _transfer(
        self, direction: str, manifest: Manifest, send: Send, opposite: Window | None = None
    ) -> Iterator[tuple[Caller, Meter]]:
        client = self._client
        link = Link(send, client.windows[direction], client.pool, self._aborted, client.clock, opposite)
        caller = Caller(link, self._ticket.token, self._ticket.message_bytes, client.options)
        meter = Meter(direction, manifest.raw_bytes, self._on_progress)
        memory.peak_bytes()
        collector.note_garbage(manifest.distinct_bytes)
        with self._copies.folder.needing(manifest.distinct_bytes):
            self._copies.forget_missing()
            collector.allow_for(len(manifest.specs))
            try:
                yield caller, meter
            except BaseException:
                self._copies.sweep()
                raise
            finally:
                collector.restore()
                caller.close()
        meter.wire_bytes, meter.retries = caller.wire_bytes, caller.retries
        meter.stop()

    def _finish(self, caller: Caller, meter: Meter) -> Verdict:
        peak_bytes = memory.peak_bytes() + self._client.trainer_peak_bytes
        disk_bytes = self._client.folder.usage.peak_bytes()
        caller.send(Finish(caller.retries, meter.error, peak_bytes, disk_bytes))
        while caller.in_flight > 1:
            caller.receive()
        return expect(caller.receive(), Verdict, "the server's last answer")


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            stamps[path] = status.st_size, status.st_mtime_ns
    return stamps
