"""A workflow and an executor that meet one fault after another, on real cells."""

import os
import signal
import threading
import time
from collections import Counter

import torch
from arithmetic import SIZE, noise
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.workflows.model_controller import ModelController
from parts import is_noted, note

from nvflare_tensor_stream.flare.messages.cell import CHANNEL

VICTIM = "site-1"
# It is small enough to be quantised, and irregular enough that its upload lasts until the faults begin.
CHANGE = torch.randint(-4, 5, (8 * SIZE,), generator=torch.Generator().manual_seed(0)) / 32


def model(name):
    """The job lists the second tensor as exact, so each fault meets both ways of travelling."""
    return {
        key: torch.cat([noise(name, index + first) for index in range(8)]) for key, first in (("w", 0), ("exact", 8))
    }


class Mishaps(ModelController):
    def __init__(self):
        super().__init__(persistor_id="")

    def run(self):
        outcomes = {}
        for name in (
            "warm",
            "lossy",
            "raises",
            "no_download",
            "no_upload",
            "uncarriable",
            "late",
            "recovered",
            "killed",
        ):
            results = outcomes[name] = {}
            task = self._task(name, results)
            enough = 2 if name in ("late", "killed") else 3
            self.broadcast_and_wait(task, self.fl_ctx, None, enough, 2 * (enough == 2), self.abort_signal)
            note(self.fl_ctx, "outcomes", outcomes)
            note(self.fl_ctx, f"closed-{name}", True)
        self.broadcast(self._task("aborted", {}), self.fl_ctx, ["site-2"])
        while not is_noted(self.fl_ctx, "crawling"):
            time.sleep(0.1)
        self.fl_ctx.get_prop(FLContextKey.RUNNER).abort(self.fl_ctx)

    def _task(self, name, results):
        def keep(client_task, fl_ctx):
            code = client_task.result.get_return_code()
            got = from_shareable(client_task.result).data if code == "OK" else {}
            results[client_task.client.name] = {key: value.clone() for key, value in got.items()} or code

        return Task(name, DXO(DataKind.WEIGHTS, model(name)).to_shareable(), result_received_cb=keep)


class Unlucky(Executor):
    """Adds `CHANGE` to the model, and interferes with its own site's messages."""

    def __init__(self):
        super().__init__()
        self.executed = []
        self.sent = Counter()
        self.lock = threading.Lock()

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.START_RUN:
            self.site, self.fl_ctx = fl_ctx.get_identity_name(), fl_ctx
            cell = fl_ctx.get_engine().get_cell().core_cell
            cell.add_outgoing_request_filter(CHANNEL, "*", self._interfere)
        elif event_type == EventType.BEFORE_TASK_DATA_FILTER:
            self.task = fl_ctx.get_prop(FLContextKey.TASK_NAME)

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        self.executed.append(task_name)
        note(fl_ctx, f"executed-{self.site}", self.executed)
        weights = from_shareable(shareable).data
        mishap = task_name if self.site == VICTIM else None
        if mishap == "raises":
            raise ValueError("the trainer broke")
        while mishap == "late" and not is_noted(fl_ctx, "closed-late"):
            time.sleep(0.1)
        trained = {key: value + CHANGE for key, value in weights.items()}
        if mishap == "uncarriable":
            trained["w"] = weights["w"].to_sparse()
        return DXO(DataKind.WEIGHTS, trained).to_shareable()

    def _interfere(self, message):
        """A reply from a filter stops the message."""
        topic = message.get_header("cn__topic")
        with self.lock:
            self.sent[self.task, topic] += 1
            count = self.sent[self.task, topic]
        if self.task == "aborted":
            note(self.fl_ctx, "crawling", True)
            # The server's refusal would end the transfer too, so no request gets there before the abort is seen here.
            while not self.fl_ctx.get_run_abort_signal().triggered:
                time.sleep(0.1)
            time.sleep(1)
        if self.site != VICTIM or count < 4:
            return None
        if (self.task, topic) == ("killed", "task_result"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.task == "lossy" and count % 3 == 0:
            message.payload = bytes(message.payload[:-1]) + bytes([message.payload[-1] ^ 1])
        cut = (self.task, topic) in (("no_download", "task_data"), ("no_upload", "task_result"))
        return message if cut or (self.task == "lossy" and count % 5 == 0) else None
