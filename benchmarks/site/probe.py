"""A server component that notes the clock and the kernel's counters as rounds start and end."""

import functools
import json
import os
import time
from pathlib import Path

import psutil
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.app_event_type import AppEventType

MARKS = {
    AppEventType.ROUND_STARTED: "start",
    AppEventType.BEFORE_AGGREGATION: "gathered",
    AppEventType.AFTER_LEARNABLE_PERSIST: "saved",
    EventType.END_WORKFLOW: "end",
}


def loopback_bytes(pid: int | str = "self") -> int:
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    (line,) = [line for line in lines if line.strip().startswith("lo:")]
    return int(line.partition(":")[2].split()[0])


class Probe(FLComponent):
    def __init__(self, output: str = "", offload: bool = False, timed: bool = False):
        super().__init__()
        self.output = output
        self.offload = offload
        self.timed = timed
        self._clients = []
        if timed:
            self._time_updates()

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.START_RUN:
            self._note("server", pid=os.getpid())
        elif event_type in MARKS:
            self._note(MARKS[event_type], time=time.time(), bytes=loopback_bytes(), **self._usage(fl_ctx))
        if self.offload and event_type == AppEventType.ROUND_STARTED:
            # In the simulator the offload flag lands on the parent cell, where it does nothing.
            engine = fl_ctx.get_engine()
            flags = {key: value for key, value in engine.get_cell().get_fobs_context().items() if "offload" in key}
            engine.server.job_cell.update_fobs_context(flags)
        elif self.offload and event_type == EventType.AFTER_TASK_RESULT_FILTER:
            tensors = fl_ctx.get_prop(FLContextKey.TASK_RESULT)["DXO"]["data"].values()
            self._note("result", offloaded=all(hasattr(tensor, "materialize") for tensor in tensors))

    def _usage(self, fl_ctx):
        """CPU seconds and bytes written so far: the server's, and the mean of the clients' with their trainers'."""
        server = psutil.Process()
        if len(self._clients) < len(fl_ctx.get_engine().get_clients()):
            self._clients = [child for child in server.children() if "simulator_worker" in " ".join(child.cmdline())]
        usage = {}
        for side, processes in (("server", [server]), ("client", self._clients)):
            share = 1 / max(len(processes), 1)
            if side == "client":
                processes = [*processes, *(trainer for client in processes for trainer in client.children())]
            usage[f"{side}_cpu"] = share * sum(sum(process.cpu_times()[:2]) for process in processes)
            usage[f"{side}_written"] = share * sum(process.io_counters().write_chars for process in processes)
        return usage

    def _time_updates(self):
        """Notes how long the server takes to compare the sites' updates. The fold's own sampling is timed apart."""
        from nvflare_tensor_stream.flare.monitoring.updates import UpdateWatch

        for name in ("note_result", "note_fold", "_sample_task", "_note_weights", "_end_round"):
            setattr(UpdateWatch, name, self._timing(getattr(UpdateWatch, name)))

    def _timing(self, method):
        @functools.wraps(method)
        def timed(*arguments):
            start = time.perf_counter()
            method(*arguments)
            self._note("updates", name=method.__name__, seconds=time.perf_counter() - start)

        return timed

    def _note(self, mark, **values):
        with open(self.output, "a") as file:
            file.write(json.dumps({"mark": mark, **values}) + "\n")
