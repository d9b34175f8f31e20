"""A site fetches the next model's tensors while it uploads its result, and afterwards while it waits for a task.

The tensors go into files of their own, beside the site's copies. The next download names them to the server like any
copy, so a fetch that fails, is cut short or brings something else costs only bytes.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from functools import partial

from ...codecs.base import Readable
from ...errors import PeerError, TaskOver, TensorStreamError
from ...options import Options
from ...scratch.blobs import Blob, Extent, Space, Unchecked
from ...scratch.folder import Folder
from ...system.workers import workers
from ...wire.calls import DOWN, Chunk, Pull
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.records import Entry, Method
from ..link.caller import Caller
from ..link.meter import Meter
from ..link.threads import in_thread
from ..receiving import Callbacks, Rebuild, Receiver, Sink

log = logging.getLogger(__name__)

# While the server has nothing ready, the site asks again after this share of the time since it last had something.
_PAUSE_SHARE = 1 / 4
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.02, 1.0


class Prefetch:
    """Fetches the next model on its own thread. `manifest` and `bases` are the current task's manifest and copies."""

    def __init__(
        self, manifest: Manifest, bases: Mapping[str, Blob | None], folder: Folder, caller: Caller, options: Options
    ) -> None:
        self.meter = Meter(DOWN, manifest.raw_bytes)
        self._specs, self._bases, self._caller = manifest.specs, bases, caller
        self._space = Space(folder)
        self._receiver = Receiver(options.codec, self.meter, workers(options.threads))
        self._whole: dict[int, Blob] = {}
        self._is_wanted = threading.Event()  # the next task has come
        self._ended = threading.Event()
        in_thread(self._run)

    def finish(self) -> dict[str, Blob]:
        """Fetches all that the server has ready, and returns the tensors that have arrived whole."""
        self._is_wanted.set()
        self._ended.wait()
        return {self._specs[index].name: blob for index, blob in self._whole.items()}

    def cancel(self) -> None:
        self._caller.close()
        self._is_wanted.set()

    def _run(self) -> None:
        try:
            with contextlib.suppress(TaskOver):
                self._pull()
            self._receiver.flush()
        except (TensorStreamError, OSError) as error:
            log.info("the rest of the next model will come with its task: %s", error)
        finally:
            self._receiver.close()
            self._caller.close()
            self.meter.wire_bytes = self._caller.wire_bytes
            self._ended.set()

    def _pull(self) -> None:
        """Keeps the window full while the server has more, and otherwise asks now and then."""
        caller, is_behind, asked = self._caller, False, 0.0
        heard, last_calls = time.monotonic(), deque[bool]()  # which calls were made after the next task had come
        while True:
            pause = min(max(_PAUSE_SHARE * (asked - heard), _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)
            left = asked + pause - time.monotonic()
            if caller.has_room() and (is_behind or left <= 0 or self._is_wanted.is_set()):
                last_calls.append(self._is_wanted.is_set())
                caller.send(Pull([], caller.room), caller.room)
                asked = time.monotonic()
            elif not caller.in_flight:
                self._is_wanted.wait(left)
            elif not caller.has_room() or caller.has_reply(left):
                chunk = expect(caller.receive(), Chunk, "the reply to a pull")
                self._receiver.feed(chunk.data[0], self._begin)
                is_behind, heard = not chunk.drained, time.monotonic() if chunk.data[0] else heard
                if last_calls.popleft() and chunk.drained:
                    return

    def _begin(self, entry: Entry) -> Sink:
        index, plan = entry.position, entry.plan
        if index >= len(self._specs) or entry.form != self._specs[index].form or index in self._whole:
            raise PeerError("an entry contradicts the manifest, or is of a tensor that has come already")
        is_copy = plan.method == Method.COPY
        blob = self._whole.get(plan.ref) if is_copy else self._bases.get(self._specs[index].name)
        base: Readable | None = Unchecked(blob.extent) if blob and (is_copy or blob.digest == plan.base) else None
        if base is None and (is_copy or plan.base):
            return Callbacks(lambda *_: None, lambda _: None)
        extent = self._space.take(entry.form.nbytes)
        rebuild = Rebuild(entry, base, extent)
        return Callbacks(rebuild.put, partial(self._end, index, rebuild, extent))

    def _end(self, index: int, rebuild: Rebuild, extent: Extent, checksum: bytes) -> None:
        if rebuild.digest.value() == checksum:
            self._whole[index] = Blob(extent, checksum)
