"""Components that note what the streaming components do to NVFlare's own objects."""

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.executors.client_api import in_process_backend
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from parts import note

from nvflare_tensor_stream import DiskAggregator
from nvflare_tensor_stream.flare.messages.payload import find_tensors
from nvflare_tensor_stream.flare.patches import pacing, running


def tensors_in(shareable):
    return len(list(find_tensors(dict(shareable))))


def workflow_of(fl_ctx):
    return fl_ctx.get_prop(FLContextKey.RUNNER).config.workflows[0].controller


class Watcher(FLComponent):
    """It comes after the streaming components, so it sees each event as they leave it."""

    def __init__(self):
        super().__init__()
        self.seen = {"called": [], "left in the result": [], "given to the trainer": []}

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.START_WORKFLOW:
            workflow = workflow_of(fl_ctx)
            self.seen["task checks"] = workflow._task_check_period, workflow.communicator._task_check_period
            self._note_calls()
        elif event_type == EventType.BEFORE_TASK_EXECUTION:
            self.seen["trainer checks"] = in_process_backend._RESULT_POLL_INTERVAL
            self.seen["given to the trainer"].append(tensors_in(fl_ctx.get_prop(FLContextKey.TASK_DATA)))
        elif event_type == EventType.AFTER_PROCESS_SUBMISSION:
            self.seen["left in the result"].append(tensors_in(fl_ctx.get_prop(FLContextKey.TASK_RESULT)))
        elif event_type == EventType.END_RUN:
            if running.is_server(fl_ctx):
                self._note_missing(fl_ctx)
            note(fl_ctx, fl_ctx.get_identity_name() if not running.is_server(fl_ctx) else "server", self.seen)

    def _note_calls(self):
        send = CoreCell.fire_and_forget

        def noting(cell, channel, topic, targets, *args, **kwargs):
            if "tensor_stream" in channel:
                self.seen["called"] += [target.partition(".")[0] for target in targets]
            return send(cell, channel, topic, targets, *args, **kwargs)

        CoreCell.fire_and_forget = noting

    def _note_missing(self, fl_ctx):
        communicator = workflow_of(fl_ctx).communicator
        period = vars(communicator).pop("_task_check_period")
        self.seen["missing"] = pacing.TASK_CHECKS.missing(fl_ctx)
        communicator._task_check_period = period


class NotingAggregator(DiskAggregator):
    """Notes whether each result was still packed once it had been accepted."""

    def __init__(self):
        super().__init__()
        self.packed = []

    def accept_model(self, model):
        super().accept_model(model)
        self.packed.append(bool(hasattr(model.params, "packed") and model.params.packed()))
        note(self.fl_ctx, "packed", self.packed)
