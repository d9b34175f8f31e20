"""Lets `submit` follow a running job through NVFlare's admin API.

Whoever may send the job commands can read its journal. Anyone who may view the job can see which round it is in.
"""

from __future__ import annotations

import contextlib
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.widgets.info_collector import InfoCollector

from ...journal import JOURNAL_NAME
from ...submission import NAME
from ..job.events import SERVER, on
from ..job.folders import run_folder

_MOST_BYTES = 1 << 20


class ProgressService:
    def __init__(self) -> None:
        self._round: int | None = None

    @on(SERVER, EventType.START_RUN)
    def _start(self, fl_ctx: FLContext) -> None:
        with contextlib.suppress(RuntimeError):  # an earlier job in this process has registered it
            fl_ctx.get_engine().register_app_command(NAME, _read_journal)

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _note_round(self, fl_ctx: FLContext) -> None:
        self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)

    @on(SERVER, InfoCollector.EVENT_TYPE_GET_STATS)
    def _tell_round(self, fl_ctx: FLContext) -> None:
        if collector := fl_ctx.get_prop(InfoCollector.CTX_KEY_STATS_COLLECTOR):
            collector.set_info(NAME, {"round": self._round})


def _read_journal(topic: str, request: dict[str, Any], fl_ctx: FLContext) -> dict[str, str]:
    with (run_folder(fl_ctx) / JOURNAL_NAME).open("rb") as file:
        file.seek(int(request["offset"]))
        return {"text": file.read(_MOST_BYTES).decode("ascii")}
