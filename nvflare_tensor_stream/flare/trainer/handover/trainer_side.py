"""Takes tasks from files and puts results in files, in a trainer's process. It imports torch only for torch tensors."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ....errors import Retry, StorageError, TensorStreamError
from ....scratch.blobs import Extent
from ....scratch.buffers import Buffers
from ....scratch.folder import Folder
from ....scratch.quota import Quota
from ....scratch.views import bytes_of, tensors_of
from ....system.workers import Workers, workers
from ....wire.manifest import Manifest
from ....wire.message import decode, encode
from ...messages.cell import cell_link
from ...messages.envelope import HANDOVER, content_of
from ...messages.payload import join, split
from ...patches import conversion, frameworks, trainer
from .. import hooks
from .references import allocate as allocate_in
from .references import put_in_files, references, resolve, with_content

_REPLY_SECONDS = 10.0


def install() -> None:
    hooks.install(frameworks.EXTERNAL)
    if trainer.IN_TRAINER.is_available(None):
        trainer.intercept(_SIDE, _SIDE.introduce)


def allocate(sizes: dict[int, int]) -> dict[int, Extent] | None:
    """Returns places for the current task's result, or None if it does not go through files."""
    return _SIDE.allocate(sizes)


class _JobsFolder(Folder):
    def _make(self) -> None:
        """Does nothing. Only the job process makes the folder, which may be another container's, or already deleted."""


class TrainerSide:
    """Stands in for `FLModelUtils`, which turns each task into a model, and each model into a result."""

    _folder: Folder
    _workers: Workers

    def __init__(self) -> None:
        self._buffers = Buffers()
        self._by_files = False  # the current task's result is to go back through files

    def introduce(self, cell: Any, address: str) -> None:
        """Shows the job process that both see one folder, by making a file in it. Until then no task comes by file."""
        send = cell_link(cell, address, HANDOVER)
        with contextlib.suppress(Retry):
            self._introduce(lambda **fields: decode(send(bytearray(encode(fields)), _REPLY_SECONDS), dict, "a reply"))

    def from_shareable(self, shareable: Shareable) -> FLModel:
        self._by_files = bool(shareable.get_header(HANDOVER))
        if HANDOVER in shareable:
            shareable = with_content(shareable, self._task(*resolve(shareable, self._folder)))
        return FLModelUtils.from_shareable(shareable)

    def allocate(self, sizes: dict[int, int]) -> dict[int, Extent] | None:
        if not self._by_files:
            return None
        with self._folder.needing(sum(sizes.values())):
            self._folder.note_foreign_files()
            return allocate_in(sizes, self._folder)

    def to_shareable(self, model: FLModel) -> Shareable:
        """Returns a model as a result, with its tensors in files if the task's header asks for that.

        A failure goes to the job process as the result, so the trainer lives on and the server learns the cause.
        """
        result, start, problem = FLModelUtils.to_shareable(model), time.monotonic(), None
        if not self._by_files:
            return result
        try:
            manifest, tensors = split(content_of(result))
            self._buffers.note_returned(tensors)
            self._buffers.start_keeping()
            if tensors:
                self._folder.note_foreign_files()
                extents = put_in_files(manifest, tensors, self._folder, self._workers)
                result = with_content(result, references(manifest, extents))
        except TensorStreamError as error:
            result, problem = with_content(result, {}), error
        said = {"problem": problem and str(problem), "of_the_disk": isinstance(problem, StorageError)}
        result.set_header(HANDOVER, {"seconds": time.monotonic() - start, **said})
        return result

    def _introduce(self, call: Callable[..., Any]) -> None:
        site = call()
        self._folder = _JobsFolder(
            Path(os.fsdecode(site["folder"])), site["max_disk_bytes"] and Quota(site["max_disk_bytes"])
        )
        self._workers = workers(site["threads"])
        try:
            proof = self._folder.create(0)
        except (OSError, TensorStreamError) as error:
            call(problem=getattr(error, "strerror", None) or str(error))
        else:
            call(proof=proof.name)
            if conversion.CONVERSION.is_available(None):
                conversion.keep_kinds()

    def _task(self, manifest: Manifest, extents: dict[int, Extent]) -> dict[Any, Any]:
        """Returns a task's content as views of files, but in memory for tensors that the trainer writes in place."""
        specs, ties = manifest.specs, manifest.ties
        written = {index for index in extents if specs[index].name in self._buffers.written}
        memory = self._buffers.take(
            [spec.nbytes * (ties.get(i, i) in written and i not in manifest.aliases) for i, spec in enumerate(specs)]
        )
        for _ in self._workers.map(lambda i: extents.pop(i).read_into(memory[i]), written, lambda i: len(memory[i])):
            pass
        data = bytes_of(manifest, extents, memory)
        self._buffers.note_given(specs, data)
        return join(manifest, enumerate(tensors_of(manifest, data)))


_SIDE = TrainerSide()
