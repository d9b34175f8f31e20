"""A connection to a federation's server through NVFlare's admin API, which outlasts the server's restarts."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ...errors import ConfigError, TensorStreamError
from ...system.documents import read_object
from ...system.paths import expanded

T = TypeVar("T")
_CONNECT_SECONDS = 10.0


class UnreachableError(TensorStreamError):
    """The server does not answer. It may do so later."""


class RefusedError(TensorStreamError):
    """The server answers with an error."""


class ForbiddenError(RefusedError):
    """The admin's role does not allow the command."""


class TokenUsedError(TensorStreamError):
    """An earlier submission has used this token. `id` is its job, or None if that job was deleted."""

    def __init__(self, id: str | None) -> None:
        super().__init__("the submission's token was used before")
        self.id = id


def find_kit(given: Path) -> Path:
    """Returns the folder of an admin's startup kit, given that folder or the `startup` folder in it."""
    path = expanded(given).resolve()
    for kit in (path, path.parent):
        if (kit / "startup" / "fed_admin.json").is_file():
            return kit
    problem = "is not an admin's startup kit" if path.exists() else "does not exist"
    raise ConfigError(f"{given} {problem}; expected a folder that holds startup/fed_admin.json")


class Admin(contextlib.ExitStack):
    """An admin's session with the server, which reconnects when needed. What NVFlare prints and logs goes to `log`."""

    def __init__(self, kit: Path, study: str, log: Path) -> None:
        super().__init__()
        self._kit, self._study = kit, study
        self._session: Any = None
        self._output = self.enter_context(log.open("a", buffering=1, encoding="utf-8"))
        handler = logging.StreamHandler(self._output)
        logging.getLogger().addHandler(handler)
        self.callback(logging.getLogger().removeHandler, handler)
        self.callback(self._disconnect)

    def ask(self, question: Callable[[Any], T]) -> T:
        """Returns `question(session)`. An ended session can fail in any way, so a failure is retried on a new one."""
        from nvflare.fuel.flare_api.api_spec import (
            AuthorizationError,
            SessionClosed,
            SubmitTokenConflict,
            SubmitTokenJobDeleted,
        )

        with contextlib.redirect_stdout(self._output):
            if self._session:
                with contextlib.suppress(Exception):
                    return question(self._session)
                self._disconnect()
            try:
                self._session = self._connect()
                return question(self._session)
            except (ConnectionError, TimeoutError, SessionClosed) as error:
                self._disconnect()
                raise UnreachableError(f"the server of {self._kit} does not answer: {error}") from None
            except TensorStreamError:
                raise
            except (SubmitTokenConflict, SubmitTokenJobDeleted) as error:
                raise TokenUsedError(getattr(error, "existing_job_id", None)) from None
            except Exception as error:
                kind = ForbiddenError if isinstance(error, AuthorizationError) else RefusedError
                raise kind(f"NVFlare reports: {str(error) or type(error).__name__}") from None

    def try_asking(self, question: Callable[[Any], T]) -> T | None:
        """Returns `question(session)`, or None on any error: the admin may lack the right, or the server the answer."""
        with contextlib.redirect_stdout(self._output), contextlib.suppress(Exception):
            return question(self._session)
        return None

    def site_rows(self, sites: Sequence[str]) -> list[dict[str, Any]]:
        """Returns the status of each site that answers, with a row for each of its jobs.

        The server waits longer for a frozen site than the session waits for the server. Then each site is asked alone.
        """
        rows = self.try_asking(lambda session: session.get_client_job_status(list(sites))) if sites else []
        if rows is None and len(sites) > 1:
            rows = [row for site in sites for row in self.site_rows([site])]
        return [row for row in rows or () if row["status"] != "no_reply"]

    @contextlib.contextmanager
    def downloading(self) -> Iterator[None]:
        """Keeps other commands from downloading meanwhile. NVFlare puts a job's files in one place in the kit."""
        kit = os.open(self._kit, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # NFS cannot lock a folder
                fcntl.flock(kit, fcntl.LOCK_EX)
            yield
        finally:
            os.close(kit)

    def _connect(self) -> Any:
        from nvflare.fuel.flare_api.flare_api import new_secure_session

        user = read_object(self._kit / "startup" / "fed_admin.json").get("admin", {}).get("username") or self._kit.name
        return new_secure_session(
            user, str(self._kit), timeout=_CONNECT_SECONDS, study=self._study, auto_login_max_tries=1
        )

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            with contextlib.redirect_stdout(self._output), contextlib.suppress(Exception):
                session.close()
