"""`QuorumFedAvg`."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Collection
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import JobMetaKey
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.fedavg import FedAvg

from ... import PACKAGE
from ...policy.quorum import Quorum, RoundState, Tally
from ..components.base import server_site
from ..components.pacing import CHECK_SECONDS
from ..patches import building

# NVFlare would count a site's error towards the quorum, so it is told to wait, and the round is closed here.
_FOR_EVER = 1 << 31


class _StoppedError(Exception):
    """Takes FedAvg out of a round before it aggregates or saves."""


class QuorumFedAvg(FedAvg):
    """NVFlare's FedAvg, whose rounds need not wait for every site.

    It also takes all of FedAvg's arguments, such as `num_clients`, `num_rounds`, `aggregator` and `stop_cond`.

    Args:
        min_responses: How many sites' results a round needs. By default, those of all the sites that it sampled.
        wait_time_after_min_received: Seconds for which a round that has that many still waits for the others.
        round_timeout: Seconds after which a round ends. With too few results, the job then fails.
    """

    __module__ = PACKAGE

    def __init__(
        self,
        *args: Any,
        min_responses: int | None = None,
        wait_time_after_min_received: float = 0,
        round_timeout: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._take(Quorum(min_responses, wait_time_after_min_received, round_timeout))

    @classmethod
    def convert(cls, fedavg: Any, quorum: Quorum) -> None:
        """Makes one of the FedAvg that a recipe has built, whatever arguments it was given."""
        fedavg.__class__ = cls
        cls._take(fedavg, quorum)

    def _take(self, quorum: Quorum) -> None:
        quorum.check(self.num_clients)
        # Export keeps only arguments that are stored under their own names.
        self.min_responses, self.wait_time_after_min_received, self.round_timeout = self._quorum = quorum
        self._answered: set[str] = set()
        self._used: set[str] = set()

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        building.keep_out_of_custom(job)
        return job.add_controller(self, ctx)

    def start_controller(self, fl_ctx: FLContext) -> None:
        super().start_controller(fl_ctx)
        # NVFlare stops a job that has fewer sites left than it needed to start.
        meta, key = fl_ctx.get_prop(FLContextKey.JOB_META), JobMetaKey.MIN_CLIENTS.value
        if self.min_responses and meta:
            meta[key] = min(meta.get(key) or 1, self.min_responses)

    def run(self) -> None:
        with contextlib.suppress(_StoppedError):
            super().run()

    def sample_clients(self, num_clients: int | None = None) -> list[str]:
        sites = [client.name for client in self.engine.get_clients()]
        present = [site for site in sites if not self.get_client_disconnect_time(site)]
        needed = self._quorum.needs(min(num_clients or len(sites), len(sites)))
        if len(present) < needed:
            gone = self._name_gone({*sites} - {*present})
            self._stop(f"round {self.current_round} needs {needed} sites, and has {len(present)}{gone}")
        sampled = random.sample(present, num_clients) if num_clients and num_clients < len(present) else present
        self.info(f"Sampled clients: {sampled}")
        return sampled

    def send_model(
        self,
        task_name: str = "train",
        data: FLModel | None = None,
        targets: list[str] | None = None,
        min_responses: int | None = None,
        timeout: int = 0,
        callback: Callable[[FLModel], Any] | None = None,
    ) -> None:
        """Returns once the round is closed."""
        sites = targets or self.sample_clients()
        self._answered, self._used = set(), set()

        def add(result: FLModel) -> bool:
            site = result.meta["client_name"]
            if accepted := callback is not None and callback(result) is not False:
                self._used.add(site)
            return accepted

        needed = self._quorum.needs(len(sites))
        self.broadcast_model(data, task_name, sites, needed, 0, _FOR_EVER, blocking=False, callback=add)
        state = self._wait(sites, needed)
        # NVFlare removes a task under the lock that it holds while it adds a result. So none is added after this.
        self.cancel_all_tasks()
        while self.get_num_standing_tasks():
            self._pause()
        if self.abort_signal.triggered:
            raise _StoppedError
        if self._counted() < needed:
            self._fail(state, sites, needed)
        if streaming := server_site(self.fl_ctx):
            streaming.close_round(self.current_round, sites, self._used)
        if left_out := sorted({*sites} - self._used):
            self.info(f"round {self.current_round} goes on without {', '.join(left_out)}")

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            self._answered.add(fl_ctx.get_peer_context().get_identity_name())

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        self.log_info(fl_ctx, f"the result of {client.name} came after its round, and is not used")

    def _counted(self) -> int:
        """With no quorum set, a round goes on without a result that the aggregator rejects, as in FedAvg."""
        return len(self._used if self.min_responses else self._answered)

    def _wait(self, sites: Collection[str], needed: int) -> RoundState:
        started, reached = time.monotonic(), None
        while True:
            # In this order, so that a result that comes in between is counted at least once.
            awaited = [each for each in sites if not (each in self._answered or self.get_client_disconnect_time(each))]
            awaited = awaited if self.get_num_standing_tasks() else []
            counted, now = self._counted(), time.monotonic()
            reached = reached or (now if counted >= needed else None)
            state = self._quorum.judge(Tally(counted, len(awaited), now - started, now - (reached or now)), needed)
            if state != RoundState.WAIT:
                return state
            self._pause()

    def _pause(self) -> None:
        if self.abort_signal.triggered:
            raise _StoppedError
        time.sleep(CHECK_SECONDS)

    def _fail(self, state: RoundState, sites: Collection[str], needed: int) -> None:
        missing = sorted({*sites} - self._used)
        had = f"{self._counted()} of the {needed} results that it needs, and none from {', '.join(missing)}"
        gone = self._name_gone([site for site in missing if self.get_client_disconnect_time(site)])
        if state != RoundState.TIMED_OUT:
            self._stop(f"round {self.current_round} has {had}{gone}")
        if streaming := server_site(self.fl_ctx):
            streaming.note_too_late({*missing} - self._answered, self.task_name, self.current_round)
        self._stop(f"round {self.current_round} reached its round_timeout of {self.round_timeout:g} s with {had}{gone}")

    def _name_gone(self, sites: Collection[str]) -> str:
        if not sites:
            return ""
        streaming = server_site(self.fl_ctx)
        return f". {streaming.roll_call.name(sites)}" if streaming else f". Gone: {', '.join(sorted(sites))}"

    def _stop(self, problem: str) -> None:
        if not self.abort_signal.triggered:
            self.panic(problem)
        raise _StoppedError
