"""A client's end of every transfer of a job. It makes all the calls, in both directions."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...codecs import Target
from ...errors import StorageError
from ...options import LEAN_CHUNK_BYTES, MAX_CHUNK_BYTES, Options
from ...scratch.buffers import Buffers
from ...scratch.cache_rules import JobCache
from ...scratch.copies import Copies
from ...scratch.folder import DiskFile, Folder
from ...scratch.pages import WarmPages
from ...system import collector, memory
from ...system.workers import workers
from ...wire.calls import DOWN, UP, Finish, Verdict
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.ticket import Ticket
from ..link.caller import Caller, Link
from ..link.meter import Meter
from ..link.threads import Pool
from ..link.window import Window
from .cache_lookup import LocalModel
from .destinations import Destinations, Recipient
from .download import Download, Received
from .result_pass import Settings
from .upload import Outgoing, Upload

Send = Callable[[bytearray, float], Any]


class Client:
    """What lasts from one task to the next."""

    def __init__(self, folder: Folder, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.clock = clock
        self.options = options
        self.cache: JobCache | None = None
        self.hub_cache: Callable[[str], Sequence[LocalModel]] | None = None  # what the site has of a named model
        self.buffers = Buffers()
        self.pages = WarmPages()
        self.pool = Pool()
        self.windows = {DOWN: Window(LEAN_CHUNK_BYTES), UP: Window(MAX_CHUNK_BYTES)}
        self.trainer_peak_bytes = 0  # of a trainer in a process of its own
        self._copies: Copies | None = None

    def open(self, ticket: Ticket, aborted: Callable[[], bool], on_progress: Callable[[Meter], None]) -> ClientTask:
        if self._copies is None or self._copies.run != ticket.run:
            self._copies = Copies(self.folder, ticket.run)
            for window in self.windows.values():
                window.slow = ticket.slow
        self._copies.take_back()
        self._copies.sweep()
        self.windows[UP].most_chunk_bytes = min(max(ticket.message_bytes, LEAN_CHUNK_BYTES), MAX_CHUNK_BYTES)
        return ClientTask(self, self._copies, ticket, aborted, on_progress)

    def is_slow(self) -> bool:
        """Whether exact tensors are to be compressed. A download that brought nothing has not measured its half."""
        return any(window.slow for window in self.windows.values())

    def end_task(self) -> None:
        """Deletes the files that only the last task needed, and whatever its trainer left in the folder."""
        if self._copies:
            self.pages.keep(self._copies.take_back())
            self._copies.sweep()

    def close(self) -> None:
        self.buffers.take([])
        self.pages.keep([])
        self.pool.close()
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
        self.spare_files: list[DiskFile] = []
        self._stamps: dict[Path, tuple[int, int]] = {}

    def download(self, manifest: Manifest, send: Send, *, external: bool = False) -> tuple[list[Any], Meter]:
        """`external` says that the tensors are for a trainer in a process of its own."""
        options = self._client.options
        with self._transfer(DOWN, manifest, send) as (caller, meter):
            client, recipient = self._client, Recipient(external, self._ticket.training)
            places = Destinations(manifest, client.folder, client.buffers, client.pages, recipient)
            download = Download(manifest, self._ticket.training, self._copies, places, workers(options.threads))
            if (models := self._first_models()) or client.cache:
                download.look_up(client.cache.open() if client.cache else None, models, caller)
            download.run(caller, options, meter)
            client.pages.release(math.inf)  # the trainer's result may need their room
            meter.error = self._finish(caller, meter).error
            tensors = places.tensors()
        self._received = download.received()
        self.spare_files = places.spare
        self._stamps = _stamps(file.path for file in places.files())
        return tensors, meter

    def hold(self, files: Iterable[DiskFile]) -> None:
        """The trainer has put its result in these."""
        self._copies.lend(files)

    def check_files(self) -> None:
        """A view changes with its file, so none may have been written to. Deleting one does no harm."""
        for path, stamp in _stamps(self._stamps).items():
            if stamp != self._stamps[path]:
                raise StorageError(
                    f"the working file {path} was changed while the trainer had its tensors, so the result may be "
                    "wrong. Keep other programs out of that folder"
                )

    def upload(self, result: Outgoing, send: Send) -> Meter:
        manifest, training = result.manifest, self._ticket.training
        self._client.buffers.note_returned(result.tensors)
        with self._transfer(UP, manifest, send) as (caller, meter):
            options = self._client.options
            target = Target(self._ticket.error, options.bits or 0.0, unbiased=True)
            settings = Settings(options, target, workers(options.threads), caller.is_slow)
            upload = Upload(result, self._received, self._ticket, self._copies, settings)
            meter.advance(manifest.raw_bytes - manifest.distinct_bytes, skipped=True)
            indices = list(manifest.distinct)
            while indices:
                upload.push(indices, caller, meter)
                indices = upload.left_to_send(self._finish(caller, meter))
            if training:
                upload.commit()
        return meter

    def _first_models(self) -> Sequence[LocalModel]:
        """After its first task a site holds all that training has not changed."""
        copies, find = self._copies, self._client.hub_cache
        first = not (copies.trained or copies.changing or copies.evaluated)
        return find(self._ticket.hub_model) if find and first and self._ticket.hub_model else ()

    @contextlib.contextmanager
    def _transfer(self, direction: str, manifest: Manifest, send: Send) -> Iterator[tuple[Caller, Meter]]:
        client = self._client
        link = Link(send, client.windows[direction], client.is_slow, client.pool, self._aborted, client.clock)
        caller = Caller(link, self._ticket, self._client.options)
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
        caller.send(Finish(caller.retries, meter.error, peak_bytes, disk_bytes, caller.is_slow()))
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
