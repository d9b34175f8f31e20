"""A real server end and real client ends, joined by a link that can misbehave."""

import contextlib
import random
import time
from collections import Counter

import numpy as np
import torch

from nvflare_tensor_stream.checkpoint.hub_cache import cached_revisions
from nvflare_tensor_stream.errors import Retry
from nvflare_tensor_stream.flare.messages.payload import join, join_result, split
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.policy.bounds import AVERAGING
from nvflare_tensor_stream.scratch.cache_rules import CacheRules
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.site_settings import SiteSettings
from nvflare_tensor_stream.transfer.client.client import Client
from nvflare_tensor_stream.transfer.client.upload import Outgoing
from nvflare_tensor_stream.transfer.server.server import Server
from nvflare_tensor_stream.transfer.server.sources import Assignment, TaskData
from nvflare_tensor_stream.wire.manifest import Manifest

CHUNK = 16 << 10


def ignore(*_):
    pass


def dxo(data):
    return {"DXO": {"data": data}}


def stored_files(folder):
    """A temporary file may go at any moment."""
    files = {}
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            files[path] = path.read_bytes()
    return files


class Faults:
    """Drops, repeats, delays and corrupts messages, in either direction."""

    KINDS = ("lose request", "lose reply", "corrupt request", "corrupt reply", "truncate", "repeat", "delay", "stray")

    def __init__(self, rate, seed=0, kinds=KINDS):
        self.rate, self.random, self.kinds = rate, random.Random(seed), kinds
        self.seen = Counter()
        self.delayed, self.last_reply = [], b""

    def __call__(self, deliver, request):
        kind = self.random.choice(self.kinds) if self.random.random() < self.rate else None
        self.seen[kind] += 1
        if kind == "delay":
            self.delayed.append((deliver, request))
        if kind in ("lose request", "delay"):
            raise Retry("lost")
        reply = deliver(self.flip(request) if kind == "corrupt request" else request)
        if kind == "repeat":
            reply = deliver(request)
        if self.random.random() < 0.3:
            late, self.delayed = self.delayed, []
            for send, message in late:
                send(message)
        if kind == "lose reply":
            raise Retry("lost")
        stray, self.last_reply = self.last_reply, reply
        if kind == "corrupt reply":
            return self.flip(reply)
        return {"truncate": reply[: len(reply) // 2], "stray": stray}.get(kind, reply)

    def flip(self, message):
        damaged = bytearray(message)
        damaged[self.random.randrange(len(damaged))] ^= 1 << self.random.randrange(8)
        return damaged


class Federation:
    def __init__(self, root, **options):
        self.root = root
        self.options = Options(**{"chunk_bytes": CHUNK, "timeout": 20, **options})
        self.meters = []  # the server's, of each finished transfer
        self.server = Server(Folder(root / "server"), self.options, ignore, lambda _, meter: self.meters.append(meter))
        self.bounds, self.one_model = AVERAGING, True
        self.faults = None
        self.lasting = {}
        self.environment, self.study = {}, "default"  # the sites', and the job's
        self.external = False  # the sites' trainers are processes of their own
        self.hub_model = ""
        self.clock = time.monotonic
        self.aborted = False
        self.largest_message = 0
        self.tasks = 0

    def link(self, site, direction):
        def deliver(request):
            reply = self.server.answer(direction, f"{site}.job", request)
            self.largest_message = max(self.largest_message, len(request), len(reply))
            return reply

        return lambda request, _: self.faults(deliver, request) if self.faults else deliver(request)

    def client(self, site):
        """Each task has a new one, as if the site's process had been restarted, unless `lasting` has one."""
        client = self.lasting.get(site) or Client(Folder(self.root / site), self.options, self.clock)
        rules = CacheRules.of(SiteSettings.read(self.environment))
        client.cache = rules.for_job(self.options, self.study, self.root)
        client.hub_cache = cached_revisions if rules.allows_hub_cache(self.options) else None
        return client

    def assign(
        self,
        site,
        content,
        audience=("a", "b", "c"),
        training=True,
        filtered=(),
        notes=None,
        packed=False,
        round=None,
        unfiltered=None,
        shared_turn=bool,
    ):
        self.tasks += 1
        manifest, tensors = split(content)
        assignment = Assignment(
            site,
            site,
            str(self.tasks),
            "train" if training else "validate",
            round,
            training,
            packed,
            self.bounds,
            self.one_model,
            self.hub_model,
        )
        data = (
            TaskData(manifest, tensors, True, audience, filtered, notes, unfiltered, shared_turn) if tensors else None
        )
        return Task(self, assignment, self.server.assign(assignment, data, self.options.chunk_bytes), manifest.pack())

    def fetch(self, site, model, **how):
        task = self.assign(site, dxo(model), **how)
        task.model = task.download()["DXO"]["data"]
        return task

    def stored_bytes(self, site):
        return sum(map(len, stored_files(self.root / site).values()))


class Task:
    def __init__(self, federation, assignment, ticket, manifest):
        self.federation, self.assignment, self.ticket, self.manifest = federation, assignment, ticket, manifest
        self.site = assignment.client
        self.owner = federation.client(self.site)
        self.client = self.owner.open(ticket, lambda: federation.aborted, ignore)

    def download(self):
        manifest = Manifest.parse(self.manifest, self.federation.options)
        link = self.federation.link(self.site, "down")
        tensors, self.down = self.client.download(manifest, link, external=self.federation.external)
        return join(manifest, enumerate(tensors))

    def upload(self, content, kind="WEIGHTS"):
        self.client.check_files()
        manifest, tensors = split(content)
        self.up = self.client.upload(Outgoing(manifest, tensors, kind), self.federation.link(self.site, "up"))
        self.owner.end_task()
        return manifest.pack()

    def take(self, manifest):
        return join_result(self.federation.server.take_result(self.site, self.assignment.task_id, manifest))

    def submit(self, model, kind="WEIGHTS"):
        return self.take(self.upload(dxo(model), kind))["DXO"]["data"]


def random_model(seed=0, dtype=torch.float32, count=3, size=20_000):
    generator = torch.Generator().manual_seed(seed)
    return {f"w{index}": torch.randn(size + index, generator=generator).to(dtype) for index in range(count)}


def moved(model, seed, sigma=0.01, only=None):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (t + sigma * torch.randn(t.shape, generator=generator)).to(t.dtype)
        if name in (only or model)
        else t.clone()
        for name, t in model.items()
    }


def distance(first, second):
    return sum(float((first[name].double() - second[name].double()).square().sum()) for name in first) ** 0.5


def bits(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return (
            torch.empty(tensor.numel(), dtype=tensor.dtype)
            .copy_(tensor.reshape(-1))
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    return tensor.tobytes()


def assert_same(got, sent, where="payload"):
    """Bit for bit, with types and key order."""
    if isinstance(sent, torch.Tensor | np.ndarray | np.generic):
        assert type(got) is (torch.Tensor if isinstance(sent, torch.Tensor) else type(sent)), where
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape), where
        assert bits(got) == bits(sent), where
        return
    assert type(got) is type(sent), where
    if isinstance(sent, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in sent], where
        for key in sent:
            assert_same(got[key], sent[key], f"{where}/{key}")
    elif isinstance(sent, list | tuple):
        assert len(got) == len(sent), where
        for index, item in enumerate(sent):
            assert_same(got[index], item, f"{where}/{index}")
    else:
        assert got == sent, where
