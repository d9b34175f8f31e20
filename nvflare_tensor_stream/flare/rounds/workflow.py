"""`QuorumFedAvg`, the workflow that runs FedAvg's rounds through the loop in `loop.py`."""

from __future__ import annotations

from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import JobMetaKey
from nvflare.apis.shareable import Shareable
from nvflare.app_common.workflows.fedavg import FedAvg

from ... import PACKAGE
from ...policy.fedavg import check_settings
from ...policy.quorum import Quorum
from ..patches import building
from .loop import Loop


class QuorumFedAvg(FedAvg):
    """FedAvg that saves every round, never saves a new NaN, and need not wait for every site.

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
        check_settings(vars(self))
        quorum = Quorum(min_responses, wait_time_after_min_received, round_timeout)
        quorum.check(self.num_clients)
        # Export keeps only arguments that are stored under their own names.
        self.min_responses, self.wait_time_after_min_received, self.round_timeout = quorum
        self.loop = Loop(self, quorum)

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
        self.loop.run()

    def sample_clients(self, num_clients: int | None = None) -> list[str]:
        return self.loop.sample(num_clients)

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        self.log_info(fl_ctx, f"the result of {client.name} came after its round, and is not used")
