"""Why a trainer failed. NVFlare only logs that at the site, and tells the server a code."""

from __future__ import annotations

import logging
import re

from nvflare.apis.fl_context import FLContext
from nvflare.security.logging import is_secure

from ...system.tracebacks import TRACEBACK, TracebackReader, exception_line

_PREFIX = re.compile(r"^(\[identity=[^\]]*\]: |\[rank\d+\]: )")
_RUNNERS = ("ClientAPIExecutor", "ClientRunner", "TaskScriptRunner")


class TrainerErrors(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._exception: str | None = None
        self._error: str | None = None
        self._output = TracebackReader()
        logging.getLogger("nvflare").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith("ExternalProcessBackend"):  # it logs a trainer's output a line at a time
            self._read_output(_PREFIX.sub("", record.getMessage()))
        elif record.levelno >= logging.ERROR and record.name.endswith(_RUNNERS):
            message = _PREFIX.sub("", self.format(record))
            if TRACEBACK in message:
                self._exception = self._exception or exception_line(message)
            self._error = self._error or message.partition("\n")[0]

    def _read_output(self, line: str) -> None:
        if self._output.read(line) and "ChildFailedError" not in line:  # that is torchrun's
            self._exception = line

    def take(self) -> str | None:
        """The last line of what went wrong since the last call."""
        found, self._exception, self._error = self._exception or self._error, None, None
        return found

    def close(self) -> None:
        logging.getLogger("nvflare").removeHandler(self)
        super().close()


def may_be_sent(fl_ctx: FLContext) -> bool:
    """An error may quote the site's data, so it leaves only a site that lets its logs leave."""
    from nvflare.app_common.logging.constants import is_log_streaming_allowed

    return not is_secure() and bool(is_log_streaming_allowed(fl_ctx))
