"""Tells users what the transfers are doing: in the log, in the server's journal, and through analytics events."""

from __future__ import annotations

import contextlib
import logging
import math
import numbers
import time
from pathlib import Path
from typing import Any

from msgspec.structs import astuple
from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable

from ... import journal
from ...errors import PeerError
from ...options import Options
from ...scratch.usage import DiskUse
from ...system import memory
from ...system.units import duration, size
from ...transfer.link.meter import Meter
from ...transfer.server.sources import Assignment
from ...wire.handover import HandoverFigures
from ...wire.message import convert
from ..job.folders import run_folder
from ..messages.bypass import bypassing
from .analytics import Analytics, tag_prefix
from .recorder import Recorder

# The logger is not under "nvflare.", since the simulator's default output hides most loggers there.
log = logging.getLogger("nvflare_tensor_stream")

_MOST_METRICS = _MOST_NAMES = 100


def log_progress(route: str, meter: Meter) -> None:
    left = meter.seconds * (meter.raw_bytes - meter.done_bytes) / max(meter.done_bytes, 1)
    log.info(
        f"{route}: {meter.done_bytes / meter.raw_bytes:.0%} of {size(meter.raw_bytes)} at "
        f"{size(meter.done_bytes / meter.seconds)}/s, about {duration(left)} left"
    )


def log_transfer(route: str, meter: Meter) -> None:
    log.info(
        f"{route}: {size(meter.raw_bytes)} of tensors, {size(meter.wire_bytes)} sent in {duration(meter.seconds)} "
        f"({size(meter.wire_bytes / max(meter.seconds, 1e-6))}/s), {meter.retries} retries"
    )


def route(me: str, peer: str, sending: bool, task: str) -> str:
    return f"{me} {'to' if sending else 'from'} {peer}, task {task}"


def numbers_in(metrics: dict[Any, Any]) -> dict[str, float]:
    """Returns the metrics that are finite numbers, from among the first `_MOST_METRICS` of a result."""
    values = {}
    for name, value in list(metrics.items())[:_MOST_METRICS]:
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, numbers.Real) and math.isfinite(number):
            values[str(name)[:200]] = float(number)
    return values


class ServerMonitor:
    """Reports the server's transfers and tasks to the log, the journal and the analytics receivers.

    Everything here is derived from what already left a site, after its filters. A failure here fails no task.
    """

    def __init__(self, options: Options, disk: DiskUse, fl_ctx: FLContext) -> None:
        self.transfers = 0
        self._disk = disk
        disk.folders.add(Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id())))  # the saved models' folder
        self._analytics = Analytics(fl_ctx)
        self.recorder = Recorder(run_folder(fl_ctx) / journal.JOURNAL_NAME, options.codec, bool(options.cache))
        self.add = self.recorder.add

    def progress(self, task: Assignment, meter: Meter) -> None:
        log_progress(self._route(task, meter), meter)
        figures = meter.done_bytes, meter.raw_bytes, meter.seconds
        self.add(journal.Progress(time.time(), task.client, meter.direction, *figures))

    def transfer(self, task: Assignment, meter: Meter) -> None:
        self.transfers += 1
        log_transfer(self._route(task, meter), meter)
        figures: dict[str, Any] = {
            name: getattr(meter, name)
            for name in ("raw_bytes", "wire_bytes", "skipped_bytes", "seconds", "retries", "error")
        }
        peaks: dict[str, Any] = {"site_peak_bytes": meter.site_peak_bytes, "server_peak_bytes": memory.peak_bytes()}
        rest: dict[str, Any] = {**figures, **peaks, "fallbacks": meter.fallbacks}
        rest |= {name: dict(getattr(meter, name)) for name in ("frame_bytes", "quantisable_bytes", "values")}
        rest |= {"training": task.training, "ahead_bytes": meter.ahead_bytes}
        rest |= {"site_disk_bytes": meter.site_disk_bytes, "server_disk_bytes": self._disk.peak_bytes()}
        self.add(journal.Transfer(time.time(), task.client, task.task_name, task.round, meter.direction, **rest))
        figures["bytes_per_second"] = meter.wire_bytes / max(meter.seconds, 1e-6)
        prefix = tag_prefix(None if task.training else task.task_name)
        scalars = {f"{prefix}/{meter.direction}/{name}": value for name, value in figures.items()}
        if meter.direction == "up":
            scalars.update({f"{prefix}/{name}": value for name, value in peaks.items()})
        self._analytics.publish(task.client, task.round or 0, scalars)

    def metrics(self, task: Assignment, result: Shareable) -> None:
        try:
            dxo = from_shareable(result)
        except ValueError:
            return
        reported = dxo.data if dxo.data_kind == DataKind.METRICS else dxo.get_meta_prop(MetaKey.INITIAL_METRICS)
        if values := numbers_in(reported) if isinstance(reported, dict) else {}:
            self.add(journal.Metrics(time.time(), task.client, task.task_name, task.round, values))

    def handover(self, task: Assignment, facts: Any) -> None:
        """Records a site's figures of its hand-over, if it has sent any and they are of the right kind."""
        with contextlib.suppress(PeerError):
            figures = astuple(convert(facts, HandoverFigures, "a hand-over's figures"))
            self.add(journal.Handover(time.time(), task.client, task.task_name, task.round, *figures))

    def bypass(self, task: Assignment, direction: str, shareable: Shareable) -> None:
        """Records what a task or a result holds beside its streamed tensors, as NVFlare carries it."""
        if found := bypassing(shareable):
            self.add(journal.Bypass(time.time(), task.client, task.task_name, task.round, direction, *found))

    def averaged(self, names: list[str]) -> None:
        self.add(journal.Averaged(time.time(), len(names), names[:_MOST_NAMES]))

    def unused(self, task: Assignment) -> None:
        self.add(journal.Unused(time.time(), task.client, task.task_name, task.round))

    def not_ahead(self, round: int | None, why: str) -> None:
        self.add(journal.NotAhead(time.time(), round, why))

    def unstreamed(self, why: str) -> None:
        log.warning(why)
        self.add(journal.Unstreamed(time.time(), why))

    def end(self, status: str) -> None:
        self.add(journal.Ended(time.time(), status, self._disk.peak_bytes()))
        self._analytics.close()

    def _route(self, task: Assignment, meter: Meter) -> str:
        return route("server", task.client, meter.direction == "down", task.task_name)
