"""`TensorSender`, the component that takes the tensors out of a task or a result and streams them."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from nvflare.apis.dxo import MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.app_common.abstract.fl_model import FLModel

from ... import PACKAGE
from ...errors import PayloadError, TaskOver
from ...options import lists_options
from ...policy.plan import WEIGHTS
from ...tensors.spec import TensorBytes
from ...transfer.client.upload import Outgoing
from ...transfer.server.sources import TaskData, digests_of
from ...wire.calls import UP
from ..job.events import CLIENT, SERVER, on
from ..messages.envelope import KEY, content_of, model_kind, replace_content
from ..messages.payload import find_tensors, split
from ..monitoring.monitor import log, numbers_in
from ..patches import running, streaming
from ..rounds.contributions import steps_of
from .base import StreamComponent
from .client_site import ClientSite
from .filter_turns import Turn
from .server_site import ServerSite

_UNFILTERED = "nvflare_tensor_stream_unfiltered"
_RETURNED = "nvflare_tensor_stream_returned"


@dataclass
class _Unfiltered:
    """A task's tensors before the server's filters."""

    tensors: list[TensorBytes]
    digests: dict[Hashable, bytes] | None = None  # keyed by each tensor's memory; set only if the task has filters
    turn: Turn | None = None


@lists_options
class TensorSender(StreamComponent):
    """Streams this site's outgoing tensors once its filters have run: task data on the server, results on a client."""

    __module__ = PACKAGE
    role = "sender"

    @on(SERVER, EventType.BEFORE_TASK_DATA_FILTER)
    def _note_unfiltered(self, site: ServerSite, fl_ctx: FLContext) -> None:
        """Remembers the tensors as the workflow made them, to tell afterwards which ones a filter has changed."""
        name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if not site.options.streams(name):
            return
        unfiltered = _Unfiltered(_carriable(content_of(fl_ctx.get_prop(FLContextKey.TASK_DATA))))
        fl_ctx.set_prop(_UNFILTERED, unfiltered, private=True, sticky=False)
        task = streaming.standing_task(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_ID))
        if task and unfiltered.tensors and streaming.filters(fl_ctx, name, results=False):
            unfiltered.turn = site.filter_turns.take(lambda: streaming.is_over(task))
            # Only the first site of a broadcast finds the values that the workflow gave.
            known = streaming.props_of(task).setdefault(_UNFILTERED, {}) if streaming.is_broadcast(task) else {}
            unfiltered.digests = known
            known.update(digests_of([t for t in unfiltered.tensors if t.memory() not in known], site.options.threads))

    @on(SERVER, EventType.AFTER_TASK_DATA_FILTER)
    def _offer_task(self, site: ServerSite, fl_ctx: FLContext) -> None:
        unfiltered = fl_ctx.get_prop(_UNFILTERED) or _Unfiltered([])
        fl_ctx.remove_prop(_UNFILTERED)
        try:
            site.assign(fl_ctx, lambda: _take_tensors(unfiltered, fl_ctx))
        finally:
            if unfiltered.turn:
                unfiltered.turn.ended = True

    @on(CLIENT, EventType.AFTER_TASK_RESULT_FILTER)
    def _send_result(self, site: ClientSite, fl_ctx: FLContext) -> None:
        pulled = site.pulled(fl_ctx)
        if pulled is None or not pulled.executed or pulled.transfers is None:
            return
        transfers, pulled.transfers = pulled.transfers, None
        result: Shareable = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        try:
            transfers.check_files()
            manifest, tensors = split(content_of(result))
            if not tensors:
                return
            kind = model_kind(result)
            outgoing = Outgoing(manifest, tensors, kind, *(_weighing(result) if kind else ()))
            site.log_transfer(transfers.upload(outgoing, site.link(UP, fl_ctx)), fl_ctx)
            envelope = {KEY: manifest.pack()}
        except Exception as error:
            message = site.report("could not send its result of", error, fl_ctx)
            (log.warning if isinstance(error, TaskOver) else log.error)(message)
            envelope = {}
        fl_ctx.set_prop(_RETURNED, (result, dict(result)), private=True, sticky=False)
        result[ReservedHeaderKey.HEADERS] = dict(result.get(ReservedHeaderKey.HEADERS) or {})
        replace_content(result, envelope)
        if not envelope:
            result.set_return_code(ReturnCode.EXECUTION_RESULT_ERROR)

    @on(CLIENT, EventType.AFTER_SEND_TASK_RESULT)
    def _restore_result(self, site: ClientSite, fl_ctx: FLContext) -> None:
        """Puts back the content of the Shareable that the executor returned, since the executor may have kept it."""
        if returned := fl_ctx.get_prop(_RETURNED):
            result, content = returned
            result.clear()
            result.update(content)
            fl_ctx.remove_prop(_RETURNED)


def is_streamed(fl_ctx: FLContext) -> bool:
    """Tells whether the site has a `TensorSender`. Without one, NVFlare would fail to serialise `MappedWeights`."""
    return any(isinstance(handler, TensorSender) for handler in running.handlers(fl_ctx))


def _take_tensors(unfiltered: _Unfiltered, fl_ctx: FLContext) -> TaskData | None:
    shareable: Shareable = fl_ctx.get_prop(FLContextKey.TASK_DATA)
    manifest, tensors = split(content_of(shareable))
    if not tensors:
        return None
    weights = model_kind(shareable) == WEIGHTS
    replace_content(shareable, {KEY: manifest.pack()})
    task = streaming.standing_task(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_ID))
    audience = streaming.targets(task) if task and streaming.is_broadcast(task) else []
    notes = streaming.props_of(task).setdefault(KEY, {}) if audience and unfiltered.digests is None else None
    replaced, turn = _replaced(tensors, unfiltered.tensors), unfiltered.turn
    return TaskData(
        manifest, tensors, weights, audience, replaced, notes, unfiltered.digests, lambda: bool(turn and turn.shared)
    )


def _weighing(result: Shareable) -> tuple[float, dict[str, float] | None]:
    """Returns a result's count of steps, and its numeric metrics."""
    meta = from_shareable(result).get_meta_props() or {}
    metrics = meta.get(MetaKey.INITIAL_METRICS)
    return steps_of(FLModel(meta=dict(meta))), numbers_in(metrics) if isinstance(metrics, dict) else None


def _carriable(content: dict[Any, Any]) -> list[TensorBytes]:
    """Returns a payload's tensors, skipping what cannot be carried, since a filter may yet remove it."""
    tensors = []
    with contextlib.suppress(PayloadError):
        for _, tensor in find_tensors(content):
            with contextlib.suppress(PayloadError):
                tensors.append(TensorBytes("", tensor))
    return tensors


def _replaced(tensors: list[TensorBytes], unfiltered: list[TensorBytes]) -> set[int]:
    """Returns the indices of the tensors that a filter made. A new view of the workflow's own memory is not one."""
    originals = {id(tensor.tensor) for tensor in unfiltered}
    new = {index for index, tensor in enumerate(tensors) if id(tensor.tensor) not in originals}
    memories = {tensor.memory() for tensor in unfiltered} if new else set()
    return {index for index in new if tensors[index].memory() not in memories}
