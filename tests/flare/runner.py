"""NVFlare's real server runner with our components, for tests that play the sites. No port is open."""

import json
import threading
from types import SimpleNamespace
from unittest import mock

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.workspace import Workspace
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.private.fed.server.client_manager import ClientManager
from nvflare.private.fed.server.run_manager import RunManager
from nvflare.private.fed.server.server_engine import ServerEngine
from nvflare.private.fed.server.server_json_config import WorkFlow
from nvflare.private.fed.server.server_runner import ServerRunner, ServerRunnerConfig

from nvflare_tensor_stream import TensorReceiver, TensorSender
from nvflare_tensor_stream.flare.messages.envelope import KEY
from nvflare_tensor_stream.flare.streaming.base import server_site

from ..command import wait_until

SITES = ("site-1", "site-2", "site-3")


class Runner:
    """`filters` are those of the tasks and those of the results."""

    def __init__(self, folder, workflow, persistor, options, meta=None, filters=({}, {}), components=()):
        for part in ("startup", "local", "job/app_server"):
            (folder / part).mkdir(parents=True)
        (folder / "job/meta.json").write_text(json.dumps({"name": "job", "min_clients": 3, **(meta or {})}))
        self.folder, self.workflow, self.tasks = folder / "job", workflow, {}
        self.sites = {site: Client(site, f"token of {site}") for site in SITES}
        (clients := ClientManager()).set_clients({site.token: site for site in self.sites.values()})
        workflow.set_communicator(WFCommServer())
        self.engine = ServerEngine(None, SimpleNamespace(set=[]), clients, None)
        config = ServerRunnerConfig(60, 2, [WorkFlow("0", workflow)], *filters)
        handlers = [workflow, persistor, TensorSender(eager=False, **options), TensorReceiver(), *components]
        named = {"persistor": persistor, **getattr(workflow, "parts", {})}  # what ScatterAndGather finds by its id
        handlers += filter(None, [workflow.aggregator, *getattr(workflow, "parts", {}).values()])
        workspace = Workspace(str(folder), "server")
        manager = RunManager("server", self.engine, "job", workspace, named, clients, handlers)
        self.engine.set_run_manager(manager)
        with mock.patch.object(CoreCell, "ALL_CELLS", {}), mock.patch.object(StatsPoolManager, "pools", {}):
            self.engine.set_cell(Cell("server", "tcp://127.0.0.1:1", secure=False, credentials={}))  # never started
        self.engine.persist_components = self.engine.send_aux_request = lambda *_, **__: None
        self.runner = ServerRunner(config, "job", self.engine)
        manager.add_handler(self.runner)
        with self.engine.new_context() as fl_ctx:
            fl_ctx.set_prop(FLContextKey.RUNNER, self.runner, private=True, sticky=True)
            fl_ctx.set_prop(FLContextKey.APP_ROOT, str(self.folder / "app_server"), private=True, sticky=True)
        self.thread = threading.Thread(target=self.runner.run, daemon=True)
        self.thread.start()
        wait_until(lambda: self.runner.current_wf or not self.thread.is_alive(), 20)

    def context(self, site):
        fl_ctx, peer = self.engine.new_context(), FLContext()
        peer.set_prop(ReservedKey.IDENTITY_NAME, site, private=False)
        peer.set_prop(ReservedKey.RUN_NUM, "job", private=False)
        peer.set_prop(KEY, (server := server_site(fl_ctx)) and server._greeting.fields, private=False)
        fl_ctx.set_peer_context(peer)
        return fl_ctx

    def abort(self):
        self.runner.abort_signal.trigger(True)
        self.thread.join(20)
