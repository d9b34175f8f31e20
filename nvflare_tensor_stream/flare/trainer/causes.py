"""Finds why a trainer failed, which NVFlare only logs at the site, and decides how much of that the server is told.

An error's text can quote the site's data, so by default only its type leaves the site.
"""

from __future__ import annotations

import builtins
import logging
import re
import sys
from collections import defaultdict
from typing import NamedTuple

from nvflare.security.logging import is_secure

from ...errors import ConfigError, PayloadError, RankError, TensorStreamError
from ...system.tracebacks import TRACEBACK, TracebackReader

_PREFIX = re.compile(r"^\[identity=[^\]]*\]: ")
_RANK = re.compile(r"(?:\[rank(\d+)\]: ?)?(.*)", re.DOTALL)  # torch's prefix on each line of a rank's traceback
_RANK_EXIT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")  # torchrun's line on the first rank to end
_RUNNERS = ("ClientAPIExecutor", "ClientRunner", "TaskScriptRunner")
_EXIT = re.compile(r"trainer process group exited \(rc=-?\d+\)")
_TYPE = re.compile(r"(?:[\w<>]+\.)*(\w+)(?=:|$)", re.ASCII)
_IN_OUR_WORDS = tuple(f"{kind.__module__}.{kind.__name__}" for kind in (ConfigError, RankError))


class Cause(NamedTuple):
    """The reason why a task failed."""

    kind: str  # the error's type
    text: str
    is_safe: bool  # whether the text is in our own words, and quotes nothing that the trainer or a filter made
    rank: str | None = None  # the rank that failed, if the trainer has several processes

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
        """Returns the text that may leave the site. `send_text` is the site's setting `send_error_text`."""
        text = self.text if (send_text or self.is_safe) and not is_secure() else f"{self.kind}; see its log"
        return text if self.rank is None or self.kind == RankError.__name__ else f"on rank {self.rank}, {text}"


class TrainerErrors(logging.Handler):
    """Listens to NVFlare's log at a site for the errors of trainers, executors and filters."""

    def __init__(self) -> None:
        super().__init__()
        self._exception: Cause | None = None
        self._error: Cause | None = None  # the first line of the first error that was logged
        self._output: dict[str | None, TracebackReader] = defaultdict(TracebackReader)  # by rank
        self._of_ranks: dict[str, Cause] = {}  # each rank's cause, in the order in which the ranks failed
        logging.getLogger("nvflare").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith("ExternalProcessBackend"):  # this logger has a trainer's output, line by line
            self._read(_PREFIX.sub("", record.getMessage()))
        elif record.levelno >= logging.ERROR and record.name.endswith(_RUNNERS):
            message = _PREFIX.sub("", self.format(record))
            if TRACEBACK in message:
                self._exception = self._exception or _cause_being_handled() or _cause_in(message)
            exited = _EXIT.search(message)
            text = exited[0] if exited else message.partition("\n")[0]
            self._error = self._error or Cause("an error", text, bool(exited))

    def _read(self, output: str) -> None:
        rank, line = _RANK.findall(output)[0]
        if (traceback := self._output[rank].read(line)) and "ChildFailedError" not in line:  # skips torchrun's own
            if rank:
                self._of_ranks.setdefault(rank, _cause_in(traceback)._replace(rank=rank))
            else:
                self._exception = _cause_in(traceback)
        elif (ended := _RANK_EXIT.search(line)) and ended[2] not in self._of_ranks and not self._exception:
            # This rank left no traceback, and the other ranks' errors only followed from its end.
            cause = Cause("an error", f"the process ended (rc={ended[1]})", True, ended[2])
            self._of_ranks = {ended[2]: cause}

    def take(self) -> Cause | None:
        """Returns what went wrong since the last call."""
        first = min(self._of_ranks.values(), key=lambda cause: cause.kind == RankError.__name__, default=None)
        found, self._exception, self._error, self._of_ranks = first or self._exception or self._error, None, None, {}
        return found

    def close(self) -> None:
        logging.getLogger("nvflare").removeHandler(self)
        super().close()


def _cause_being_handled() -> Cause | None:
    """Describes the exception that this thread is handling. NVFlare logs an in-process error while handling it."""
    if (error := sys.exc_info()[1]) is None:
        return None
    kind = type(error).__name__
    return Cause(kind, f"{kind}: {error}".partition("\n")[0], type(error) is ConfigError)


def _cause_in(traceback: str) -> Cause:
    """Returns the cause that the first traceback in a text gives.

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
        is_ours = found[0] in _IN_OUR_WORDS
        return Cause(found[1], last[found.start(1) :], True) if is_ours else Cause(found[0], last, False)
    return Cause("an error", last, False)
