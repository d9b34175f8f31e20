"""`DiskAggregator`, which connects NVFlare's workflows to the mean on disk in `fold/`."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ... import PACKAGE
from ...checkpoint.files import describe_model
from ...checkpoint.names import OtherNames, examples
from ...checkpoint.ties import ties_of
from ...checkpoint.weights import MappedWeights
from ...errors import ConfigError, PayloadError, StorageError, TensorStreamError
from ...fold.early import EarlyFold, SettledRound
from ...fold.folding import Layout, Output
from ...fold.mean import Begun, Mean
from ...fold.optimizers import Optimizer
from ...fold.parameters import parameters_of
from ...options import Options, matcher, patterns
from ...policy.fedavg import check_settings
from ...scratch.folder import Folder
from ...transfer.server.arrivals import Halted
from ...transfer.server.next_model import NextModel
from ...wire.calls import Outline
from ..job.folders import SUMS, working_folder
from ..job.workflow_facts import is_aborted, is_fedopt, known_parameters
from ..patches import building, running
from ..rounds.contributions import Contributions, steps_of
from ..rounds.resume import KeepsOptimizer
from ..rounds.supported import USE_OUR_OPTIMIZER
from ..streaming.ahead import TakesPackedResults
from ..streaming.base import server_site
from ..streaming.sender import is_streamed
from .persistor import SafetensorsPersistor

_NOT_WITH_FEDOPT = f"FedOpt would take DiskAggregator's weights for a difference; {USE_OUR_OPTIMIZER}"


class DiskAggregator(ModelAggregator, TakesPackedResults, KeepsOptimizer):
    """FedAvg whose results and global model are files, so its memory does not depend on the model's size.

    Args:
        aggregation_weights: A factor for each site's weight, by name. By default the workflow's.
        exclude_vars: A regular expression for tensors that are not averaged. By default the workflow's.
        folder: Where the files go. By default where the streaming components keep theirs.
        optimizer: "sgd", "adam" or "adagrad". Its gradient is the global model minus the sites' mean.
        optimizer_args: Its arguments, as torch.optim names them.
        averaged: Patterns of parameters that the optimizer leaves to the mean.
        parameters: Patterns of tensors that the optimizer steps, beside those that are known to be parameters.
    """

    __module__ = PACKAGE

    def __init__(
        self,
        aggregation_weights: dict[str, float] | None = None,
        exclude_vars: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        optimizer: str | None = None,
        optimizer_args: Mapping[str, Any] | None = None,
        averaged: Sequence[str] | None = None,
        parameters: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        check_settings({"aggregation_weights": aggregation_weights, "exclude_vars": exclude_vars})
        if optimizer is None and (optimizer_args or averaged or parameters):
            raise ConfigError('optimizer_args, averaged and parameters need an optimizer, such as optimizer="sgd"')
        self._is_averaged = matcher(patterns("averaged", averaged or ()))
        self._is_parameter = matcher(patterns("parameters", parameters or ()))
        self._optimizer = None if optimizer is None else Optimizer(optimizer, optimizer_args)
        self._stepped: set[str] | None = None  # what the optimizer may step, found from a workflow's first model
        self._only_averaged: set[str] = set()
        self.parameters = parameters
        self.optimizer, self.optimizer_args, self.averaged = optimizer, optimizer_args, averaged
        self.aggregation_weights = aggregation_weights
        self.exclude_vars = exclude_vars
        self.folder = None if folder is None else os.fspath(folder)
        self._files: Folder | None = None
        self.ties = None
        self.remainders = {}
        self._early: EarlyFold | None = None
        self._layout: Layout | None = None  # the layout of the last round's fold
        self._lock = threading.Lock()
        self.reset_stats()

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        if any(map(is_fedopt, building.server_components(job).values())):
            raise ConfigError(_NOT_WITH_FEDOPT)
        building.keep_out_of_custom(job)
        return job.add_component(ctx.comp_id or "aggregator", self, ctx)

    def optimizer_state(self) -> tuple[str | None, Mapping[str, Any]]:
        if not (self._optimizer and self._optimizer.buffers):
            return None, {}
        return f"{self._optimizer.name} ({', '.join(self._optimizer.buffers)})", self._optimizer.state

    def restore_optimizer(self, state: Mapping[str, Any]) -> None:
        if self._optimizer:
            self._optimizer.state = state

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == EventType.START_RUN and (problem := running.RUNNING.missing(fl_ctx)):
            self.system_panic(problem, fl_ctx)
        if event_type in (EventType.START_WORKFLOW, EventType.END_RUN):
            self.restore_optimizer({})
            self.ties, self.remainders, self._stepped, self._only_averaged = None, {}, None, set()
            self._early = self._layout = None
        if event_type == AppEventType.INITIAL_MODEL_LOADED and self._optimizer and self._is_in_use(fl_ctx):
            try:
                self._parameters(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])
            except TensorStreamError as error:
                self.system_panic(str(error), fl_ctx)
        if event_type == EventType.END_RUN and self._files:
            self.reset_stats()
            self._files.remove()

    def reset_stats(self) -> None:
        self._mean: Mean | None = None
        self._taken = Contributions()
        self._broken: StorageError | None = None

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        """Takes a result from ScatterAndGather, and returns whether it was accepted."""
        self.fl_ctx = fl_ctx
        model = FLModelUtils.from_shareable(shareable)
        site = model.meta["client_name"] = fl_ctx.get_peer_context().get_identity_name()
        current = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        if (round := shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND)) not in (None, current):
            self.warning(f"rejected the result of {site}: it is of round {round}, and this is round {current}")
            return False
        if site in self._taken.weights:
            self.warning(f"rejected the result of {site}: this round already has one")
            return False
        try:
            # Unlike FedAvg, ScatterAndGather's own aggregator gives no weight to a result of no steps.
            self._take(model, 0 if model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND) == 0 else steps_of(model))
        except TensorStreamError as error:
            self.error(str(error))
            return False
        return True

    def accept_model(self, model: FLModel) -> None:
        """Takes a result whole, or raises and takes none of it.

        NVFlare calls this under its workflow lock, so it does no arithmetic. `aggregate_model` folds the results, or
        finishes the fold that `fold_ahead` began while they were arriving.
        """
        self._take(model, steps_of(model))

    def _take(self, model: FLModel, steps: float) -> None:
        site = (model.meta or {}).get("client_name", "an unnamed site")
        weight, wanted, differences = self._weight(site, steps), self._wanted(), model.params_type == ParamsType.DIFF
        with self._lock:
            mean = self._mean = self._mean or self._new_mean()
            try:
                update = mean.check(model.params or {}, wanted, differences, weight)
            except PayloadError as error:
                if streaming := server_site(self._context()):
                    streaming.note_unused(site)
                message = f"rejected the result of {site}: {error}"
                if isinstance(error, OtherNames):
                    self.system_panic(message, self._context())
                raise PayloadError(message) from None
            if not weight:
                return
            try:
                with self._folder().needing(mean.room_for()):
                    mean.add(update, site)
            except StorageError as error:  # a good result must not be left out in silence, so the round is lost
                self._broken = error
                raise
            self._taken.add(site, weight, model)

    def aggregate_model(self) -> FLModel:
        early, self._early = self._early, None
        begun = early.hand_over() if early else None
        with self._lock:
            if is_aborted(self._context()):  # FedAvg may still ask, and would save the mean of the few results it has
                self.reset_stats()
                return FLModel(params=self._global_model(), params_type=ParamsType.FULL)
            if self._broken:
                raise self._broken
            self._taken.check_any()
            weights = self._fold(self._mean or self._new_mean(), begun)
            mean = self._taken.mean(weights if is_streamed(self.fl_ctx) else dict(weights), ParamsType.FULL)
            self.reset_stats()
        return mean

    def fold_ahead(self, model: NextModel, may_stop: Callable[[Any], bool], on_halt: Callable[[str], None]) -> None:
        def settle(outlines: dict[str, Outline]) -> SettledRound:
            weights = {site: self._weight(site, outline.steps) for site, outline in outlines.items()}
            taken = Contributions()
            for site in filter(weights.get, outlines):
                taken.add(site, weights[site], FLModel(metrics=outlines[site].metrics))
            metrics = taken.mean(None, None).metrics or {}
            common = set(metrics).intersection(*(outline.metrics or () for outline in outlines.values()))
            if may_stop({name: metrics[name] for name in common}):
                raise Halted("the round's metrics could end the run, by stop_cond")
            with self._lock:
                return SettledRound(self._new_mean(), self._output(), self._layout, weights, self._wanted())

        self._early = EarlyFold(model, settle, on_halt)

    def _weight(self, site: str, steps: float) -> float:
        return float((self._setting("aggregation_weights") or {}).get(site, 1.0)) * steps

    def _wanted(self) -> Callable[[Any], bool]:
        excluded = self._setting("exclude_vars")
        return lambda name: not (excluded and re.search(excluded, str(name)))

    def _setting(self, name: str) -> Any:
        """Returns our value of a setting, or else the workflow's: FedAvg keeps the recipe's and tells no aggregator."""
        value = getattr(self, name) or getattr(running.controller(self._context()), name, None)
        try:
            check_settings({name: value})
        except ConfigError as error:  # FedAvg would only leave the result out
            self.system_panic(str(error), self._context())
            raise
        return value

    def _is_in_use(self, fl_ctx: FLContext) -> bool:
        return getattr(running.controller(fl_ctx), "aggregator", None) is self

    def _parameters(self, model: Mapping[str, Any]) -> set[str]:
        if self._stepped is None:
            named = {name for name in model if self._is_parameter(str(name))}
            if model and self.parameters and not named:
                raise ConfigError(f"parameters={self.parameters!r} matches none of {examples(model)}")
            known = parameters_of(model, known_parameters(running.controller(self._context())), named)
            self._stepped = {name for name in known if not self._is_averaged(str(name))}
        return self._stepped

    def _note_only_averaged(self, names: set[str]) -> None:
        if new := sorted(map(str, names - self._only_averaged)):
            self._only_averaged |= names
            self.info(f"the optimizer leaves {examples(new)} to plain averaging")
            if streaming := server_site(self._context()):
                streaming.note_only_averaged(new)

    def _new_mean(self) -> Mean:
        model = self._global_model()
        if self.ties is None:
            self.ties = ties_of(model)
        mean = Mean(model, self._folder(), self.ties, self._options().threads)
        self.ties, mean.remainders = mean.ties, self.remainders
        return mean

    def _fold(self, mean: Mean, begun: Begun | None) -> MappedWeights:
        with self._folder().needing(mean.room_for(self._optimizer)):
            weights = mean.result(self._output(), begun)
            if self._optimizer and mean.layout:
                self._note_only_averaged(set(mean.changed_floats()) - mean.layout.trained)
        self.remainders, self._layout = mean.remainders, mean.layout
        if streaming := server_site(self._context()):
            streaming.updates.note_fold(mean.samples, self._taken.weights)
        return weights

    def _output(self) -> Output:
        """Returns how to write the new model. One that will be saved is a checkpoint, so saving only names it."""
        fl_ctx = self._context()
        round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        resumes = (streaming := server_site(fl_ctx)) and streaming.options.resume
        saves = resumes or any(isinstance(handler, SafetensorsPersistor) for handler in running.handlers(fl_ctx))
        return Output(
            describe_model(round, self.ties or []) if saves else None,
            self._optimizer,
            self._parameters(self._global_model()) if self._optimizer else (),
            describe_model(round, []) if resumes else None,
        )

    def _global_model(self) -> dict[str, Any]:
        if any(map(is_fedopt, (running.controller(self._context()), *running.handlers(self._context())))):
            raise ConfigError(_NOT_WITH_FEDOPT)
        learnable = self._context().get_prop(AppConstants.GLOBAL_MODEL)
        weights = learnable.get(ModelLearnableKey.WEIGHTS) if learnable else None
        if not weights:  # FedAvg publishes a model that it was given directly only after the first round
            given = getattr(running.controller(self._context()), "model", None)
            weights = given.params if isinstance(given, FLModel) else given
        if not isinstance(weights, dict) or not weights:
            raise ConfigError(
                "DiskAggregator needs an initial model; give the job a persistor such as SafetensorsPersistor"
            )
        return weights

    def _folder(self) -> Folder:
        if self._files is None:
            options = self._options()
            self._files = working_folder(self._context(), SUMS, self.folder or options.folder, options.max_disk_bytes)
        return self._files

    def _options(self) -> Options:
        return streaming.options if (streaming := server_site(self._context())) else Options()

    def _context(self) -> FLContext:
        if self.fl_ctx is None:
            raise ConfigError("DiskAggregator has had no START_RUN event; it works only inside a job")
        return self.fl_ctx
