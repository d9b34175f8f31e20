"""Keeps each of FedAvg's rounds as it finishes, and starts a job that is submitted again after the last one kept."""

from __future__ import annotations

import contextlib
import secrets
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants

from ...checkpoint.files import read_checkpoint, savable
from ...checkpoint.resume_folder import FOR_GOOD, MODEL, Part, RunFolder
from ...checkpoint.ties import Ties, ties_of
from ...checkpoint.weights import MappedWeights
from ...errors import ConfigError
from ...journal import Journal
from ...scratch.folder import Folder
from ...system.paths import expanded
from ...tensors.facts import Hash, whole_hash
from ..job import job_facts, persistors
from ..job.model_notes import ModelNotes
from ..monitoring.monitor import log
from ..patches import resume
from ..trainer import late_start
from .history import History
from .place import check_place

_OPTIMIZER, _REMAINDERS, _LOCAL = "optimizer", "remainders", "local"
_ADVICE = "Free some space there, or give resume a folder that the server can write to"


class KeepsOptimizer:
    """A mixin for an aggregator that can be resumed: between rounds it keeps only an optimizer, ties and remainders."""

    ties: Ties | None  # the tied names in the workflow's first model
    remainders: Mapping[str, Any]  # what rounding the model to its dtype lost

    def optimizer_state(self) -> tuple[str | None, Mapping[str, Any]]:
        """Returns the kind of the optimizer's state, or None if it has no state, and that state's tensors."""
        raise NotImplementedError

    def restore_optimizer(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


class Resumption:
    """A job's use of its resume folder. Each method raises if it cannot do its work, and the job must then stop."""

    def __init__(self, folder: str, fedavg: Any, journal: Journal, fl_ctx: FLContext, notes: ModelNotes) -> None:
        self._notes = notes
        self.resumed = False
        self._note = job_facts.note_of(fl_ctx)
        self._history = History(journal, self._note.why)
        self._path = expanded(folder)
        self._fedavg = fedavg
        self._rounds = range(0)  # the rounds of the whole run
        self._selectors = resume.selectors(fl_ctx)
        self._folder: RunFolder | None = None
        self._initial: Mapping[str, Any] = {}  # the first model, until a round is kept
        self._origin: dict[str, Any] = {}
        self._names: set[str] = set()
        self._as_numpy = False
        self._trained: Counter[str] = Counter()  # how many of the kept rounds used each site's result
        self._trained_before: Counter[str] = Counter()  # `_trained` as it was when this job started

    def start(self, model: FLModel, rounds: range) -> range:
        """Gives `model` the weights of the last round that was kept, if any, and returns the rounds that are left."""
        with self._using_the_disk(model):
            check_place(self._path, self._fedavg.fl_ctx)
            self._rounds, self._origin = rounds, self._identify(model.params)
            self._names, self._initial = set(model.params), dict(model.params)
            self._as_numpy = any(isinstance(value, np.ndarray) for value in model.params.values())
            self._folder = folder = RunFolder(self._path)
            self._notes.run = folder.state.get("run") or secrets.token_hex(16)
            self._history.watch(lambda: self._fedavg.abort_signal.triggered)
            if folder.round is None and folder.state.get("origin") != self._origin:
                self._history.start(self._path)
                folder.note(origin=self._origin)
                return rounds
            self._history.check_was_not_aborted(self._path)
            if folder.round is None:  # an earlier job ended in its first round
                self._history.resume(self._path, rounds.start)
                return rounds
            self._check_is_this_job(folder, folder.round)
            left = range(0) if self._stays_stopped(folder.state) else range(folder.round + 1, rounds.stop)
            if left:
                late_start.check_filters(self._fedavg.task_name, self._fedavg.fl_ctx)
            folder.verify()
            folder.make_private()
            self._restore(folder, folder.round, model)
            self._history.resume(self._path, folder.round + 1)
            log.info(f"resumed from {self._path} after round {folder.round}; rounds left: {len(left)}")
            return left

    def keep(self, round: int, model: FLModel, used: Collection[str], *, stopped: bool, for_good: bool) -> None:
        """Keeps a round whose model has just been saved. `stopped` says that it met the stop condition.

        With `for_good`, its saved model stays in the folder after later rounds.
        """
        fedavg, folder = self._fedavg, cast(RunFolder, self._folder)
        with self._using_the_disk(model):
            live = weights = model.params
            if not live.keys() >= self._names:  # a mean in memory has only what the sites sent
                weights = {**(self._initial or self._read_model(folder)), **live}
            outputs = persistors.output_files(fedavg)
            is_checkpoint = persistors.saves_safetensors(fedavg.persistor)
            local = {name: weights[name] for name in self._notes.local if name in weights}
            shared = {name: value for name, value in weights.items() if name not in local} if local else weights
            kind, optimizer = self._optimizer_state()
            remainders = fedavg.aggregator.remainders if isinstance(fedavg.aggregator, KeepsOptimizer) else {}
            parts: dict[str, Part] = {
                MODEL: outputs[persistors.SAVED] if is_checkpoint else shared,
                **({_LOCAL: local} if local else {}),
                **{role: saved for role, saved in outputs.items() if saved.exists()},
                **({f"{FOR_GOOD}{round}": outputs[persistors.SAVED]} if for_good else {}),
                **({_OPTIMIZER: optimizer} if optimizer else {}),
                **({_REMAINDERS: remainders} if remainders else {}),
            }
            self._trained.update(used)
            state = {
                "origin": self._origin,
                "live": None if weights is live else list(live),
                "optimizer": kind,
                "stop": resume.stop_state(fedavg),
                "selected": resume.best_metrics(self._selectors),
                "trained": self._trained,
                "run": self._notes.run,
                "local": self._notes.local_by_site,
                "stopped": stopped,
                "finished": False,
            }
            folder.keep(round, parts, state)
        self._history.kept(round)
        self._names, self._initial = set(weights), {}
        log.info(f"kept round {round} in {self._path}")

    def trained_before(self, site: str) -> int:
        """Returns how many rounds a site trained in the run's earlier jobs."""
        return self._trained_before[site]

    def end_job(self, finished: bool) -> None:
        self._initial = {}
        self._history.close()
        if self._folder:
            with contextlib.closing(self._folder), Folder(self._path).needing(0, _ADVICE):
                if finished and self._folder.round is not None:
                    self._folder.note(finished=True, fingerprint=self._note.fingerprint)

    def _identify(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the run's origin: the facts about the job and its first model that a resuming job must match."""
        tensors = savable(weights)
        layout = Hash(repr(sorted((name, tensor.spec.shape) for name, tensor in tensors.items())).encode())
        values = None
        if persistors.starts_from_a_file(self._fedavg.persistor):
            digests = (whole_hash(tensors[name], tensors[name].spec.form) for name in sorted(tensors))
            values = Hash(b"".join(digests)).hexdigest()
        fl_ctx, persistor = self._fedavg.fl_ctx, self._fedavg.persistor
        job = f"{job_facts.name_of(fl_ctx)!r} of the study {job_facts.study_of(fl_ctx)!r}"
        model = {"layout": layout.hexdigest(), "values": values, "model": persistors.model_identity(persistor)}
        return {**model, "persistor": persistors.kind_of(persistor), "job": job}

    def _check_is_this_job(self, folder: RunFolder, last: int) -> None:
        state, origin = folder.state, {**self._origin, **folder.state["origin"]}  # an older record names no job
        stopped = self._stays_stopped(state)
        # `submit` asks again for the models of a run whose end it did not see.
        asked_again = self._note.fingerprint and self._note.fingerprint == state.get("fingerprint")
        if origin["job"] != self._origin["job"]:
            problem = f"belongs to the job {origin['job']}, and this is {self._origin['job']}"
        elif origin["layout"] != self._origin["layout"]:
            problem = "is of another model: its tensors have other names or shapes"
        elif origin["values"] != self._origin["values"]:
            problem = "is of another model: it started from other weights than this job's checkpoint"
        elif origin["persistor"] != self._origin["persistor"]:
            problem = f"was saved by {origin['persistor']}, and this job has {self._origin['persistor']}"
        elif origin["model"] != self._origin["model"]:
            problem = "is of another model: it started from another class, or from other values"
        elif state["optimizer"] not in (None, kind := self._optimizer_state()[0]):
            problem = f"has the state of the optimizer {state['optimizer']}, and this job has {kind or 'none'}"
        elif not self._rounds.start - 1 <= last < self._rounds.stop:
            problem = (
                f"has finished round {last}, and this job has rounds {self._rounds.start} to {self._rounds.stop - 1}"
            )
        elif state["finished"] and not asked_again and (stopped or last == self._rounds.stop - 1):
            how = "met its stop condition in" if stopped else "finished with"
            more = "raise patience or change stop_cond" if stopped else "raise the job's number of rounds"
            model = folder.file(MODEL)
            raise ConfigError(
                f"the run in {self._path} {how} round {last}, and its last model is {model}. To train it further, "
                f"{more}. To start again, give resume another folder"
            )
        else:
            return
        raise ConfigError(
            f"the run in {self._path} {problem}. Submit the job that made it, or give resume another folder"
        )

    def _stays_stopped(self, state: Mapping[str, Any]) -> bool:
        return bool(state["stopped"]) and resume.would_stop(self._fedavg, state["stop"])

    def _restore(self, folder: RunFolder, last: int, model: FLModel) -> None:
        fedavg, state, weights = self._fedavg, folder.state, self._read_model(folder)
        live = {name: weights[name] for name in state["live"] or weights}
        model.params = MappedWeights(live) if isinstance(model.params, MappedWeights) else live
        learnable = make_model_learnable(model.params, model.meta)
        fedavg.fl_ctx.set_prop(AppConstants.GLOBAL_MODEL, learnable, private=True, sticky=True)
        roles, trained = {role: role for role in (persistors.SAVED, persistors.BEST)}, state.get("trained")
        # An older job's record has no count for each site. Under a stop condition, such a job saved only its best
        # model.
        if trained is None:
            sites = (client.name for client in fedavg.engine.get_clients())
            trained = dict.fromkeys(sites, last + 1 - self._rounds.start)
            roles |= {persistors.BEST: persistors.SAVED} if state["stop"] and persistors.BEST not in folder else {}
        self._notes.local_by_site = dict(state.get("local") or {})
        self._trained, self._trained_before = Counter(trained), Counter(trained)
        for role, target in persistors.output_files(fedavg).items():
            if roles[role] in folder:
                folder.restore(roles[role], target)
        for round in folder.rounds_kept_for_good():
            folder.restore(f"{FOR_GOOD}{round}", persistors.kept_file(fedavg, round))
        persistors.continue_from(fedavg.persistor, weights, last, fedavg.fl_ctx)
        if isinstance(fedavg.aggregator, KeepsOptimizer):
            fedavg.aggregator.ties = ties_of(self._initial)
            fedavg.aggregator.remainders = self._read(folder, _REMAINDERS, True) if _REMAINDERS in folder else {}
        if _OPTIMIZER in folder:
            fedavg.aggregator.restore_optimizer(self._read(folder, _OPTIMIZER, True))
        resume.restore_stop_state(fedavg, state["stop"])
        resume.restore_best_metrics(self._selectors, state["selected"])
        self._names, self._initial, self.resumed = set(weights), {}, True

    def _optimizer_state(self) -> tuple[str | None, Mapping[str, Any]]:
        aggregator = self._fedavg.aggregator
        return aggregator.optimizer_state() if isinstance(aggregator, KeepsOptimizer) else (None, {})

    def _read_model(self, folder: RunFolder) -> MappedWeights:
        """Returns the kept model, with the server's values of the sites' local tensors, which have their own file."""
        weights = self._read(folder, MODEL, self._as_numpy)
        weights.update(self._read(folder, _LOCAL, self._as_numpy) if _LOCAL in folder else {})
        return weights

    def _read(self, folder: RunFolder, role: str, as_numpy: bool) -> MappedWeights:
        return MappedWeights.of(read_checkpoint(folder.file(role), self._path / ".unused", as_numpy=as_numpy))

    def _using_the_disk(self, model: FLModel) -> contextlib.AbstractContextManager[None]:
        return Folder(self._path).needing(sum(getattr(each, "nbytes", 0) for each in model.params.values()), _ADVICE)
