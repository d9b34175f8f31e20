"""A workflow, filters and a watcher for the jobs whose trainers are processes of their own."""

from pathlib import Path

import numpy as np
from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_component import FLComponent
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.model_controller import ModelController
from parts import note

ROUNDS = 4


def start():
    values = np.random.default_rng(0).normal(size=400_000).astype(np.float32)
    return {"weight": values, "mark": np.zeros(300_000, np.float32), "secret": values[:100].copy()}


class Rounds(ModelController):
    """Notes each round's model and results. The next model is the first site's result."""

    def run(self):
        model, rounds = start(), []
        for round in range(ROUNDS):
            replies = self.send_model_and_wait(data=FLModel(params=model, current_round=round))
            results = {r.meta["client_name"]: {k: v.copy() for k, v in r.params.items()} for r in replies}
            rounds.append((model, results))
            model = {**start(), "weight": results["site-1"]["weight"]}
        note(self.fl_ctx, "rounds", rounds)


class Mark(Filter):
    def process(self, shareable, fl_ctx):
        shareable["DXO"]["data"]["mark"][0] = 5
        return shareable


class Conceal(Filter):
    def process(self, shareable, fl_ctx):
        if params := shareable.get("DXO", {}).get("data"):
            assert {type(array) for array in params.values()} == {np.ndarray}
            del params["secret"]
            params["weight"][:1000] = 0
        return shareable


class FolderWatcher(FLComponent):
    """Notes the bytes in the site's working folder as each task ends, and as it next asks for one."""

    def __init__(self):
        super().__init__()
        self._sizes, self._ended = [], False

    def handle_event(self, event_type, fl_ctx):
        ending = event_type == EventType.BEFORE_SEND_TASK_RESULT
        if ending or (self._ended and event_type == EventType.BEFORE_PULL_TASK):
            root = Path(fl_ctx.get_workspace().get_root_dir())
            self._sizes.append(sum(path.stat().st_size for path in root.glob("tensor_stream_store*/*")))
            self._ended = ending
            note(fl_ctx, f"{fl_ctx.get_identity_name()} folder", self._sizes)
