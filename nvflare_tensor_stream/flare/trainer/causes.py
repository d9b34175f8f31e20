"""Finds why a trainer failed, which NVFlare only logs at the site, and decides how much of that the server is told.

An error's text can quote the site's data, so by default only its type leaves the site.
"""

from __future__ import annotations

import builtins
import logging
import re
import sys
from typing import NamedTuple

from nvflare.security.logging import is_secure

from ...errors import ConfigError, PayloadError, TensorStreamError
from ...system.tracebacks import TRACEBACK, TracebackReader

_PREFIX = re.compile(r"^(\[identity=[^\]]*\]: |\[rank\d+\]: )")
_RUNNERS = ("ClientAPIExecutor", "ClientRunner", "TaskScriptRunner")
_EXIT = re.compile(r"trainer process group exited \(rc=-?\d+\)")
_TYPE = re.compile(r"(?:[\w<>]+\.)*(\w+)(?=:|$)", re.ASCII)
_OUR_REFUSAL = f"{ConfigError.__module__}.{ConfigError.__name__}"


class Cause(NamedTuple):
    """Why a task failed."""

    kind: str  # the error's type
    text: str
    is_safe: bool  # the text is in our own words, and quotes nothing that the trainer or a filter made

    @classmethod
    def of(cls, error: Exception) -> Cause:
        """Describes an error that our own work on a task raised."""
        kind, ours = type(error).__name__, isinstance(error, TensorStreamError)
        return cls(kind, str(error) if ours else f"{kind}: {error}", ours and not isinstance(error, PayloadError))

    @property
    def is_lasting(self) -> bool:
        """Tells whether this is our refusal of the job's set-up, which every later task would meet too."""
        return self.is_safe and self.kind == ConfigError.__name__

    def told(self, *, send_text: bool) -> str:
        """Returns what may leave the site. `send_text` is the site's setting `send_error_text`."""
        return self.text if (send_text or self.is_safe) and not is_secure() else f"{self.kind}; see its log"


class TrainerErrors(logging.Handler):
    """Listens to NVFlare's log at a site for the errors of trainers, executors and filters."""

    def __init__(self) -> None:
        super().__init__()
        self._exception: Cause | None = None
        self._error: Cause | None = None  # one without a traceback
        self._output = TracebackReader()
        logging.getLogger("nvflare").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith("ExternalProcessBackend"):  # it logs a trainer's output a line at a time
            line = _PREFIX.sub("", record.getMessage())
            if (traceback := self._output.read(line)) and "ChildFailedError" not in line:  # that is torchrun's
                self._exception = _cause_in(traceback)
        elif record.levelno >= logging.ERROR and record.name.endswith(_RUNNERS):
            message = _PREFIX.sub("", self.format(record))
            if TRACEBACK in message:
                self._exception = self._exception or _cause_being_handled() or _cause_in(message)
            exited = _EXIT.search(message)
            text = exited[0] if exited else message.partition("\n")[0]
            self._error = self._error or Cause("an error", text, bool(exited))

    def take(self) -> Cause | None:
        """Returns what went wrong since the last call."""
        found, self._exception, self._error = self._exception or self._error, None, None
        return found

    def close(self) -> None:
        logging.getLogger("nvflare").removeHandler(self)
        super().close()


def _cause_being_handled() -> Cause | None:
    """Describes the exception that this thread is handling. NVFlare logs one of its own process from such a handler."""
    if (error := sys.exc_info()[1]) is None:
        return None
    kind = type(error).__name__
    return Cause(kind, f"{kind}: {error}".partition("\n")[0], type(error) is ConfigError)


def _cause_in(traceback: str) -> Cause:
    """Reads the first traceback in a text.

    A trainer's other output may be mixed with it. So a word counts as the type only if it is named as exceptions are,
    or the traceback shows the statement that raises it.
    """
    lines = traceback.partition(TRACEBACK)[2].splitlines()
    last = next((line for line in lines if line and not line[0].isspace()), "")
    found = _TYPE.match(last)
    if found and (
        found[1].endswith(("Error", "Exception"))
        or isinstance(getattr(builtins, found[1], None), type)
        or re.search(rf"^ +.*\braise (\w+\.)*{found[1]}\b", traceback, re.MULTILINE)
    ):
        is_ours = found[0] == _OUR_REFUSAL
        return Cause(found[1], last[found.start(1) :], True) if is_ours else Cause(found[0], last, False)
    return Cause("an error", last, False)
