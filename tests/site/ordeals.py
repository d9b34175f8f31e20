"""Workflows, an executor and filters that put a real job through the hazards, and through results it must refuse."""

import io
import time
from pathlib import Path

import numpy as np
import torch
from hazards import HAZARDS, SITES, UPDATE, Answer, noise
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import DXO, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.filter import Filter
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.collab import collab
from nvflare.fuel.utils import fobs
from parts import note
from watchers import Watcher

from nvflare_tensor_stream.flare.patches import resume


def ask(workflow, task_name, data, sites=SITES, **meta):
    """Each site's DXO, or its return code."""
    task, results = Task(task_name, DXO("WEIGHTS", data, meta).to_shareable()), {}
    workflow.broadcast_and_wait(task, workflow.fl_ctx, list(sites), len(sites), 0, workflow.abort_signal)
    for each in task.client_tasks:
        code = each.result.get_return_code()
        results[each.client.name] = from_shareable(each.result) if code == "OK" else code
    return results


class Play(ModelController):
    def __init__(self, hazard=""):
        super().__init__(persistor_id="")
        self.hazard = hazard

    def run(self):
        key = HAZARDS[self.hazard].key

        def exchange(round, weight):
            results = ask(self, "train", {key: weight}, hazard=self.hazard, round=round)
            return {site: Answer(*got.meta["exactly"], got.data[key]) for site, got in results.items()}

        note(self.fl_ctx, self.hazard, HAZARDS[self.hazard].play(exchange))


def own_value(site, round):
    return noise("start") + UPDATE * (noise(site) + noise(site, round))


class Personalise(Filter):
    """Writes in place, and then leaves another site's turn the time to write over it."""

    def process(self, shareable, fl_ctx):
        task = from_shareable(shareable)
        if "personal" in task.meta:
            task.data["w"].copy_(own_value(fl_ctx.get_peer_context().get_identity_name(), task.meta["personal"]))
            time.sleep(0.2)
        return shareable


class Apart(ModelController):
    """Notes what each site saw: of values that a filter wrote for it, and of a model that only its group trains."""

    def __init__(self):
        super().__init__(persistor_id="")

    def run(self):
        def ask_all(name, round):
            results = ask(self, name, {"w": noise("start")}, personal=round)
            return {site: got.meta["seen"] for site, got in results.items()}

        def ask_group(site, weight):
            return ask(self, "learn", {"of the group": weight}, [site])[site].meta["seen"]

        for name in ("look", "learn"):
            note(self.fl_ctx, name, [ask_all(name, round) for round in range(3)])
        models = [(("site-1", own_value("site-1", round)), ("site-2", noise("start"))) for round in range(3)]
        note(self.fl_ctx, "groups", [ask_group(site, weight) for turn in models for site, weight in turn])


def tied():
    """As a state dict has them, as one object, and the same for arrays; both small and large."""
    model = {}
    for size in (8, 40_000):
        tensor, array = torch.ones(size), np.ones(size)
        model |= {f"{size} first": tensor, f"{size} view": tensor.detach(), f"{size} same": tensor}
        model |= {f"{size} array": array, f"{size} array view": array[:], f"{size} same array": array}
    return model


def halve(model):
    for value in model.values():
        value *= 0.5
    return {name: float(value[0]) for name, value in model.items()}


class Oddities(ModelController):
    def __init__(self, tasks=()):
        super().__init__(persistor_id="")
        self.tasks = tasks

    def run(self):
        fobs.register(TensorDecomposer)
        for name in self.tasks:
            model = (
                tied()
                if name == "tied"
                else {"w": torch.cat([noise(index) for index in range(1024 if name == "huge" else 256)])}
            )
            results = ask(self, name, model)
            if name == "tied":
                results = {"up": halve(results["site-1"].data), "down": results["site-1"].meta["halved"]}
            else:
                results = {
                    site: got if isinstance(got, str) else torch.equal(got.data["w"], model["w"] + 1)
                    for site, got in results.items()
                }
            note(self.fl_ctx, name, results)


class Trainer(Executor):
    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.START_RUN:
            fobs.register(TensorDecomposer)

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        site, given = fl_ctx.get_identity_name(), from_shareable(shareable)
        if hazard := HAZARDS.get(given.meta.get("hazard")):
            returned = hazard.answer(site, given.meta["round"], seen := given.data[hazard.key])
            return DXO(hazard.kind, {hazard.key: returned}, {"exactly": [seen, returned.clone()]}).to_shareable()
        if task_name in ("look", "learn"):
            ((key, seen),) = given.data.items()
            return DXO("WEIGHTS", {key: seen + UPDATE * noise(site)}, {"seen": seen}).to_shareable()
        if task_name == "tied":
            return DXO("WEIGHTS", tied(), {"halved": halve(given.data)}).to_shareable()
        if task_name == "train":
            return DXO(
                "WEIGHTS", spoiled(site, shareable.get_header(AppConstants.CURRENT_ROUND), given.data)
            ).to_shareable()
        extra = {"stream": io.BytesIO(b"state"), "sparse": torch.eye(2).to_sparse()}
        odd = {"secret_layer._extra_state": extra[task_name]} if site == "site-1" and task_name in extra else {}
        return DXO("WEIGHTS", {"w": given.data["w"] + 1, **odd}).to_shareable()


def spoiled(site, round, model):
    """Only the rounds that `Screen` and the aggregator let through bring site-2's steps in "w"."""
    bad = site == "site-2" and round in (1, 3, 4)
    size = 1e6 if bad and round == 1 else 5 * UPDATE if bad else UPDATE
    trained = {name: torch.as_tensor(value) + size * noise(site, round, name) for name, value in model.items()}
    if bad and round != 4:
        trained["other"][0] = torch.nan
    return trained


class Screen(Filter):
    def process(self, shareable, fl_ctx):
        site, round = (
            fl_ctx.get_peer_context().get_identity_name(),
            shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND),
        )
        if (site, round) == ("site-2", 4):
            raise ValueError("screened out")
        return shareable


class Onlooker(FLComponent):
    """Notes where the server's working files are whenever a result has come, and their size as each round starts."""

    def __init__(self):
        super().__init__()
        self.seen = {"folders": set(), "bytes": []}

    def handle_event(self, event_type, fl_ctx):
        root = Path(fl_ctx.get_workspace().get_root_dir()) if fl_ctx.get_workspace() else None
        if event_type == EventType.AFTER_TASK_RESULT_FILTER and fl_ctx.get_prop(FLContextKey.TASK_NAME):
            self.seen["folders"] |= {path.relative_to(root) for path in root.rglob("tensor_stream_s*")}
        elif event_type == AppEventType.ROUND_STARTED:
            self.seen["bytes"].append(sum(path.stat().st_size for path in root.glob("tensor_stream_store*/*")))
        elif event_type == EventType.END_RUN:
            note(fl_ctx, "onlooker", {**self.seen, "root": root.resolve(), "simulated": resume.is_simulated(fl_ctx)})


class TrainingWatcher(Watcher):
    """For a job with several workflows. It starts watching once, and notes who was called in the first."""

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.END_WORKFLOW:
            self.seen.setdefault("called to train", list(self.seen["called"]))
        elif event_type != EventType.START_WORKFLOW or "called to train" not in self.seen:
            super().handle_event(event_type, fl_ctx)


class CollabServer:
    @collab.main
    def main(self):
        return None
