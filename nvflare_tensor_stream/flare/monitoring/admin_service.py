"""Lets `submit` follow a running job, and ask it to stop, through NVFlare's admin API.

Whoever may send the job app commands can read its journal and stop it. Anyone who may view the job can see its round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.widgets.info_collector import InfoCollector

from ...journal import HISTORY_NAME, JOURNAL_NAME
from ...submission import MOST_JOURNAL_BYTES, NAME, STOP
from ..job.events import SERVER, on
from ..job.folders import run_folder


class AdminService:
    """Answers an admin's commands. `stop` asks the job to end after its current round, and returns whether it can."""

    def __init__(self, stop: Callable[[FLContext], bool]) -> None:
        self._stop = stop
        self._round: int | None = None

    @on(SERVER, EventType.START_RUN)
    def _start(self, fl_ctx: FLContext) -> None:
        for topic, answer in ((NAME, _read_journal), (STOP, _ask_to_stop)):
            with contextlib.suppress(RuntimeError):  # an earlier job in this process has registered the command
                fl_ctx.get_engine().register_app_command(topic, answer)

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _note_round(self, fl_ctx: FLContext) -> None:
        self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)

    @on(SERVER, InfoCollector.EVENT_TYPE_GET_STATS)
    def _tell_round(self, fl_ctx: FLContext) -> None:
        if collector := fl_ctx.get_prop(InfoCollector.CTX_KEY_STATS_COLLECTOR):
            collector.set_info(NAME, {"round": self._round})

    @on(SERVER, STOP)
    def _answer_stop(self, fl_ctx: FLContext) -> None:
        fl_ctx.set_prop(STOP, self._stop(fl_ctx), private=True, sticky=False)


def _read_journal(topic: str, request: dict[str, Any], fl_ctx: FLContext) -> dict[str, str]:
    with (run_folder(fl_ctx) / (HISTORY_NAME if request.get("history") else JOURNAL_NAME)).open("rb") as file:
        file.seek(int(request["offset"]))
        return {"text": file.read(MOST_JOURNAL_BYTES).decode("ascii")}


def _ask_to_stop(topic: str, request: Any, fl_ctx: FLContext) -> dict[str, bool]:
    """Passes the request on as an event, since NVFlare keeps a command's function for longer than its job."""
    fl_ctx.get_engine().fire_event(STOP, fl_ctx)
    return {"will_stop": bool(fl_ctx.get_prop(STOP))}
