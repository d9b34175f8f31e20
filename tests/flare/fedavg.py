"""NVFlare's real FedAvg, selector and persistors, with sites that are function calls. A job takes milliseconds."""

import copy
import json
import time
from types import SimpleNamespace

import torch
from nvflare.apis.client import Client
from nvflare.apis.controller_spec import ClientTask
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext, FLContextManager
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.app_common.workflows.fedavg import FedAvg

from nvflare_tensor_stream.flare.job.model_notes import ModelNotes
from nvflare_tensor_stream.flare.rounds.loop import give_loop, loop_of
from nvflare_tensor_stream.flare.rounds.resume import Resumption
from nvflare_tensor_stream.journal import JOURNAL_NAME, Journal, Started

SITES = ("site-1", "site-2")


class Crash(BaseException):
    """The server's process is gone: no further event is fired."""


@ServerEngineSpec.register
class Job:
    """`train(site, task)` returns a result's params and metrics. It may raise `Crash`, or call `abort`."""

    def __init__(
        self,
        folder,
        resume,
        persistor,
        train,
        kind="FULL",
        meta=None,
        workflow=FedAvg,
        sites=SITES,
        keep_every=None,
        **arguments,
    ):
        self.kind, self.rejections, self.result_filters = kind, [], {}
        self.keep_every = keep_every
        self.app = folder / "job/app_server"
        self.app.mkdir(parents=True)
        (meta_file := folder / "job/meta.json").write_text(json.dumps({"name": "job", **(meta or {})}))
        self.train, self.persistor, self.tasks, self.panics, self.resumption = train, persistor, [], [], None
        self.signal, self.fedavg = Signal(), workflow(num_clients=len(sites), **arguments)
        parts = [persistor, IntimeModelSelector(key_metric="loss", negate_key_metric=True), self.fedavg.aggregator]
        self.run_manager = SimpleNamespace(handlers=[part for part in parts if part])
        flow = SimpleNamespace(id="fedavg", controller=self.fedavg)
        runner = SimpleNamespace(
            current_wf=flow,
            config=SimpleNamespace(workflows=[flow], task_data_filters={}, task_result_filters=self.result_filters),
        )
        roots = dict.fromkeys(("get_run_dir", "get_result_root", "get_log_root", "get_audit_root"), self.run_folder)
        self.workspace = SimpleNamespace(
            **roots, get_root_dir=lambda: str(folder), get_job_meta_path=lambda _: meta_file
        )
        private = {FLContextKey.APP_ROOT: str(self.app), ReservedKey.RUNNER: runner}
        self.contexts = FLContextManager(self, "server", "job", {}, private)
        self.sites, self.fedavg.broadcast, self.fedavg.error = sites, self.broadcast, self.note_error
        self.fedavg.get_num_standing_tasks = self.fedavg.cancel_all_tasks = lambda: 0
        self.fedavg.get_client_disconnect_time = lambda _: None
        self.resume, self.journal = resume, Journal(folder / "job" / JOURNAL_NAME)
        self.journal.add(Started(time.time(), "raw"))

    def run(self):
        fl_ctx = self.contexts.new_context()
        self.fire_event(EventType.START_RUN, fl_ctx)
        if self.resume:
            loop, notes = loop_of(self.fedavg) or give_loop(self.fedavg), ModelNotes(self.journal.add)
            self.resumption = loop.resumption = Resumption(str(self.resume), self.fedavg, self.journal, fl_ctx, notes)
        if self.keep_every:
            (loop_of(self.fedavg) or give_loop(self.fedavg)).keep_every = self.keep_every
        self.fedavg.start_controller(fl_ctx)
        self.fire_event(EventType.START_WORKFLOW, fl_ctx)
        finished = False
        try:
            self.fedavg.control_flow(self.signal, self.contexts.new_context())
            self.fire_event(EventType.END_WORKFLOW, fl_ctx)
            finished = not self.signal.triggered
        except Crash:
            pass
        if self.resumption:
            self.resumption.end_job(finished)
        return self

    def broadcast(self, task, fl_ctx, targets, *_, **__):
        if self.signal.triggered:
            raise Crash
        data = FLModelUtils.from_shareable(task.data)
        self.tasks.append((data.current_round, data.start_round, data.total_rounds))
        for site in targets:
            if self.signal.triggered:
                return
            task.before_task_sent_cb(client_task := ClientTask(Client(site, site), task), self.new_context())
            params, metrics = self.train(site, copy.deepcopy(data), self)
            meta = {"NUM_STEPS_CURRENT_ROUND": int(site[-1])}
            result = FLModel(self.kind, params, metrics=metrics, meta=meta, current_round=data.current_round)
            fl_ctx, peer, shareable = self.new_context(), FLContext(), FLModelUtils.to_shareable(result)
            shareable.set_cookie_jar(task.data.get_cookie_jar())
            peer.set_prop(FLContextKey.SHAREABLE, shareable)
            peer.set_prop(ReservedKey.IDENTITY_NAME, site)
            fl_ctx.set_peer_context(peer)
            client_task.result = shareable
            task.result_received_cb(client_task, fl_ctx)

    def fire_event(self, event, fl_ctx):
        if event == EventType.FATAL_SYSTEM_ERROR:
            self.panic(fl_ctx.get_prop(FLContextKey.EVENT_DATA), fl_ctx)
        for handler in self.run_manager.handlers:
            handler.handle_event(event, fl_ctx)

    def note_error(self, message):
        self.rejections.append(message.rpartition("for task train: ")[2])

    def panic(self, message, fl_ctx):
        self.panics.append(message)
        self.abort()

    def abort(self):
        self.signal.trigger(True)

    def get_clients(self):
        return [Client(site, site) for site in self.sites]

    def get_component(self, _):
        return self.persistor

    def get_workspace(self):
        return self.workspace

    def run_folder(self, _):
        return str(self.app.parent)

    def new_context(self):
        return self.contexts.new_context()

    @property
    def rounds(self):
        return [task[0] for task in self.tasks]

    def saved(self):
        """Each file that the persistor left, by its name."""
        from numpy import load
        from safetensors.torch import load_file

        readers = {".safetensors": load_file, ".pt": lambda p: torch.load(p, weights_only=False)["model"], ".npy": load}
        files = (path for path in sorted(self.app.parent.rglob("*")) if path.suffix in readers)
        return {path.name: readers[path.suffix](path) for path in files}
