"""Sends one round's task, takes its results, and decides when the round has enough of them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from nvflare.apis.controller_spec import ClientTask, OperatorMethod, Task, TaskOperatorKey
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ...errors import ConfigError, PayloadError, StorageError, TensorStreamError
from ...policy.quorum import Quorum, RoundState, Tally
from ..job.events import set_round
from ..job.failures import explain, unexplained
from ..patches import rounds
from .outlook import Outlook

_CHECK_SECONDS = 0.01
# After a rejected result has lost a round, the other sites get as long again as the round has taken, within these
# limits. Their results are often rejected for the same reason, and the job's error then names them all.
_LEAST_GRACE_SECONDS, _MOST_GRACE_SECONDS = 10.0, 120.0


class RoundFailed(TensorStreamError):
    """A round cannot be finished. If the cause is `passing`, another submission of the job may get past it."""

    def __init__(self, message: str, *, passing: bool) -> None:
        super().__init__(message)
        self.passing = passing


class Miss(NamedTuple):
    """Why a site's result cannot be used."""

    cause: str
    lasting: bool = False  # whether the cause would be the same in every submission


class RoundHooks:
    """The hooks by which a round asks and tells about its sites. In a streamed job, `ServerSite` overrides them."""

    is_asked_to_stop = False  # an admin has asked the job to stop after the current round
    has_stopped = False  # a loop has stopped on that request, so any later loop runs no round

    def failure_of(self, site: str) -> Miss | None:
        """Returns why a site's last task failed."""
        return None

    def name_gone(self, sites: Iterable[str]) -> str:
        return "; ".join(f"{site} has gone" for site in sorted(sites))

    def note_rejected(self, site: str, task: str, round: int, cause: str) -> None:
        pass

    def note_too_late(self, site: str, task: str, round: int) -> None:
        pass

    def close_round(self, round: int, used: set[str], left_out: set[str]) -> None:
        pass

    def note_stopped(self, round: int) -> None:
        pass

    def sending_ahead(self, fedavg: Any, outlook: Outlook) -> AbstractContextManager[None]:
        """Returns the context within which a round collects and folds, and may meanwhile send its model ahead."""
        return nullcontext()


class Collection:
    """Sends one round's task and collects its results. `accept` takes a result, or raises to reject it."""

    def __init__(
        self, fedavg: Any, quorum: Quorum, sampled: list[str], hooks: RoundHooks, accept: Callable[[FLModel], Any]
    ) -> None:
        self._fedavg, self._quorum, self._sampled, self._hooks, self._accept = fedavg, quorum, sampled, hooks, accept
        self._round: int = fedavg.current_round
        self._meta: dict[str, Any] = {}
        self._started = time.monotonic()
        self._used: set[str] = set()
        self._missed: dict[str, Miss] = {}
        self._has_rejected = False
        self._broken: Exception | None = None  # the server's own failure to take a result
        self._answered = threading.Event()

    def send(self, model: FLModel) -> None:
        name, data, self._meta = self._fedavg.task_name, FLModelUtils.to_shareable(model), model.meta
        data.add_cookie(AppConstants.CONTRIBUTION_ROUND, self._round)
        how = {
            TaskOperatorKey.OP_ID: name,
            TaskOperatorKey.METHOD: OperatorMethod.BROADCAST,
            TaskOperatorKey.TIMEOUT: 0,
        }
        callbacks = {"before_task_sent_cb": self._announce, "result_received_cb": self._take}
        task = Task(name, data, props={AppConstants.META_DATA: model.meta}, operator=how, **callbacks)
        self._fedavg.info(f"Sending task {name} to {self._sampled}")
        # NVFlare would count a site's error towards a quorum, so it is told to wait for all, and `close` ends the task.
        self._fedavg.broadcast(task, self._fedavg.fl_ctx, self._sampled, len(self._sampled))

    def wait(self, check_goes_on: Callable[[], None]) -> set[str]:
        """Waits until the round is decided, and returns the sites whose results it has. Raises if they are too few."""
        state = self._wait(check_goes_on)
        # NVFlare removes a task under the lock that it holds to pass on a result. So no result comes after that.
        self._fedavg.cancel_all_tasks()
        while self._fedavg.get_num_standing_tasks():
            check_goes_on()
            time.sleep(_CHECK_SECONDS)
        check_goes_on()
        if self._broken:
            raise self._broken
        if len(self._used) < self._needed():
            raise self._failure(timed_out=state == RoundState.TIMED_OUT)
        self._hooks.close_round(self._round, self._used, left_out := {*self._sampled} - self._used)
        if left_out:
            self._fedavg.info(f"round {self._round} goes on without {', '.join(sorted(left_out))}")
        return self._used

    def _needed(self) -> int:
        """Returns how many results the round needs. FedAvg's `ignore_result_error` can excuse errors, or allow none."""
        ignores_errors, sampled = rounds.ignores_errors(self._fedavg), len(self._sampled)
        if ignores_errors is False and self._missed:
            return sampled
        return self._quorum.needs(max(sampled - (len(self._missed) if ignores_errors else 0), 1))

    def _wait(self, check_goes_on: Callable[[], None]) -> RoundState:
        reached = lost = None
        while not self._broken:
            check_goes_on()
            # The awaited sites are read before the used ones, so a result that comes between is counted at least once.
            awaited = self._awaited() if self._fedavg.get_num_standing_tasks() else []
            counted, needed, seconds = len(self._used), self._needed(), time.monotonic() - self._started
            reached = seconds if reached is None and counted >= needed else reached
            state = self._quorum.judge(Tally(counted, len(awaited), seconds, seconds - (reached or seconds)), needed)
            if state == RoundState.TOO_FEW and self._has_rejected and awaited:
                lost = lost or seconds
                if seconds - lost > min(max(lost, _LEAST_GRACE_SECONDS), _MOST_GRACE_SECONDS):
                    return state
            elif state != RoundState.WAIT:
                return state
            self._answered.wait(_CHECK_SECONDS)
            self._answered.clear()
        return RoundState.TOO_FEW

    def _awaited(self) -> list[str]:
        silent = (site for site in self._sampled if site not in self._used and site not in self._missed)
        return [site for site in silent if not self._fedavg.get_client_disconnect_time(site)]

    def _announce(self, client_task: ClientTask, fl_ctx: FLContext) -> None:
        data = client_task.task.data
        self._fedavg.fire_event_with_data(AppEventType.BEFORE_TRAIN_TASK, fl_ctx, AppConstants.TRAIN_SHAREABLE, data)

    def _take(self, client_task: ClientTask, fl_ctx: FLContext) -> None:
        """Handles a result. NVFlare calls this on the thread that received it, one result at a time."""
        site, result, client_task.result = client_task.client.name, client_task.result, None
        set_round(self._round, fl_ctx)
        self._fedavg.fire_event(AppEventType.BEFORE_CONTRIBUTION_ACCEPT, fl_ctx)
        miss: Miss | None
        if failed := (code := result.get_return_code()) != ReturnCode.OK:
            miss = self._hooks.failure_of(site) or Miss(unexplained(code))
        else:
            miss = self._offer(site, result)
        fl_ctx.set_prop(AppConstants.AGGREGATION_ACCEPTED, miss is None, private=True, sticky=False)
        after, offered = AppEventType.AFTER_CONTRIBUTION_ACCEPT, None if failed else result
        self._fedavg.fire_event_with_data(after, fl_ctx, AppConstants.TRAINING_RESULT, offered)
        if miss:
            self._missed[site] = miss
        else:
            self._used.add(site)
        self._answered.set()

    def _offer(self, site: str, result: Shareable) -> Miss | None:
        """Gives a result to the aggregator, and returns why it was rejected, if it was."""
        try:
            model = FLModelUtils.from_shareable(result)
            model.meta.update(client_name=site, props=self._meta)
            if not model.params:
                raise PayloadError("it has no tensors")
            self._accept(model)
        except (ConfigError, MemoryError, StorageError) as error:  # the server's fault, so the round fails
            self._broken = error
            return Miss(explain(error))
        except Exception as error:
            cause = f"its result was rejected: {explain(error).removeprefix(f'rejected the result of {site}: ')}"
            self._fedavg.error(f"{site}: {cause}")
            self._hooks.note_rejected(site, self._fedavg.task_name, self._round, cause)
            self._has_rejected = True
            return Miss(cause)
        return None

    def _failure(self, *, timed_out: bool) -> RoundFailed:
        missing, needed = sorted({*self._sampled} - self._used), self._needed()
        causes = [f"{site}: {miss.cause}" for site, miss in sorted(self._missed.items())]
        if gone := [site for site in missing if site not in self._missed and site not in self._awaited()]:
            causes.append(self._hooks.name_gone(gone))
        for site in self._awaited() if timed_out else ():
            self._hooks.note_too_late(site, self._fedavg.task_name, self._round)
        passing = len(self._sampled) - sum(miss.lasting for miss in self._missed.values()) >= needed
        if len(self._missed) == len(causes) == 1 and not (self._quorum.min_responses or timed_out):
            return RoundFailed(causes[0], passing=passing)
        has = f"reached its round_timeout of {self._quorum.round_timeout:g} s with" if timed_out else "has"
        results = f"{len(self._used)} of the {needed} results that it needs"
        none = f", and none from {', '.join(missing)}" if missing else ""
        return RoundFailed(". ".join([f"round {self._round} {has} {results}{none}", *causes]), passing=passing)
