"""Whole rounds of our loop and `DiskAggregator`, with real client ends, that note what each site is sent ahead."""

import time
from collections import Counter

import numpy as np
import torch
from nvflare.apis.filter import Filter
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg, SafetensorsPersistor
from nvflare_tensor_stream.flare.messages.envelope import KEY, content_of, model_kind, replace_content
from nvflare_tensor_stream.flare.messages.payload import join, split
from nvflare_tensor_stream.flare.streaming.base import server_site
from nvflare_tensor_stream.journal import Failure, NotAhead, Transfer
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.scratch.quota import Quota
from nvflare_tensor_stream.tensors.spec import WEIGHTS_PREFIX
from nvflare_tensor_stream.transfer.client.client import Client
from nvflare_tensor_stream.transfer.client.upload import Outgoing
from nvflare_tensor_stream.wire import calls
from nvflare_tensor_stream.wire.manifest import Manifest
from nvflare_tensor_stream.wire.message import convert
from nvflare_tensor_stream.wire.ticket import Ticket

from ..command import records, wait_until
from ..ends import ignore
from .runner import Runner


class Unchanging(Filter):
    def process(self, shareable, fl_ctx):
        return shareable


class Rounds(Runner):
    def __init__(
        self, folder, model, options=None, *, kind=QuorumFedAvg, filters=({}, {}), components=(), server=None, **loop
    ):
        """`server` are `DiskAggregator`'s arguments, or False for NVFlare's own, and `loop` the workflow's."""
        folder.mkdir(exist_ok=True)
        save_file(model, start := folder / "start.safetensors")
        options = {"chunk_bytes": 64 << 10, "timeout": 20, **(options or {})}
        loop = {"num_clients": 3, "num_rounds": 3, "task_check_period": 0.005, **loop}
        workflow = kind(aggregator=None if server is False else DiskAggregator(**server or {}), **loop)
        super().__init__(folder, workflow, SafetensorsPersistor(start), options, None, filters, components)
        self.root, self.options = folder, Options(**options)
        self.server = server_site(self.engine.new_context()).server
        self.clients, self.open, self.faults, self.site_quota = {}, {}, None, None
        self.bytes_ahead = Counter()  # by site and the round that makes the model: of all that came, whole or not
        self.trained_on = {}  # by site and round
        self.before_pull_ahead = {}  # by site: what is called first

    def sampled(self, round):
        """Waits for a round's task, and returns its sites. There are none if the job ends first."""
        tasks = lambda: [t for t in self.workflow.communicator._tasks if t.data.get_header("current_round") == round]  # noqa: E731
        while not (found := tasks()) and self.thread.is_alive():
            time.sleep(0.002)
        return sorted(found[0].targets) if found else []

    def fetch(self, site):
        name, task_id, task = self.runner.process_task_request(self.sites[site], self.context(site))
        assert name == "train"
        if site not in self.clients:
            self.clients[site] = Client(
                Folder(self.root / site, self.site_quota and Quota(self.site_quota)), self.options
            )
        ticket, round = convert(task.get_header(KEY)["ticket"], Ticket, ""), task.get_header("current_round")
        transfers, manifest = self.clients[site].open(ticket, bool, ignore), Manifest.parse(task[KEY], self.options)
        tensors, _ = transfers.download(manifest, self._link(site, "down", ticket, round))
        model = join(manifest, enumerate(tensors))["DXO"]["data"]
        self.open[site] = transfers, task_id, task, self._link(site, "up", ticket, round)
        self.trained_on[site, round] = {name: tensor.clone() for name, tensor in model.items()}
        return self.trained_on[site, round]

    def upload(self, site, params, steps=1, metrics=None, kind="FULL"):
        """Returns what hands the result in."""
        transfers, task_id, task, link = self.open[site]
        model = FLModel(
            kind, params, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": steps} if steps is not None else {}
        )
        manifest, tensors = split(content_of(result := FLModelUtils.to_shareable(model)))
        transfers.upload(Outgoing(manifest, tensors, model_kind(result), steps or 1, metrics), link)
        self.clients[site].end_task()
        replace_content(result, {KEY: manifest.pack()})
        result.set_cookie_jar(task.get_cookie_jar())
        return lambda: self.runner.process_submission(self.sites[site], "train", task_id, result, self.context(site))

    def let_all_go_ahead(self):
        """Waits until the server has offered all that it will, and the sites have fetched it."""
        model = self.server.ahead._next
        wait_until(lambda: model is None or model.feed.is_ended, 20)
        for client in self.clients.values():
            if client.prefetch:
                client.prefetch.finish()

    def came_ahead(self, site):
        """Returns each whole fp32 tensor that a site has fetched ahead of its next task."""
        blobs = self.clients[site].prefetch.finish() if self.clients[site].prefetch else {}
        raw = {
            name.removeprefix(WEIGHTS_PREFIX): blob.extent.read(0, blob.extent.nbytes) for name, blob in blobs.items()
        }
        return {name: torch.tensor(np.frombuffer(data, np.float32)) for name, data in raw.items()}

    def has_failed(self):
        return any(each.fatal for each in records(self.folder, Failure))

    def play(self, train, rounds=None):
        """Runs the job. `train(site, round, model)` returns the arguments of `upload`."""
        for round in rounds or range(self.workflow.num_rounds):
            sites = self.sampled(round)
            results = [self.upload(site, **train(site, round, self.fetch(site))) for site in sites]
            self.let_all_go_ahead()
            for hand_in in results:
                hand_in()
        return self.end()

    def end(self):
        self.thread.join(20)
        assert not self.thread.is_alive()
        self.close()
        saved = self.folder / "app_server/FL_global_model.safetensors"
        self.saved = load_file(saved) if saved.exists() else None
        self.failure = next((each.message for each in records(self.folder, Failure) if each.fatal), None)
        self.why_not = {each.round: each.why for each in records(self.folder, NotAhead)}
        self.downloads = {(t.site, t.round): t for t in records(self.folder, Transfer) if t.direction == "down"}
        return self

    def close(self):
        for client in self.clients.values():
            client.close()
        self.abort()

    def _link(self, site, direction, ticket, round):
        def is_ahead(request):
            return ticket.ahead and ticket.ahead.encode() in request

        def deliver(request):
            reply = self.server.answer(direction, f"{site}.job", request)
            if is_ahead(request):
                chunk = calls.parse_response(reply)[1]
                self.bytes_ahead[site, round] += len(chunk.data[0]) if isinstance(chunk, calls.Chunk) else 0
            return reply

        def call(request, _):
            if site in self.before_pull_ahead and is_ahead(request):
                self.before_pull_ahead[site]()
            return self.faults(deliver, request) if self.faults else deliver(request)

        return call


def weighted_mean(results):
    """`results` are pairs of a model and its weight."""
    total = sum(weight for _, weight in results)
    mean = {name: sum(model[name].double() * weight for model, weight in results) / total for name in results[0][0]}
    return {name: tensor.to(torch.float32) for name, tensor in mean.items()}
