"""The server's end of every transfer of a job. It never waits for the network: it only answers."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from ...errors import PeerError, Retry, StorageError, TaskOver, TensorStreamError
from ...options import LEAN_CHUNK_BYTES, Options
from ...scratch.folder import Folder
from ...system import collector
from ...wire import calls
from ...wire.calls import Refusal, Reply, Response
from ...wire.manifest import Manifest
from ...wire.ticket import Ticket
from ..link.meter import Meter
from .ahead import Ahead
from .feed import Stream
from .replicas import Replicas
from .results import Result
from .session import Session, Shared
from .sources import Assignment, TaskData

log = logging.getLogger(__name__)

_MOST_TICKETS = 4
# A site needs less slack while others keep the server busy. Below the least slack, messages would cost too much time.
_SLACK_BYTES, _LEAST_SLACK_BYTES = 8 << 20, 768 << 10
# With more sites, freed messages pile up in the arenas of many threads, so they are returned to the system this often.
_FEW_SITES, _TRIM_SECONDS = 2, 0.25


class Server:
    """Gives out a ticket with each task, and answers the calls that bear the ticket's token.

    A client works on one task at a time, but NVFlare gives it that task again whenever it asks again. Nothing says
    which of those replies the client acts on. So a new ticket for a task ends no other, and the first use of a ticket
    ends the tickets that were given before it.
    """

    def __init__(
        self,
        folder: Folder,
        options: Options,
        on_progress: Callable[[Assignment, Meter], None],
        on_done: Callable[[Assignment, Meter], None],
        *,
        discreet: bool = False,  # tell and log only the type of an error
    ) -> None:
        # For each site, this has the last task that failed because of the server's own disk, and the cause.
        self.disk_failures: dict[str, tuple[str, str]] = {}
        self._discreet = discreet
        self._folder = folder
        self._options = options
        self._run = secrets.token_hex(8)
        self._replicas = Replicas(folder, options)
        self.ahead = Ahead(self._replicas, options)
        self._shared = Shared(folder, options, self._replicas, self.ahead, on_progress, on_done)
        self._by_client: dict[str, list[Session]] = {}  # oldest first; only the oldest can have been used
        self._by_token: dict[str, Session] = {}
        self._lock = threading.RLock()
        self._next_trim = 0.0

    def assign(self, assignment: Assignment, data: TaskData | None, message_bytes: int) -> Ticket:
        """Opens a task's transfers."""
        collector.allow_for(len(data.tensors) if data else 0)
        session = Session(assignment, data, self._shared)
        with self._lock:
            earlier = self._by_client.get(assignment.client, [])
            if earlier and earlier[0].assignment.task_id != assignment.task_id:
                self.release(assignment.client)
            elif len(earlier) == _MOST_TICKETS:
                self._end(earlier[1])
            self._by_client.setdefault(assignment.client, []).append(session)
            self._by_token[session.token] = session
        slack_bytes = 0
        if assignment.packed:  # no model is in memory, so messages are most of what the server uses
            message_bytes = min(message_bytes, LEAN_CHUNK_BYTES)
            others = len(data.audience) - 1 if data else 0
            slack_bytes = max(_SLACK_BYTES // max(others, 1), _LEAST_SLACK_BYTES)
        return Ticket(
            token=session.token,
            run=self._run,
            training=assignment.training,
            message_bytes=message_bytes,
            error=assignment.bounds.error,
            hub_model=assignment.hub_model,
            slack_bytes=slack_bytes,
            outlined=session.is_outlined,
            ahead=session.stream.token if session.stream else "",
        )

    def answer(self, direction: str, origin: str, packed: Any) -> bytearray:
        start, serial, number, session = time.monotonic(), -1, -1, None
        reply: Reply
        try:
            request, call = calls.parse_request(packed)
            serial, number = request.serial, request.number
            if len(packed) > self._options.chunk_bytes:
                raise PeerError("a message is larger than a chunk")
            session = self._session(request.token, origin)
            if session.assignment.packed and len(self._by_client) > _FEW_SITES and start > self._next_trim:
                self._next_trim = start + _TRIM_SECONDS
                collector.trim()
            reply = session.answer(direction, request, call)
        except TensorStreamError as error:
            cause: Any = "retry" if isinstance(error, Retry) else "over" if isinstance(error, TaskOver) else "error"
            reply = Refusal(cause, type(error).__name__ if self._discreet else str(error)[:2000])
            if isinstance(session, Session) and isinstance(error, StorageError):
                self.disk_failures[session.assignment.client] = session.assignment.task_id, reply.text
        except Exception as error:  # left to NVFlare, an error looks like a lost message, and is retried for minutes
            log.error("failed to answer %s: %s", origin, type(error).__name__, exc_info=not self._discreet)
            reply = Refusal("error", f"{type(error).__name__}; see the server's log")
        held = round(1e6 * (time.monotonic() - start))
        answer = calls.pack(Response(serial, number, held), reply)
        if session:
            session.count(direction, len(packed) + len(answer))
        return answer

    def take_result(self, client: str, task_id: str, packed_manifest: Any) -> Result:
        """Returns the uploaded result, and ends the task's transfers. A second call raises `TaskOver`."""
        with self._lock:
            session = next(iter(self._by_client.get(client, ())), None)
            if session is None or session.assignment.task_id != task_id:
                raise TaskOver("the task is over, or its result was already taken")
            try:
                return session.take_result(Manifest.parse(packed_manifest, self._options))
            finally:
                self.release(client, task_id)

    def assignments(self) -> list[Assignment]:
        with self._lock:
            return [sessions[0].assignment for sessions in self._by_client.values()]

    def release(self, client: str, task_id: str | None = None) -> None:
        with self._lock:
            for session in list(self._by_client.get(client, ())):
                if task_id in (None, session.assignment.task_id):
                    self._end(session)

    def start_over(self) -> None:
        """Notes that a new workflow starts, so that its first model travels exactly."""
        self._replicas.start_over()

    def close(self) -> None:
        for assignment in self.assignments():
            self.release(assignment.client)
        self.ahead.end_round(failed=True)
        self._replicas.clear()
        self._folder.remove()
        collector.restore()

    def _session(self, token: str, origin: str) -> Session | Stream:
        """Returns the session or stream that a token opens. Another site's token is refused like an expired one."""
        session = self._by_token.get(token) or self.ahead.stream(token)
        if session is None or not f"{origin}.".startswith(f"{session.assignment.address}."):
            raise TaskOver("the server no longer waits for this task")
        if isinstance(session, Session) and not session.used:
            with self._lock:
                while token in self._by_token and (first := self._by_client[session.assignment.client][0]) != session:
                    self._end(first)
                if not session.used:
                    session.start()
        return session

    def _end(self, session: Session) -> None:
        sessions = self._by_client[session.assignment.client]
        sessions.remove(session)
        if not sessions:
            del self._by_client[session.assignment.client]
        del self._by_token[session.token]
        session.close()
