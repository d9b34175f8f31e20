"""Adds up a job's journal by round, by site and by task."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import TensorStreamError
from ..journal import (
    HISTORY_NAME,
    JOURNAL_NAME,
    Averaged,
    Bypass,
    Closed,
    Ended,
    Failure,
    Gone,
    Handover,
    HubModel,
    Kept,
    KeyMetrics,
    Metrics,
    NotAhead,
    Progress,
    Record,
    Resumed,
    SiteModel,
    Started,
    Stopped,
    StopRequest,
    Timing,
    Transfer,
    Unstreamed,
    Unused,
    Update,
    Updates,
    parse_record,
)
from ..submission import RECORD_NAME, RUNNING_FOLDER, WORKSPACE_MARKER
from ..system import documents
from . import accounts
from .outliers import Outlier, Outliers
from .search import journals_in
from .totals import Totals, finite, in_order
from .training import tensorboard_metrics


@dataclass
class Summary:
    """Everything that a report shows of a job, including the earlier jobs of a run that was resumed."""

    workspace: Path
    codec: str = "unknown"
    status: str = "running"  # "running", "finished", "aborted" or "failed"
    first_time: float = 0.0
    last_time: float = 0.0
    total: Totals = field(default_factory=Totals)
    rounds: dict[int, Totals] = field(default_factory=dict)
    tasks: dict[str, Totals] = field(default_factory=dict)  # the tasks outside any round, by name
    failures: list[Failure] = field(default_factory=list)
    under_way: list[Progress] = field(default_factory=list)
    cache: bool = False
    unused_results: int = 0
    averaged: list[Averaged] = field(default_factory=list)
    hub_model: HubModel | None = None
    site_models: dict[str, SiteModel] = field(default_factory=dict)
    gone: list[Gone] = field(default_factory=list)
    resumes: list[Resumed] = field(default_factory=list)
    next_round: int | None = None  # the round that the resume folder would go on with
    unstreamed: str | None = None  # why some or all of the models were not streamed
    never_ahead: str | None = None  # why no round of this job can send its model ahead
    server_disk_bytes: int = 0
    key_metrics: list[str] = field(default_factory=list)
    is_asked_to_stop: bool = False
    stopped_after: int | None = None  # the round after which an admin had the last job end

    @cached_property
    def outliers(self) -> list[Outlier]:
        judge = Outliers()
        return [each for number, totals in self.rounds.items() for each in judge.among(number, totals.updates)]

    @property
    def time_by_part(self) -> dict[str, float] | None:
        """The seconds spent in each part of a round, summed over the rounds that have ended."""
        return accounts.summed(totals.time_by_part for totals in self.rounds.values())

    @cached_property
    def metric_names(self) -> set[str]:
        return {name for totals in (*self.rounds.values(), *self.tasks.values()) for name in totals.metrics}

    @property
    def ending(self) -> str:
        """The reason why the job ended, as far as its journal shows."""
        if fatal := next((failure for failure in self.failures if failure.fatal), None):
            return fatal.message
        return {
            "finished": "it had finished" if self.stopped_after is None else "an admin had stopped it",
            "aborted": "it was aborted, by a person or because a site's job process died",
        }.get(self.status, "the server's job process died, or the server was restarted")

    def by_site_and_round(self, metric: str) -> dict[str, list[tuple[int, float]]]:
        points = defaultdict(list)
        for number, totals in self.rounds.items():
            for site, reported in totals.site_metrics.items():
                if metric in reported:
                    points[site].append((number, reported[metric]))
        return {site: points[site] for site in in_order(points)}

    def updates_by_site(self, figure: str) -> dict[str, list[tuple[int, float]]]:
        """Returns one field of `Update` for each site, with the rounds in which it is known."""
        points = defaultdict(list)
        for number, totals in self.rounds.items():
            for site, update in totals.updates.items():
                if (value := getattr(update, figure)) is not None:
                    points[site].append((number, value))
        return {site: points[site] for site in in_order(points)}

    @property
    def averaged_names(self) -> list[str]:
        return [name for each in self.averaged for name in each.names]

    @property
    def slowest_site(self) -> str | None:
        sites = self.total.by_site()
        return max(sites, key=lambda site: sites[site].seconds_per_round, default=None)

    def to_json(self) -> dict[str, Any]:
        def with_metrics(totals: Totals) -> dict[str, Any]:
            return {**totals.to_json(), "metrics": {name: finite(value) for name, value in totals.metrics.items()}}

        def with_sites(totals: Totals, *, is_round: bool = False) -> dict[str, Any]:
            sites = {site: with_metrics(own) for site, own in totals.by_site().items()}
            for site in sites if is_round else ():
                update = vars(totals.updates.get(site, Update()))
                sites[site] |= {name: None if value is None else finite(value) for name, value in update.items()}
            return {**with_metrics(totals), "sites": sites}

        return {
            "workspace": str(self.workspace),
            "status": self.status,
            "codec": self.codec,
            "slowest_site": self.slowest_site,
            "total": {
                **self.total.to_json(),
                "time_by_part": self.time_by_part,
                "server_disk_bytes": self.server_disk_bytes,
            },
            "sites": {site: totals.to_json() for site, totals in self.total.by_site().items()},
            "rounds": [
                {
                    "round": number,
                    **with_sites(it, is_round=True),
                    "seconds": it.round_seconds,
                    "time_by_part": it.time_by_part,
                    "not_ahead": it.not_ahead or self.never_ahead,
                    "used": it.closed and it.closed.used,
                    "left_out": it.closed and it.closed.left_out,
                }
                for number, it in self.rounds.items()
            ],
            "tasks": [{"task": name, **with_sites(totals)} for name, totals in self.tasks.items()],
            "outliers": [each._asdict() for each in self.outliers],
            "stopped_after": self.stopped_after,
            "failures": [vars(failure) for failure in self.failures],
            "gone": [vars(each) for each in self.gone],
            "resumes": [vars(each) for each in self.resumes],
            "unused_results": self.unused_results,
            "averaged": {"count": sum(each.count for each in self.averaged), "names": self.averaged_names},
            "unstreamed": self.unstreamed,
            "hub_model": self.hub_model and vars(self.hub_model),
            "site_models": [vars(each) for each in self.site_models.values()],
        }


def load_summary(workspace: Path) -> Summary:
    """Finds the one job in or under `workspace`, and adds up its history, journal and TensorBoard metrics."""
    expected = "expected a simulator workspace or a folder from `nvflare job download`"
    if not workspace.exists():
        raise TensorStreamError(f"{workspace} does not exist; {expected}")
    # While `submit` follows a job, the workspace's result folder belongs to an earlier job.
    is_ours = (workspace / WORKSPACE_MARKER).is_file()
    journals = (journals_in(workspace / RUNNING_FOLDER) if is_ours else []) or journals_in(workspace)
    if not journals:
        if is_ours and (workspace / RECORD_NAME).is_file():
            raise TensorStreamError(
                f"the job of {workspace} has no journal here yet. `submit` copies it once the job has started, if the "
                "job streams and the admin's role may send it app commands"
            )
        if not workspace.is_dir():
            raise TensorStreamError(f"{workspace} is a file; {expected}")
        raise TensorStreamError(f"{workspace} has no {JOURNAL_NAME}; {expected}, of a job that ran with streaming on")
    # A live job and its download begin with the same record.
    if len(jobs := {next(_records(journal), None): journal for journal in journals}) > 1:
        some = ", ".join(sorted(str(journal.parent) for journal in jobs.values())[:3])
        raise TensorStreamError(f"{workspace} holds {len(jobs)} jobs; name the folder of each, such as {some}")

    journal = journals[0]
    history = journal.with_name(HISTORY_NAME)
    earlier = _records(history) if history.is_file() and history != journal else ()
    summary = _add_up(workspace, itertools.chain(earlier, _records(journal)))
    if not summary.last_time and journal.stat().st_size:
        raise TensorStreamError(f"{journal} has no readable record; expected one JSON object a line")
    if summary.status not in ("failed", "finished"):  # NVFlare calls a job that outlived a site abnormal
        summary.status = _downloaded_status(journal) or summary.status
    if summary.status != "running":
        summary.under_way = []
    # In the simulator, a site's own TensorBoard files lie beside the server's folder.
    simulated = journal.parts[-3:-1] == ("server", "simulate_job")
    root = journal.parents[2] if simulated else journal.parent
    for number, site, name, value in tensorboard_metrics(root, summary.total.transfers):
        summary.rounds[number].site_metrics.setdefault(site, {}).setdefault(name, value)
    return summary


def _add_up(workspace: Path, records: Iterable[Record]) -> Summary:
    summary = Summary(workspace)
    progress: dict[str, Progress] = {}
    ending = "the resume folder does not say why"  # why the previous job ended
    for record in accounts.with_first_models(records):
        summary.first_time = summary.first_time or record.time
        summary.last_time = max(summary.last_time, record.time)
        if isinstance(record, Started):
            if summary.first_time != record.time:
                ending = summary.ending
                summary.failures, summary.gone, progress = [], [], {}
                summary.is_asked_to_stop, summary.stopped_after = False, None
            summary.codec, summary.cache, summary.status = record.codec, record.cache, "running"
        elif isinstance(record, Resumed):
            summary.resumes.append(replace(record, why=record.why or ending))
            for number in (number for number in summary.rounds if number >= record.round):
                lost = summary.rounds[number]  # a round that is run again keeps only its bytes
                summary.rounds[number] = Totals(lost.transfers, bypasses=lost.bypasses)
        elif isinstance(record, Kept):
            summary.next_round = record.round + 1
        elif isinstance(record, KeyMetrics):
            summary.key_metrics = record.names
        elif isinstance(record, StopRequest):
            summary.is_asked_to_stop = True
        elif isinstance(record, Stopped):
            summary.stopped_after = record.round
        elif isinstance(record, Updates):
            summary.rounds.setdefault(record.round, Totals()).updates = record.sites
        elif isinstance(record, Unstreamed):
            summary.unstreamed = record.why
        elif isinstance(record, NotAhead):
            if record.round is None:
                summary.never_ahead = record.why
            else:
                summary.rounds.setdefault(record.round, Totals()).not_ahead = record.why
        elif isinstance(record, HubModel):
            summary.hub_model = record
        elif isinstance(record, SiteModel):
            summary.site_models[record.site] = record
        elif isinstance(record, Gone):
            summary.gone.append(record)
        elif isinstance(record, Closed):
            summary.rounds.setdefault(record.round, Totals()).closed = record
        elif isinstance(record, Unused):
            summary.unused_results += 1
        elif isinstance(record, Averaged):
            summary.averaged.append(record)
        elif isinstance(record, Timing):
            if totals := summary.rounds.get(record.round):
                totals.timings.append(record)
        elif isinstance(record, Ended):
            summary.status = record.status
            summary.server_disk_bytes = max(summary.server_disk_bytes, record.server_disk_bytes)
        elif isinstance(record, Progress):
            progress[record.site] = record
        elif isinstance(record, Failure):
            progress.pop(record.site, None)
            summary.failures.append(record)
        elif isinstance(record, Transfer | Metrics | Handover | Bypass):
            if record.round is None:
                totals = summary.tasks.setdefault(record.task, Totals())
            else:
                totals = summary.rounds.setdefault(record.round, Totals())
            if isinstance(record, Metrics):
                totals.site_metrics.setdefault(record.site, {}).update(record.values)
            elif isinstance(record, Handover):
                totals.handovers.append(record)
                summary.total.handovers.append(record)
            elif isinstance(record, Bypass):
                totals.bypasses.append(record)
                summary.total.bypasses.append(record)
            else:
                progress.pop(record.site, None)
                totals.transfers.append(record)
                summary.total.transfers.append(record)
                summary.server_disk_bytes = max(summary.server_disk_bytes, record.server_disk_bytes)
    summary.rounds = dict(sorted(summary.rounds.items()))
    summary.under_way = list(progress.values())
    if any(failure.fatal for failure in summary.failures):
        summary.status = "failed"
    return summary


def _records(journal: Path) -> Iterator[Record]:
    return filter(None, map(parse_record, documents.lines(journal)))


def _downloaded_status(journal: Path) -> str | None:
    """Returns NVFlare's verdict from a download. It also covers a server process that died before its last record."""
    try:
        status = documents.read_json(journal.parent.parent / "meta.json")["status"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not str(status).startswith("FINISHED:"):
        return None
    return {"FINISHED:COMPLETED": "finished", "FINISHED:ABORTED": "aborted"}.get(status, "failed")
