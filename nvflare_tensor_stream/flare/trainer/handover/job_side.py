"""Hands a task from the site's job process to a trainer in a process of its own, and takes the result back."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable, make_reply
from nvflare.app_common.executors.client_api_executor import ClientAPIExecutor, ExecutionMode

from .... import PACKAGE
from ....errors import ConfigError, PayloadError, StorageError, TensorStreamError
from ....journal import FILES, NVFLARE
from ....scratch.blobs import Extent
from ....scratch.views import bytes_of, tensors_of
from ....system import memory
from ....system.units import duration
from ....system.workers import workers
from ....tensors.spec import is_torch, widened
from ....tensors.tree import map_leaves
from ....transfer.client.client import Client, ClientTask
from ....wire.handover import HandoverFigures
from ....wire.manifest import Manifest
from ....wire.message import decode, encode
from ...messages.cell import serve
from ...messages.envelope import HANDOVER, content_of, replace_content
from ...messages.payload import join, split
from ...patches import handover, running
from .references import is_file_name, put_in_files, references, resolve, with_content

log = logging.getLogger(PACKAGE)

_STARTUP = str(Path(__file__).with_name("startup"))
_APART = (ExecutionMode.EXTERNAL_PROCESS, ExecutionMode.ATTACH)
_NOT_LOADED = (
    "it did not load this package. It may be in another container, or have been started with `python -I` or with "
    "another PYTHONPATH"
)


@dataclass
class _HandedTask:
    obstacle: str | None  # why the task goes by NVFlare's own transfer, or None if it goes through files
    transfers: ClientTask
    seconds: float = 0.0
    returned: float | None = None  # when the trainer's result came, which NVFlare may then still have to fetch
    converted: set[Any] = field(default_factory=set)  # the paths of tensors that NVFlare's transfer took as arrays


class JobSide:
    """Hands a site's streamed tasks to a trainer in another process, through files where the trainer can use them.

    `report(what, error, fl_ctx)` tells the server why a task failed, and returns the message.
    """

    def __init__(self, client: Client, report: Callable[[str, Exception, FLContext], str], fl_ctx: FLContext) -> None:
        self._client = client
        self._report = report
        self._obstacles: dict[str, str | None] = {}  # by trainer's address: why it cannot use files, or None
        self._task: _HandedTask | None = None
        self._warned: set[str] = set()
        self._needs_package = False
        modes = set(map(_mode, running.handlers(fl_ctx))).intersection(_APART)
        self._on = bool(modes) and handover.HANDOVER.is_available(fl_ctx)
        if self._on and ExecutionMode.EXTERNAL_PROCESS in modes:
            cell = fl_ctx.get_engine().get_cell()
            serve(cell, HANDOVER, partial(self._answer, cell.get_fqcn()))
            sys.path.insert(0, _STARTUP)  # NVFlare gives a trainer this process's path

    def begin(self, transfers: ClientTask, fl_ctx: FLContext, *, needs_package: bool = False) -> None:
        """Prepares a streamed task's hand-over. With `needs_package`, a trainer without this package is refused."""
        self._needs_package |= needs_package
        executor, self._task = running.executor(fl_ctx), None
        if _mode(executor) == ExecutionMode.ATTACH:
            self._task = _HandedTask("it was started outside the job, in attach mode", transfers)
            if self._on:
                _to_arrays(fl_ctx.get_prop(FLContextKey.TASK_DATA), self._task.converted, fl_ctx)
        elif _mode(executor) == ExecutionMode.EXTERNAL_PROCESS:
            self._task = task = _HandedTask("this release of NVFlare lacks a name that is needed", transfers)
            if self._on:
                handover.surround_next_task(executor, partial(self._run, task), partial(_add_seconds, task))

    def end(self, fl_ctx: FLContext) -> None:
        """Ends an executed task's hand-over. Its figures go to the server with the result, as a public property."""
        task, self._task = self._task, None
        if task is None:
            return
        if task.converted:
            _to_tensors(fl_ctx.get_prop(FLContextKey.TASK_RESULT), task.converted)
        site, name = fl_ctx.get_identity_name(), fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if task.obstacle and task.obstacle not in self._warned:
            self._warned.add(task.obstacle)
            log.warning(f"{site} cannot hand tensors to its trainer through files: {task.obstacle}")
        seconds = task.seconds + (time.monotonic() - task.returned if task.returned else 0)
        way = "by NVFlare's own transfer" if task.obstacle else "through files"
        log.info(f"{site} handed over task {name} {way}" + (f", in {duration(seconds)}" if task.returned else ""))
        figures = HandoverFigures(NVFLARE if task.obstacle else FILES, seconds, self._client.trainer_peak_bytes)
        fl_ctx.set_prop(HANDOVER, asdict(figures), private=False, sticky=False)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            sys.path.remove(_STARTUP)

    def _answer(self, own_address: str, origin: str, request: Any) -> bytearray:
        """Tells a trainer where the working folder is, and notes whether the trainer has shown that it can use it."""
        if not origin.startswith(f"{own_address}."):
            raise TensorStreamError("only this site's trainer may ask for its folder")
        fields, folder, options = decode(request, dict, "a request"), self._client.folder, self._client.options
        with contextlib.suppress(OSError):  # the download will say what is wrong
            folder.prepare()
        if fields:
            seen = is_file_name(proof := fields.get("proof")) and (folder.path / str(proof)).exists()
            cause = fields.get("problem", "it sees another folder under that name")
            self._obstacles[origin] = None if seen else f"it cannot use the folder {folder.path} ({cause})"
        site = {
            "folder": os.fsencode(folder.path),
            "max_disk_bytes": options.max_disk_bytes,
            "threads": options.threads,
        }
        return bytearray(encode(site))

    def _run(self, task: _HandedTask, call: handover.TrainerCall, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        address, pid, run = call
        task.obstacle, start, failing = self._obstacles.get(address, _NOT_LOADED), time.monotonic(), "could not receive"
        try:
            if self._needs_package and address not in self._obstacles:
                raise ConfigError(f"the trainer cannot go on with its schedule in a resumed job, since {_NOT_LOADED}")
            if task.obstacle:
                _to_arrays(shareable, task.converted, fl_ctx)
            outgoing = shareable if task.obstacle else give(shareable, self._client)
            _add_seconds(task, time.monotonic() - start)
            with memory.watching(pid, self._note_trainer_bytes):
                result = run(outgoing)
            task.returned, failing = time.monotonic(), "could not send its result of"
            if not task.obstacle:
                _add_seconds(task, take(result, self._client, task.transfers))
            return result
        except TensorStreamError as error:
            log.error(self._report(failing, error, fl_ctx))
            return make_reply(ReturnCode.EXECUTION_RESULT_ERROR)

    def _note_trainer_bytes(self, nbytes: int) -> None:
        self._client.trainer_peak_bytes = max(self._client.trainer_peak_bytes, nbytes)


def give(task: Shareable, client: Client) -> Shareable:
    """Puts a task's tensors in files, and returns what goes to the trainer in place of the task."""
    (manifest, tensors), outgoing = split(content_of(task)), with_content(task)
    outgoing.set_header(HANDOVER, True)
    if tensors:
        extents = put_in_files(manifest, tensors, client.folder, workers(client.options.threads))
        replace_content(outgoing, references(manifest, extents))
        # NVFlare keeps the task until it ends. With views, it does not keep the tensors that a filter made.
        with client.folder.needing(manifest.distinct_bytes):
            replace_content(task, _viewed(manifest, extents))
    return outgoing


def take(result: Shareable, client: Client, transfers: ClientTask) -> float:
    """Gives the trainer's result its tensors, and returns the seconds that the trainer took to write them."""
    said = result.get(ReservedHeaderKey.HEADERS, {}).pop(HANDOVER, {})
    client.folder.note_foreign_files()
    if said.get("problem"):
        raise (StorageError if said["of_the_disk"] else PayloadError)(said["problem"])
    if HANDOVER in result:
        with client.folder.needing(0):
            manifest, extents = resolve(result, client.folder)
            transfers.hold(extent.file for extent in extents.values())
            replace_content(result, _viewed(manifest, extents))
    return float(said.get("seconds", 0))


def _to_arrays(task: Shareable, converted: set[Any], fl_ctx: FLContext) -> None:
    """Turns a task's torch tensors into arrays if the executor exchanges NumPy, and adds their paths to `converted`.

    In that format NVFlare carries no torch tensor. So bf16 travels as fp32, as NVFlare's own persistor sends it.
    """

    def convert(path: Any, leaf: Any) -> Any:
        if not is_torch(leaf):
            return leaf
        converted.add(path)
        return widened(leaf).numpy(force=True)

    if handover.exchanges_arrays(running.executor(fl_ctx)):
        replace_content(task, map_leaves(content_of(task), convert))


def _to_tensors(result: Shareable, converted: set[Any]) -> None:
    """Turns a result's arrays at the `converted` paths back into torch tensors.

    The other sites return tensors there, and the stock aggregator cannot add an array to a tensor.
    """
    import torch

    def convert(path: Any, leaf: Any) -> Any:
        return torch.from_numpy(leaf) if path in converted and isinstance(leaf, np.ndarray) else leaf

    replace_content(result, map_leaves(content_of(result), convert))


def _viewed(manifest: Manifest, extents: dict[int, Extent]) -> dict[Any, Any]:
    return join(manifest, enumerate(tensors_of(manifest, bytes_of(manifest, extents))))


def is_external(fl_ctx: FLContext) -> bool:
    """Tells whether the current task is for a trainer in another process."""
    return _mode(running.executor(fl_ctx)) in _APART


def uses_client_api(fl_ctx: FLContext) -> bool:
    """Tells whether the current task is for a script that uses NVFlare's Client API."""
    return _mode(running.executor(fl_ctx)) is not None


def _mode(executor: Any) -> str | None:
    return executor.execution_mode if isinstance(executor, ClientAPIExecutor) else None


def _add_seconds(task: _HandedTask, seconds: float) -> None:
    task.seconds += seconds
