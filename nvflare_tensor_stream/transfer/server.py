"""The server's end of every transfer of a job. It never waits for the network: it only answers."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import Any

from ..errors import PeerError, Retry, TaskOver, TensorStreamError
from ..options import Options
from ..store.folder import Folder
from ..transport.meter import Meter
from ..wire.manifest import Manifest
from ..wire.message import Message
from .offer import TaskData
from .replicas import Replicas
from .session import Assignment, Session
from .ticket import Ticket


class Server:
    """A client works on one task at a time, so it has at most one session."""

    def __init__(
        self,
        folder: Folder,
        options: Options,
        on_progress: Callable[[Assignment, Meter], None],
        on_done: Callable[[Assignment, Meter], None],
    ) -> None:
        self._folder = folder
        self._options = options
        self._on_progress, self._on_done = on_progress, on_done
        self._run = secrets.token_hex(8)
        self._replicas = Replicas(folder, options)
        self._by_client: dict[str, Session] = {}
        self._by_token: dict[str, Session] = {}
        self._counted: dict[str, str] = {}
        self._lock = threading.RLock()

    def assign(self, assignment: Assignment, data: TaskData | None) -> Ticket:
        """Opens a task's transfers. A task that is sent again starts afresh."""
        session = Session(
            assignment, data, self._replicas, self._folder, self._options, self._on_progress, self._on_done
        )
        with self._lock:
            self.release(assignment.client)
            self._by_client[assignment.client] = self._by_token[session.token] = session
        return Ticket(session.token, self._run, self._counted.get(assignment.client, ""), assignment.training)

    def answer(self, direction: str, origin: str, packed: Any) -> bytearray:
        numbered: dict[str, int] = {}
        session = None
        try:
            request = Message.parse(packed)
            numbered["serial"] = request.field("serial", int)
            if len(packed) > self._options.chunk_bytes:
                raise PeerError("a message is larger than a chunk")
            session = self._session(request.field("token", str), origin)
            reply = session.answer(direction, request)
        except TensorStreamError as error:
            kind = "retry" if isinstance(error, Retry) else "over" if isinstance(error, TaskOver) else "error"
            reply = Message({kind: str(error)[:2000]})
        answer = Message({**reply.header, **numbered}, reply.frames).pack()
        if session:
            session.count(direction, len(packed) + len(answer))
        return answer

    def take_result(self, client: str, task_id: str, packed_manifest: Any) -> dict[Any, Any]:
        """The uploaded result, once."""
        session = self._by_client.get(client)
        if session is None or session.assignment.task_id != task_id:
            raise TaskOver("the task is over, or its result was already taken")
        try:
            manifest = Manifest.parse(packed_manifest, self._options)
            content = session.take_result(manifest)
        finally:
            self.release(client, task_id)
        if session.assignment.training:
            self._counted[client] = manifest.tag
        return content

    def assignments(self) -> list[Assignment]:
        with self._lock:
            return [session.assignment for session in self._by_client.values()]

    def release(self, client: str, task_id: str | None = None) -> None:
        with self._lock:
            session = self._by_client.get(client)
            if session and task_id in (None, session.assignment.task_id):
                del self._by_client[client], self._by_token[session.token]
                session.close()

    def start_over(self) -> None:
        """A new workflow: its first model travels exactly, and nothing lost before is added to its results."""
        self._replicas.start_over()
        self._counted.clear()

    def close(self) -> None:
        for assignment in self.assignments():
            self.release(assignment.client)
        self._replicas.clear()
        self._folder.remove()

    def _session(self, token: str, origin: str) -> Session:
        """Another site's token gets the same answer as one that has expired."""
        session = self._by_token.get(token)
        if session is None or not f"{origin}.".startswith(f"{session.assignment.address}."):
            raise TaskOver("the server no longer waits for this task")
        return session
