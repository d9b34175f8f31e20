"""`TensorReceiver`, the component that puts streamed tensors back into a task or a result."""

from __future__ import annotations

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.decomposer import DictDecomposer

from ... import PACKAGE
from ...errors import StorageError, TaskOver
from ...options import lists_options
from ...transfer.client.client import ClientTask
from ...transfer.server.results import PackedParams
from ...wire.calls import DOWN
from ...wire.manifest import Manifest
from ...wire.message import expect
from ..job.events import CLIENT, SERVER, on
from ..job.failures import explain
from ..messages.envelope import FAILURE_KEY, KEY, LASTING_KEY, replace_content
from ..messages.payload import join, join_result
from ..monitoring.monitor import log
from ..trainer.handover.job_side import is_external
from .base import StreamComponent
from .client_site import ClientSite
from .server_site import ServerSite


@lists_options
class TensorReceiver(StreamComponent):
    """Rebuilds incoming tensors, all or nothing, before this site's filters run."""

    __module__ = PACKAGE
    role = "receiver"

    @on(CLIENT, EventType.BEFORE_TASK_DATA_FILTER)
    def _receive_task(self, site: ClientSite, fl_ctx: FLContext) -> None:
        pulled, shareable = site.open_task(fl_ctx), fl_ctx.get_prop(FLContextKey.TASK_DATA)
        if pulled is None or pulled.failure or KEY not in shareable:
            return
        try:
            transfers = expect(pulled.transfers, ClientTask, "the task's ticket")
            manifest = Manifest.parse(shareable[KEY], site.options)
            tensors, meter = transfers.download(manifest, site.link(DOWN, fl_ctx), external=is_external(fl_ctx))
            replace_content(shareable, join(manifest, enumerate(tensors)))
            site.log_transfer(meter, fl_ctx)
        except Exception as error:
            site.stop_task(error, fl_ctx)

    @on(SERVER, EventType.START_RUN)
    def _let_results_be_saved(self, site: ServerSite, fl_ctx: FLContext) -> None:
        fobs.register(DictDecomposer(PackedParams))

    @on(SERVER, EventType.BEFORE_TASK_RESULT_FILTER)
    def _receive_result(self, site: ServerSite, fl_ctx: FLContext) -> None:
        result: Shareable = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        site.measure_result(fl_ctx)
        if KEY not in result:  # an error reply, or a result without tensors
            return
        client, task_id = fl_ctx.get_peer_context().get_identity_name(), fl_ctx.get_prop(FLContextKey.TASK_ID)
        try:
            replace_content(result, join_result(site.server.take_result(client, task_id, result[KEY])))
        except Exception as error:  # NVFlare would log the error and pass the envelope on
            replace_content(result, {})
            result.set_return_code(ReturnCode.EXECUTION_RESULT_ERROR)
            if isinstance(error, TaskOver):
                site.ignore(client, task_id)
                log.info(f"ignored a result from {client}: {error}")
            else:
                fl_ctx.set_prop(FAILURE_KEY, explain(error), private=True, sticky=False)
                fl_ctx.set_prop(LASTING_KEY, isinstance(error, StorageError), private=True, sticky=False)
