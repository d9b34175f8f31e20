"""One task, as a client sees it: a download, and later an upload."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import memory
from ..options import Options
from ..store.buffers import Buffers
from ..store.folder import Folder
from ..store.holdings import Holdings
from ..transport.channel import Channel, Link
from ..transport.meter import Meter
from ..wire.manifest import Manifest
from ..wire.message import expect
from ..wire.tensors import TensorBytes
from .download import Download, Received
from .ticket import Ticket
from .upload import Upload


class ClientTask:
    def __init__(
        self,
        ticket: Ticket,
        folder: Folder,
        buffers: Buffers,
        options: Options,
        aborted: Callable[[], bool],
        on_progress: Callable[[Meter], None],
    ) -> None:
        self._ticket = ticket
        self._buffers = buffers
        self._options = options
        self._aborted = aborted
        self._on_progress = on_progress
        self._received: dict[str, Received] = {}
        self._holdings = Holdings(folder, ticket.run)
        self._holdings.settle(ticket.counted)
        self._holdings.sweep(reuse=True)

    def download(self, packed_manifest: Any, link: Link) -> tuple[dict[Any, Any], Meter]:
        manifest = Manifest.parse(packed_manifest, self._options)
        with self._transfer("down", manifest, manifest.distinct_bytes, link) as (channel, meter):
            download = Download(manifest, self._ticket.training, self._holdings, channel, self._options, meter)
            content = download.run(self._buffers)
        self._received = download.received
        return content, meter

    def upload(self, manifest: Manifest, sources: Sequence[TensorBytes], content: str | None, link: Link) -> Meter:
        training = self._ticket.training
        most_disk = manifest.distinct_bytes + sum(4 * spec.count for spec in manifest.specs)
        with self._transfer("up", manifest, most_disk, link) as (channel, meter):
            Upload(
                manifest, sources, content, self._received, training, self._holdings, channel, self._options, meter
            ).run()
        return meter

    @contextlib.contextmanager
    def _transfer(
        self, direction: str, manifest: Manifest, disk_bytes: int, link: Link
    ) -> Iterator[tuple[Channel, Meter]]:
        channel = Channel(link, self._ticket.token, self._options.timeout, self._aborted)
        meter = Meter(direction, manifest.raw_bytes, self._on_progress)
        memory.peak_bytes()
        memory.note_garbage(manifest.distinct_bytes)
        with self._holdings.folder.needing(disk_bytes):
            try:
                yield channel, meter
            finally:
                self._holdings.sweep(reuse=False)
        error = channel.call("done", channel.retries, meter.error, memory.peak_bytes())
        meter.error = expect(error, float, "the server's last answer")
        meter.wire_bytes, meter.retries = channel.wire_bytes, channel.retries
        meter.stop()
