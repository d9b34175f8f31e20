"""`ContextCleaner`, the component that frees a task's tensors once the task is over."""

from __future__ import annotations

import contextlib
import copy
import gc

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_event_type import AppEventType

from ... import PACKAGE
from ...options import lists_options
from ...system import collector, memory
from ...transfer.server.results import PackedParams
from ...utils import clean_task_data, clean_task_result
from ..job.events import CLIENT, SERVER, on
from ..patches import cleaning, streaming
from .base import StreamComponent
from .client_site import ClientSite
from .server_site import ServerSite


@lists_options
class ContextCleaner(StreamComponent):
    """Lets go of a task's tensors as soon as it is over, and hands the memory back to the system."""

    __module__ = PACKAGE
    role = "cleaner"
    _in_round = False

    @on(CLIENT, EventType.ABOUT_TO_START_RUN)
    @on(SERVER, EventType.START_RUN)
    def _start(self, site: ClientSite | ServerSite, fl_ctx: FLContext) -> None:
        """Freezes the objects that exist now, mostly imported code, so that collections take a tenth of the time."""
        gc.freeze()
        if isinstance(site, ClientSite) and (problem := cleaning.CLEANING.missing(fl_ctx)):
            self.system_panic(f"on {fl_ctx.get_identity_name()}, {problem}", fl_ctx)

    @on(CLIENT, EventType.END_RUN)
    @on(SERVER, EventType.END_RUN)
    def _end(self, site: ClientSite | ServerSite, fl_ctx: FLContext) -> None:
        gc.unfreeze()

    @on(CLIENT, EventType.BEFORE_TASK_DATA_FILTER)
    def _detach_task_data(self, site: ClientSite, fl_ctx: FLContext) -> None:
        """Gives the task a copy of its data, and cleans the original, which NVFlare keeps with the task's message.

        Only a leaf does this: in a hierarchy, any other client passes the message on to other clients.
        """
        if (pulled := site.pulled(fl_ctx)) and not pulled.detached and fl_ctx.get_prop(ReservedKey.IS_LEAF):
            pulled.detached = True
            twin = copy.copy(fl_ctx.get_prop(FLContextKey.TASK_DATA))
            with contextlib.suppress(ValueError):  # it is not a DXO
                clean_task_data(fl_ctx)
            cleaning.replace_task_data(fl_ctx, twin)

    @on(CLIENT, EventType.BEFORE_PULL_TASK)
    def _collect(self, site: ClientSite, fl_ctx: FLContext) -> None:
        collector.collect()

    @on(SERVER, EventType.AFTER_PROCESS_SUBMISSION)
    def _forget_result(self, site: ServerSite, fl_ctx: FLContext) -> None:
        """Drops the context's hold on a result's tensors. It cleans a copy, as a workflow may keep the original."""
        result = copy.copy(fl_ctx.get_prop(FLContextKey.TASK_RESULT))
        dxo = result.get("DXO") if isinstance(result, dict) else None
        if isinstance(dxo, dict) and isinstance(dxo.get("data"), PackedParams):  # a read would unpack the tensors
            result["DXO"] = {**dxo, "data": {}}
        fl_ctx.set_prop(FLContextKey.TASK_RESULT, result, private=True, sticky=False)
        with contextlib.suppress(ValueError):  # it is not a DXO
            clean_task_result(fl_ctx)
        fl_ctx.get_peer_context().remove_prop(FLContextKey.SHAREABLE, force_removal=True)

    @on(SERVER, EventType.BEFORE_PROCESS_TASK_REQUEST, AppEventType.BEFORE_AGGREGATION)
    def _sweep(self, site: ServerSite, fl_ctx: FLContext) -> None:
        """Samples the peak memory, releases the transfers of tasks that are over, and collects garbage."""
        memory.peak_bytes()
        for task in site.server.assignments():
            if streaming.standing_task(fl_ctx, task.task_id) is None:
                site.server.release(task.client, task.task_id)
        if self._in_round:
            collector.collect_young()  # each of NVFlare's replies to a site leaves a buffer of 1 MiB in a cycle
        else:
            collector.collect(however_little=True)  # no site's result stays on the disk

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _start_round(self, site: ServerSite, fl_ctx: FLContext) -> None:
        """Collects garbage as a round starts, which is when a collection frees the most and holds up no client."""
        self._end_round(site, fl_ctx)
        self._in_round = True

    @on(SERVER, EventType.END_WORKFLOW)
    def _end_round(self, site: ServerSite, fl_ctx: FLContext) -> None:
        self._in_round = False
        self._sweep(site, fl_ctx)
