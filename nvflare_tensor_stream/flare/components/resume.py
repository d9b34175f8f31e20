"""Keeps each of FedAvg's rounds as it finishes, and starts a job that is submitted again after the last one kept."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from ...checkpoint.files import read_checkpoint, savable
from ...checkpoint.resume_folder import MODEL, Part, RunFolder
from ...checkpoint.ties import Ties, ties_of
from ...checkpoint.weights import MappedWeights
from ...errors import ConfigError, TensorStreamError
from ...journal import Journal
from ...scratch.folder import Folder
from ...tensors.facts import Hash, whole_hash
from ...wire.past import Past
from ..patches import resume, running
from . import job_facts, late_start, persistors
from .envelope import explain
from .events import SERVER, on
from .folders import is_archived
from .history import History
from .monitor import log

_OPTIMIZER, _REMAINDERS = "optimizer", "remainders"
_ADVICE = "Free some space there, or give resume a folder that the server can write to"


class KeepsOptimizer:
    """An aggregator of this kind has no other state between rounds."""

    ties: Ties | None  # of the workflow's first model
    remainders: Mapping[str, Any]  # what rounding the model to its dtype lost

    def optimizer_state(self) -> tuple[str | None, Mapping[str, Any]]:
        """What kind of state it has, if any, and its tensors."""
        raise NotImplementedError

    def restore_optimizer(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


class Resumption:
    """FedAvg tells no one when a round is over. It is once the next starts, or the workflow ends unaborted."""

    def __init__(
        self, folder: str, panic: Callable[[str, FLContext], None], journal: Journal, fl_ctx: FLContext
    ) -> None:
        self.resumed = False
        self._note = job_facts.note_of(fl_ctx)
        self._history = History(journal, self._note.why)
        self._path = Path(folder).expanduser()
        self._panic = panic
        self._fedavg = running.workflows(fl_ctx)[0]
        self._rounds = range(self._fedavg.start_round, self._fedavg.start_round + self._fedavg.num_rounds)
        self._selectors = resume.selectors(fl_ctx)
        self._folder: RunFolder | None = None
        self._model: FLModel | None = None  # FedAvg's own, which it updates in place
        self._initial: Mapping[str, Any] = {}  # until a round is kept
        self._origin: dict[str, Any] = {}
        self._names: set[str] = set()
        self._as_numpy = False
        self._aggregated: int | None = None
        self._persisted = False
        resume.after_loading(self._fedavg, self._start)

    @on(SERVER, AppEventType.AFTER_SHAREABLE_TO_LEARNABLE)
    def _note_aggregated(self, fl_ctx: FLContext) -> None:
        """An abort ends FedAvg's wait, and it may then aggregate the few results that it has."""
        whole = self._model and self._model.params and not self._fedavg.abort_signal.triggered
        self._aggregated, self._persisted = self._fedavg.current_round if whole else None, False

    @on(SERVER, AppEventType.AFTER_LEARNABLE_PERSIST)
    def _note_persisted(self, fl_ctx: FLContext) -> None:
        self._persisted = True

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _start_round(self, fl_ctx: FLContext) -> None:
        if self._model:
            # A trainer may set its learning rate by these, so they are the whole run's.
            self._fedavg.start_round = self._model.start_round = self._rounds.start
            self._fedavg.num_rounds = self._model.total_rounds = len(self._rounds)
            self._keep(stopped=False)

    @on(SERVER, EventType.END_WORKFLOW)
    def _end_workflow(self, fl_ctx: FLContext) -> None:
        if self._model and not self._fedavg.abort_signal.triggered:
            self._keep(stopped=self._aggregated != self._rounds.stop - 1)
        self._model, self._initial = None, {}

    def past(self, workflow: Any) -> Past | None:
        return Past(self._rounds.start, True, 0) if self.resumed and workflow is self._fedavg else None

    def end_job(self, finished: bool) -> None:
        if self._folder:
            with contextlib.closing(self._folder), contextlib.suppress(TensorStreamError), self._stopping_the_job():
                if finished and self._folder.round is not None:
                    self._folder.note(finished=True, fingerprint=self._note.fingerprint)

    def _start(self, model: FLModel) -> None:
        with self._stopping_the_job():
            self._check_place()
            self._origin = self._identify(model.params)
            self._names, self._initial = set(model.params), dict(model.params)
            self._as_numpy = any(isinstance(value, np.ndarray) for value in model.params.values())
            self._folder = folder = RunFolder(self._path)
            if folder.round is not None:
                self._check_is_this_job(folder, folder.round)
                if folder.round + 1 < self._rounds.stop:
                    late_start.check_filters(self._fedavg.task_name, self._fedavg.fl_ctx)
                folder.verify()
                folder.make_private()
                self._restore(folder, folder.round, model)
                self._history.resume(self._path, folder.round + 1)
            elif folder.state.get("origin") == self._origin:  # an earlier job ended in its first round
                self._history.resume(self._path, self._rounds.start)
            else:
                self._history.start(self._path)
                folder.note(origin=self._origin)
            self._model = model

    def _check_place(self) -> None:
        fl_ctx = self._fedavg.fl_ctx
        emptied = Path(fl_ctx.get_workspace().get_root_dir()).resolve().parent
        simulated = resume.is_simulated(fl_ctx) and self._path.resolve().is_relative_to(emptied)
        if simulated or is_archived(self._path, fl_ctx):
            raise ConfigError(
                f"NVFlare would delete {self._path} with this job's files; give resume a folder elsewhere"
            )

    def _identify(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        tensors = savable(weights)
        layout = Hash(repr(sorted((name, tensor.spec.shape) for name, tensor in tensors.items())).encode())
        values = None
        if persistors.starts_from_a_file(self._fedavg.persistor):
            digests = (whole_hash(tensors[name], tensors[name].spec.form) for name in sorted(tensors))
            values = Hash(b"".join(digests)).hexdigest()
        fl_ctx, persistor = self._fedavg.fl_ctx, self._fedavg.persistor
        job = f"{job_facts.name_of(fl_ctx)!r} of the study {job_facts.study_of(fl_ctx)!r}"
        model = {"layout": layout.hexdigest(), "values": values, "model": persistors.describe_model(persistor)}
        return {**model, "persistor": type(persistor).__name__, "job": job}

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
        fedavg, state, weights = self._fedavg, folder.state, self._read(folder, MODEL, self._as_numpy)
        live = {name: weights[name] for name in state["live"] or weights}
        model.params = MappedWeights(live) if isinstance(model.params, MappedWeights) else live
        learnable = make_model_learnable(model.params, model.meta)
        fedavg.fl_ctx.set_prop(AppConstants.GLOBAL_MODEL, learnable, private=True, sticky=True)
        for role, target in persistors.output_files(fedavg.persistor, fedavg.fl_ctx).items():
            if role in folder:
                folder.restore(role, target)
        persistors.continue_from(fedavg.persistor, weights, last, fedavg.fl_ctx)
        if isinstance(fedavg.aggregator, KeepsOptimizer):
            fedavg.aggregator.ties = ties_of(self._initial)
            fedavg.aggregator.remainders = self._read(folder, _REMAINDERS, True) if _REMAINDERS in folder else {}
        if _OPTIMIZER in folder:
            fedavg.aggregator.restore_optimizer(self._read(folder, _OPTIMIZER, True))
        resume.restore_stop_state(fedavg, state["stop"])
        resume.restore_best_metrics(self._selectors, state["selected"])
        fedavg.start_round = last + 1
        fedavg.num_rounds = 0 if self._stays_stopped(state) else self._rounds.stop - last - 1
        self._names, self._initial, self.resumed = set(weights), {}, True
        log.info(f"resumed from {self._path} after round {last}; rounds left: {fedavg.num_rounds}")

    def _keep(self, *, stopped: bool) -> None:
        fedavg, folder, round, self._aggregated = self._fedavg, self._folder, self._aggregated, None
        if folder is None or self._model is None or round is None:
            return
        with contextlib.suppress(TensorStreamError), self._stopping_the_job():
            live = weights = self._model.params
            if not live.keys() >= self._names:  # the stock aggregator keeps only what the sites sent
                weights = {**(self._initial or self._read(folder, MODEL, self._as_numpy)), **live}
            outputs = persistors.output_files(fedavg.persistor, fedavg.fl_ctx)
            is_saved = self._persisted and isinstance(fedavg.persistor, persistors.SavesCheckpoints)
            kind, optimizer = self._optimizer_state()
            remainders = fedavg.aggregator.remainders if isinstance(fedavg.aggregator, KeepsOptimizer) else {}
            parts: dict[str, Part] = {
                MODEL: outputs[persistors.SAVED] if is_saved else weights,
                **{role: saved for role, saved in outputs.items() if saved.exists()},
                **({_OPTIMIZER: optimizer} if optimizer else {}),
                **({_REMAINDERS: remainders} if remainders else {}),
            }
            state = {
                "origin": self._origin,
                "live": None if weights is live else list(live),
                "optimizer": kind,
                "stop": resume.stop_state(fedavg),
                "selected": resume.best_metrics(self._selectors),
                "stopped": stopped,
                "finished": False,
            }
            folder.keep(round, parts, state)
            self._history.kept(round)
            self._names, self._initial = set(weights), {}
            log.info(f"kept round {round} in {self._path}")

    def _optimizer_state(self) -> tuple[str | None, Mapping[str, Any]]:
        aggregator = self._fedavg.aggregator
        return aggregator.optimizer_state() if isinstance(aggregator, KeepsOptimizer) else (None, {})

    def _read(self, folder: RunFolder, role: str, as_numpy: bool) -> MappedWeights:
        return MappedWeights.of(read_checkpoint(folder.file(role), self._path / ".unused", as_numpy=as_numpy))

    @contextlib.contextmanager
    def _stopping_the_job(self) -> Iterator[None]:
        """A job that went on without being kept would be lost in the next crash, and nobody would have been told."""
        params = self._model.params if self._model else self._initial
        try:
            with Folder(self._path).needing(sum(getattr(value, "nbytes", 0) for value in params.values()), _ADVICE):
                yield
        except Exception as error:
            self._panic(explain(error), self._fedavg.fl_ctx)
            raise
