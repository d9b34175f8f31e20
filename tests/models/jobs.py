"""Whole jobs in one process: NVFlare's server runner, and scripts that use its real Client API. No tensor is streamed.

With several sites, a script is started anew for each task. With one, it runs through the whole job.
"""

import copy
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.client import api as flare
from nvflare.client.api_spec import CLIENT_API_KEY
from nvflare.client.in_process.api import InProcessClientAPI
from nvflare.fuel.data_event.data_bus import DataBus
from safetensors.torch import load_file

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg, SafetensorsPersistor, client
from nvflare_tensor_stream.flare.messages.envelope import KEY, MODEL_KEY
from nvflare_tensor_stream.flare.patches import frameworks
from nvflare_tensor_stream.flare.trainer import fit, hooks
from nvflare_tensor_stream.flare.trainer.session import TrainerSession
from nvflare_tensor_stream.flare.trainer.site_model import ModelAtSite
from nvflare_tensor_stream.journal import Failure
from nvflare_tensor_stream.reporting import verdict
from nvflare_tensor_stream.reporting.summary import load_summary
from nvflare_tensor_stream.site_settings import SiteSettings
from nvflare_tensor_stream.wire.message import encode

from ..command import records, wait_until
from ..flare import runner


def play(script, tasks, answer, site="site-1", transfer="FULL"):
    """Runs a script as a new trainer. `tasks` yields each task's name and Shareable, and `answer` gets each result."""
    names = {"train_task_name": "train", "eval_task_name": "validate", "submit_model_task_name": "submit_model"}
    exchange = {"exchange_format": "pytorch", "server_expected_format": "pytorch", "transfer_type": transfer, **names}
    api = InProcessClientAPI({"site_name": site, "job_id": "job", "TASK_EXCHANGE": exchange})

    def go_on():
        name, task = next(tasks, (None, None))
        api.meta["TASK_NAME"], api.stop = name, task is None
        return task and FLModelUtils.from_shareable(task)

    def next_task(timeout=None):
        api.fl_model = api.fl_model or go_on()
        return api.fl_model

    api._InProcessClientAPI__receive = next_task
    api.event_manager = SimpleNamespace(fire_event=lambda _, result: answer(copy.deepcopy(result)))
    DataBus().put_data(CLIENT_API_KEY, api)
    hooks.install(frameworks.IN_PROCESS)
    with (
        mock.patch.multiple(flare, default_context=None, context_dict={}),
        mock.patch.object(fit, "FIT", fit.TrainerFit()),
        mock.patch.object(client, "_session", TrainerSession()),
    ):
        try:
            script()
        finally:
            api.close()


class Job(runner.Runner):
    """`start` is a persistor or its checkpoint, and `loop` has the workflow's arguments."""

    def __init__(self, tmp_path, start, sites=1, rounds=2, resume=None, disk=True, transfer="FULL", **loop):
        self.root, self.results, self.transfer = Path(tempfile.mkdtemp(dir=tmp_path)), [], transfer
        self.names, self.rounds, self.lasting = runner.SITES[:sites], rounds, SiteSettings(folder=str(tmp_path))
        persistor = start if isinstance(start, PTFileModelPersistor) else SafetensorsPersistor(start)
        loop |= {"num_clients": sites, "num_rounds": rounds, "task_check_period": 0.005}
        keep_every = loop.pop("keep_every", None)
        workflow = QuorumFedAvg(aggregator=DiskAggregator() if disk else None, **loop)
        selector = IntimeModelSelector(key_metric="loss", negate_key_metric=True)
        options = {"tasks": ["none"], "keep_every": keep_every, **({"resume": str(resume)} if resume else {})}
        with mock.patch.object(runner, "SITES", self.names):
            super().__init__(self.root, workflow, persistor, options, {"min_clients": sites}, components=[selector])
        self.app = self.folder / "app_server"
        # transformers cannot load two models at once, so the script waits until the server has its own.
        wait_until(lambda: workflow.get_num_standing_tasks() or not self.thread.is_alive(), 60)

    def run(self, script):
        """Raises what the script raises."""
        try:
            if len(self.names) == 1:
                play(script, iter(lambda: self._fetch("site-1"), None), self._answer, transfer=self.transfer)
            for site in self.names * self.rounds if len(self.names) > 1 else ():
                if task := self._fetch(site):
                    play(script, iter([task]), self._answer, site, self.transfer)
            self.thread.join(20)
        finally:
            self.abort()
        self.failure = next((each.message for each in records(self.folder, Failure) if each.fatal), None)
        return self

    def saved(self):
        assert self.failure is None
        return load_file(self.app / "FL_global_model.safetensors")

    def own_model(self, site):
        return load_file(self.root / site / "local_model.safetensors")

    def verdict(self):
        return " ".join(verdict.findings(load_summary(self.folder), [], None))

    def _fetch(self, site):
        while self.thread.is_alive():
            name, task_id, task = self.runner.process_task_request(self.sites[site], self.context(site))
            if name == "train":
                task = copy.deepcopy(task)
                (folder := self.root / site).mkdir(exist_ok=True)
                workspace = SimpleNamespace(get_run_dir=lambda _, at=folder: at, get_app_dir=lambda _: self.app)
                context = mock.Mock(get_prop={FLContextKey.TASK_DATA: task}.get, get_workspace=lambda at=workspace: at)
                context.get_identity_name.return_value = site
                local = ModelAtSite(self.lasting, context).open(task.get_header(KEY), context)
                local.give(task, for_client_api=True)
                self._open = site, task_id, task, local
                return name, task
            time.sleep(0.002)
        return None

    def _answer(self, result):
        site, task_id, task, local = self._open
        findings, fl_ctx = local.take(result, is_training=True), self.context(site)
        fl_ctx.get_peer_context().set_prop(MODEL_KEY, encode(findings), private=False)
        fl_ctx.get_peer_context().set_prop(FLContextKey.SHAREABLE, result, private=False)
        result.set_cookie_jar(task.get_cookie_jar())
        self.results.append(copy.deepcopy(result["DXO"]))
        self.runner.process_submission(self.sites[site], "train", task_id, result, fl_ctx)
