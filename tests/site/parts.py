"""Components that the simulated jobs use to note what happens."""

import threading
from pathlib import Path

import torch
from awkward import NO_TENSORS, awkward_payload
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.filter import Filter
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.workflows.model_controller import ModelController


def notes(fl_ctx):
    return Path(fl_ctx.get_workspace().get_root_dir()).absolute().parent / "notes"


def note(fl_ctx, name, value):
    notes(fl_ctx).mkdir(exist_ok=True)
    torch.save(value, notes(fl_ctx) / name, pickle_protocol=5)  # the lower protocols lose an array's byte order


def is_noted(fl_ctx, name):
    return (notes(fl_ctx) / name).exists()


class Recorder(FLComponent):
    """Notes each workflow's final model, and who answered in each of its rounds."""

    def __init__(self):
        super().__init__()
        self.answers = []

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.BEFORE_PROCESS_SUBMISSION:
            round = fl_ctx.get_prop(FLContextKey.TASK_RESULT).get_cookie(AppConstants.CONTRIBUTION_ROUND)
            self.answers.append((round, fl_ctx.get_peer_context().get_identity_name()))
        elif event_type == EventType.END_WORKFLOW:
            weights = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)["weights"]
            model = {name: torch.as_tensor(value).clone() for name, value in weights.items()}
            note(fl_ctx, fl_ctx.get_prop(FLContextKey.WORKFLOW), (model, self.answers))
            self.answers = []


class Shift(DXOFilter):
    """A server filter that gives site-1 a model of its own."""

    def __init__(self, tensor=""):
        super().__init__([DataKind.WEIGHTS], None)
        self.tensor = tensor

    def process_dxo(self, dxo, shareable, fl_ctx):
        if self.tensor in dxo.data and fl_ctx.get_peer_context().get_identity_name() == "site-1":
            return DXO(dxo.data_kind, {**dxo.data, self.tensor: dxo.data[self.tensor] + 7}, dict(dxo.meta))
        return None


class Together(Filter):
    """Holds a task on the server until two sites have asked for it, so that neither can end the job before that."""

    barrier = threading.Barrier(2)

    def process(self, shareable, fl_ctx):
        self.barrier.wait(200)
        return shareable


class Withhold(DXOFilter):
    """A client's privacy filter."""

    def __init__(self):
        super().__init__([DataKind.WEIGHTS], None)

    def process_dxo(self, dxo, shareable, fl_ctx):
        if "private" not in dxo.data:
            return None
        meta = {key: value for key, value in dxo.meta.items() if key != "initial_metrics"}
        return DXO(dxo.data_kind, {"private": dxo.data["private"].clip(-1, 1)}, meta)


class Spoil(Filter):
    """At first site-2 returns a NaN. Then the sites' names change, as when a model is wrapped for several GPUs."""

    results = 0

    def process(self, shareable, fl_ctx):
        dxo = shareable["DXO"]
        self.results += 1
        if self.results > 1:
            dxo["data"] = {f"module.{name}": value for name, value in dxo["data"].items()}
        elif fl_ctx.get_identity_name() == "site-2":
            dxo["data"]["gathered"][-1] = float("nan")
        return shareable


class Echoes(ModelController):
    """Sends payloads that are no models, and notes what comes back."""

    def __init__(self):
        super().__init__(persistor_id="")

    def run(self):
        answers = []
        for payload in (awkward_payload(), NO_TENSORS):
            task = Task("echo", DXO(DataKind.APP_DEFINED, payload).to_shareable())
            self.send_and_wait(task, self.fl_ctx, ["site-2"], abort_signal=self.abort_signal)
            answers.append(from_shareable(task.client_tasks[0].result).data)
        note(self.fl_ctx, "echoes", answers)


class Echo(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        return from_shareable(shareable).to_shareable()


class Boost(Filter):
    """Raises the model's sum in round 0, and lowers it after."""

    def process(self, shareable, fl_ctx):
        shareable["DXO"]["data"]["a"] += -0.5 if shareable.get_cookie("contribution_round") else 1
        return shareable


class RequireViews(Filter):
    """Fails a task whose tensors take the server's memory."""

    def process(self, shareable, fl_ctx):
        from nvflare_tensor_stream.checkpoint.weights import places_of

        assert all(places_of(shareable["DXO"]["data"].values())), "a model is in memory"
        return shareable
