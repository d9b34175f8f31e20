"""Finds the sites that no longer run the job. NVFlare would wait for ever for one that was restarted.

A site that has gone is marked as disconnected in NVFlare, so each workflow does what it would do for any such site.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from nvflare.apis.client import Client
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import CellMessageAuthHeaderKey, FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import job_from_meta
from nvflare.app_common.app_event_type import AppEventType

from ...journal import Gone, Record
from ...policy.presence import Presence, PresenceReply
from ...transfer.link.threads import in_thread
from ..job.events import SERVER, on
from ..job.failures import stop_job
from ..monitoring.monitor import log
from ..patches import presence, resume, running

_PAUSE_SECONDS = 4.0
_ANSWER_SECONDS = 10.0
_BY_NVFLARE = "NVFlare reports that it has logged out or stopped answering"


class RollCall:
    """Asks after quiet sites, and reports the ones that have gone. A healthy job has no messages of this kind."""

    def __init__(self, timeout: float, add: Callable[[Record], None], panic: Callable[[str, FLContext], None]) -> None:
        self._timeout = timeout
        self._add = add
        self._stop = partial(stop_job, panic, passing=True)
        self._sites: dict[str, Presence] = {}
        self._gone: dict[str, str] = {}  # the reason for each site that has gone
        self._announced: set[str] = set()
        self._has_no_result = False
        self._is_on = False
        self._stopped = threading.Event()

    def name(self, sites: Iterable[str]) -> str:
        return "; ".join(f"{site} has gone: {self._gone.get(site, _BY_NVFLARE)}" for site in sorted(sites))

    @on(SERVER, EventType.START_RUN)
    def _start(self, fl_ctx: FLContext) -> None:
        if presence.PRESENCE.is_available(fl_ctx) and not presence.sites_take_turns(fl_ctx):
            self._is_on = True
            presence.on_hearing(fl_ctx, self._hear)
            engine = fl_ctx.get_engine()
            in_thread(lambda: self._watch(engine.new_context()))

    @on(SERVER, EventType.START_WORKFLOW)
    def _tell_the_next_workflow(self, fl_ctx: FLContext) -> None:
        for site in list(self._gone) if self._is_on else ():
            presence.report_dead(running.starting(fl_ctx), site)

    @on(SERVER, EventType.CLIENT_DISCONNECTED)
    def _note_gone(self, fl_ctx: FLContext) -> None:
        """Records a site that has gone, and stops a job that needs it. NVFlare would stop without naming a site."""
        site = fl_ctx.get_prop(FLContextKey.DISCONNECTED_CLIENT_NAME)
        if site in self._announced:
            return
        self._announced.add(site)
        self._add(Gone(time.time(), site, self._gone.setdefault(site, _BY_NVFLARE)))
        log.warning(self.name([site]))
        job, gone = job_from_meta(fl_ctx.get_prop(FLContextKey.JOB_META) or {}), list(self._gone)
        least = max(job.min_sites or 1, 1)
        if site in (job.required_sites or ()):
            self._stop(f"{self.name([site])}. It is one of the job's mandatory_clients", fl_ctx)
        elif len(fl_ctx.get_engine().get_clients()) - len(gone) < least:
            self._stop(f"{self.name(gone)}. The job needs {least} of its sites", fl_ctx)

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _start_round(self, fl_ctx: FLContext) -> None:
        self._has_no_result = True

    @on(SERVER, EventType.BEFORE_PROCESS_SUBMISSION)
    def _note_result(self, fl_ctx: FLContext) -> None:
        self._has_no_result = False

    @on(SERVER, AppEventType.BEFORE_AGGREGATION)
    def _check_round(self, fl_ctx: FLContext) -> None:
        """Stops the job if sites have gone and none sent a result. FedAvg would go on with a model of no tensors."""
        if self._has_no_result and self._gone:
            self._stop(f"no site has sent a result in this round. {self.name(list(self._gone))}", fl_ctx)

    @on(SERVER, EventType.ABOUT_TO_END_RUN, EventType.END_RUN)
    def _end(self, fl_ctx: FLContext) -> None:
        self._stopped.set()

    def _hear(self, site: str) -> None:
        self._presence(site).hear(time.monotonic())
        self._announced.discard(site)
        if self._gone.pop(site, None):
            log.info(f"{site} is back")

    def _presence(self, site: str) -> Presence:
        return self._sites.setdefault(site, Presence(time.monotonic()))

    def _watch(self, fl_ctx: FLContext) -> None:
        while not self._stopped.wait(_PAUSE_SECONDS):
            sites = (each for each in fl_ctx.get_engine().get_clients() if each.name not in self._gone)
            quiet = [each for each in sites if self._presence(each.name).is_quiet(time.monotonic())]
            for site, answer in _ask_after(quiet, fl_ctx):
                reason = self._sites[site].judge(answer, time.monotonic(), self._timeout)
                if reason and (workflow := running.controller(fl_ctx)):
                    self._gone[site] = reason
                    presence.report_dead(workflow, site)


def _ask_after(sites: list[Client], fl_ctx: FLContext) -> Iterator[tuple[str, PresenceReply | None]]:
    """Yields each site's presence, or None for no answer. A site's main process lists the job's among its peers."""
    job = fl_ctx.get_job_id()
    if resume.is_simulated(fl_ctx):
        peers = presence.simulated_peers(fl_ctx)
        yield from ((site.name, PresenceReply(f"{site.name}.{job}" in peers, restarted=False)) for site in sites)
        return
    asked = {site.get_fqcn() or site.name: site for site in sites}
    replies = presence.ask_for_peers(fl_ctx.get_engine().get_cell(), list(asked), _ANSWER_SECONDS) if asked else {}
    for address, site in asked.items():
        if (reply := replies.get(address)) is None or not isinstance(reply.payload, list):
            yield site.name, None
        else:
            # A site gets a new token whenever it logs in.
            restarted = reply.get_header(CellMessageAuthHeaderKey.TOKEN, site.token) != site.token
            yield site.name, PresenceReply(f"{address}.{job}" in reply.payload, restarted)
