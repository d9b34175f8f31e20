"""FedAvg's rounds, written as one loop. It takes its settings from a FedAvg workflow, and fires FedAvg's events."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fedprox_utils import set_fedprox_metadata
from nvflare.app_common.utils.tensor_disk_offload_context import cleanup_tensor_disk_offload, setup_tensor_disk_offload
from nvflare.fuel.utils.memory_utils import cleanup_memory

from ...errors import PayloadError, TaskOver, TensorStreamError
from ...policy.fedavg import check_settings
from ...policy.quorum import Quorum
from ...tensors.finite import check_finite
from ...wire.past import Past
from ..job import persistors
from ..job.events import set_round
from ..job.failures import explain, stop_job
from ..job.workflow_facts import folds_on_disk, is_aborted
from ..patches import rounds
from .collecting import Collection, RoundFailed, RoundHooks
from .contributions import MemoryAggregator, describe_mean, hide_weights
from .outlook import Outlook, obstacle_to_sending_ahead
from .resume import Resumption
from .stopping import Stopping


class Loop:
    """Runs a workflow's rounds. A job that streams sets `hooks`, and by its options `resumption` and `keep_every`."""

    def __init__(self, fedavg: Any, quorum: Quorum) -> None:
        self.hooks = RoundHooks()
        self.resumption: Resumption | None = None
        self.keep_every: int | None = None
        self.is_running = False
        self._fedavg = fedavg
        self._quorum = quorum
        self._checked: dict[Any, Any] | None = None  # what `check_finite` kept of the last model, to compare the next
        self._promised: list[str] = []  # sites that will be in the next round, unless they go

    def run(self) -> None:
        fedavg = self._fedavg
        with self._running():
            model, numbers = self._start()
            aggregator, stopping = fedavg.aggregator or MemoryAggregator(fedavg, model), Stopping(fedavg)
            for number in () if self.hooks.has_stopped else numbers:
                self._announce(model, number)
                sites = fedavg.sample_clients(fedavg.num_clients)
                with self.hooks.sending_ahead(fedavg, self._look_ahead(sites, number == numbers[-1])):
                    # With sending ahead, the fold begins on other threads while the results are being collected.
                    used = self._collect(model, sites, aggregator)
                    mean = self._fold(aggregator, len(used))
                is_last = stopping.judge(mean)  # the metrics are of the model that was sent, so it may be the best
                model = fedavg.update_model(model, mean)
                self._check(model)
                self._save(model)
                self._keep(number, model, used, stopped=is_last and number != numbers[-1])
                stopping.check_is_reported(mean)
                if is_last:
                    break
                if self.hooks.is_asked_to_stop and number != numbers[-1]:
                    self.hooks.note_stopped(number)
                    break
                if fedavg.memory_gc_rounds and (number + 1) % fedavg.memory_gc_rounds == 0:
                    cleanup_memory()
            fedavg.info("Finished FedAvg.")

    def sample(self, count: int | None = None) -> list[str]:
        """Returns `count` of the sites that have not gone. If they are too few, it returns all, and the round fails."""
        sites = [client.name for client in self._fedavg.engine.get_clients()]
        present = [site for site in sites if not self._fedavg.get_client_disconnect_time(site)]
        count = min(count or len(sites), len(sites))
        if len(present) < self._quorum.needs(count):
            return sites
        if count >= len(present):
            return present
        promised = [site for site in self._promised if site in present]
        return promised + random.sample(
            [site for site in present if site not in promised], max(count - len(promised), 0)
        )

    def past(self, site: str) -> Past | None:
        """Returns what a site is told with its task, if this loop may have let it miss the first rounds."""
        if self.resumption and self.resumption.resumed:
            return Past(self._fedavg.start_round, True, self.resumption.trained_before(site))
        return Past(self._fedavg.start_round, False, 0) if self._quorum.min_responses else None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Turns whatever ends the rounds early into the job's failure, unless the job has been stopped already."""
        fedavg, self.is_running = self._fedavg, True
        offload = setup_tensor_disk_offload(fedavg.engine, fedavg.enable_tensor_disk_offload, self._fl_ctx.get_job_id())
        try:
            yield
        except TensorStreamError as error:
            if not self._is_aborted():
                failed = error if isinstance(error, RoundFailed) else RoundFailed(explain(error), passing=False)
                stop_job(fedavg.system_panic, str(failed), self._fl_ctx, passing=failed.passing)
        finally:
            self.is_running = False
            cleanup_tensor_disk_offload(fedavg.engine, offload)

    def _start(self) -> tuple[FLModel, range]:
        """Returns the model to send first, and the rounds that are left."""
        fedavg = self._fedavg
        check_settings(vars(fedavg))
        rounds.ROUNDS.require(fedavg)
        self._fl_ctx.set_prop(AppConstants.NUM_ROUNDS, fedavg.num_rounds, private=True, sticky=False)
        given = fedavg.load_model() if fedavg.model is None else fedavg.model
        self._check_goes_on()
        model = given if isinstance(given, FLModel) else FLModel(params=given)
        # A trainer may set its learning rate by these numbers, so they cover the whole run, even in a resumed job.
        model.start_round, model.total_rounds = fedavg.start_round, fedavg.num_rounds
        numbers = range(fedavg.start_round, fedavg.start_round + fedavg.num_rounds)
        if self.resumption:
            numbers = self.resumption.start(model, numbers)
        self._checked = None
        self._check(model)
        return model, numbers

    def _announce(self, model: FLModel, number: int) -> None:
        fedavg = self._fedavg
        self._check_goes_on()
        fedavg.info(f"Round {number} started.")
        fedavg.current_round = model.current_round = number
        for fl_ctx in filter(None, (self._fl_ctx, fedavg.aggregator and fedavg.aggregator.fl_ctx)):
            set_round(number, fl_ctx)
        set_fedprox_metadata(model, fedavg.fedprox_mu)
        fedavg.event(AppEventType.ROUND_STARTED)

    def _look_ahead(self, sites: list[str], is_last: bool) -> Outlook:
        """Chooses the next round's sites now, if its model may go ahead to them."""
        obstacle, self._promised = obstacle_to_sending_ahead(self._fedavg, self._quorum, sites), []
        if not (obstacle or is_last):
            self._promised = self.sample(self._fedavg.num_clients)
        return Outlook(sites, self._promised, obstacle)

    def _collect(self, model: FLModel, sites: list[str], aggregator: Any) -> set[str]:
        """Sends the model, and gives the aggregator each result. Returns the sites whose results it accepted."""
        self._check_goes_on()
        aggregator.reset_stats()
        collection = Collection(self._fedavg, self._quorum, sites, self.hooks, aggregator.accept_model)
        collection.send(model)
        return collection.wait(self._check_goes_on)

    def _fold(self, aggregator: Any, count: int) -> FLModel:
        fedavg = self._fedavg
        fedavg.event(AppEventType.BEFORE_AGGREGATION)
        self._check_goes_on()
        with self._naming_the_round():
            mean: FLModel = aggregator.aggregate_model()
        describe_mean(mean, count, fedavg)
        fedavg.fire_event_with_data(AppEventType.AFTER_AGGREGATION, self._fl_ctx, AppConstants.AGGREGATION_RESULT, mean)
        hide_weights(mean)
        self._check_goes_on()
        return mean

    def _check(self, model: FLModel) -> None:
        """Raises if the model has a NaN or an infinity that the last one lacked. `DiskAggregator` checks its own."""
        if not folds_on_disk(self._fedavg):
            with self._naming_the_round():
                params = model.params or {}
                self._checked = check_finite(params if self._checked is None else self._checked, params)

    @contextlib.contextmanager
    def _naming_the_round(self) -> Iterator[None]:
        try:
            yield
        except PayloadError as error:
            raise PayloadError(f"the model of round {self._fedavg.current_round} is not saved: {error}") from None

    def _save(self, model: FLModel) -> None:
        """Saves the model, and raises if the job has been stopped, since a persistor may then have skipped the save."""
        self._check_goes_on()
        self._fedavg.save_model(model)
        self._check_goes_on()

    def _keep(self, number: int, model: FLModel, used: set[str], *, stopped: bool) -> None:
        """Keeps the saved model for `keep_every`, and the round for `resume`. `stopped`: `stop_cond` ended the run."""
        if for_good := self.keep_every is not None and (number + 1) % self.keep_every == 0:
            persistors.keep_saved_model(self._fedavg, number)
        if self.resumption:
            self.resumption.keep(number, model, used, stopped=stopped, for_good=for_good)

    def _check_goes_on(self) -> None:
        if self._is_aborted():
            raise TaskOver("the job has been stopped")

    def _is_aborted(self) -> bool:
        return bool(self._fedavg.abort_signal.triggered) or is_aborted(self._fl_ctx)

    @property
    def _fl_ctx(self) -> FLContext:
        return self._fedavg.fl_ctx


def loop_of(workflow: Any) -> Loop | None:
    """Returns the loop that a workflow has, if any."""
    loop = getattr(workflow, "loop", None)
    return loop if isinstance(loop, Loop) else None


def give_loop(fedavg: Any) -> Loop:
    """Makes NVFlare's FedAvg run its rounds through a `Loop`."""
    fedavg.loop = loop = Loop(fedavg, Quorum())
    fedavg.run, fedavg.sample_clients = loop.run, loop.sample
    return loop
