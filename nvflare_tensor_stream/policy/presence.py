"""Decides whether a site has gone. Silence alone proves little: the site may be busy, or its link may be down."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# A site's job process sends a heartbeat every 10 s.
QUIET_SECONDS = 15.0
# A link that is back takes this long to show: the sites connect again, and then send a heartbeat.
RECONNECT_SECONDS = 40.0
# One miss is not enough, since a job process may be connecting to its site's main process again.
_MISSES = 3


class PresenceReply(NamedTuple):
    """What is known of a site's job from the site's main process, which outlasts its jobs."""

    has_job: bool
    restarted: bool  # the site has been restarted since the job began


@dataclass
class Presence:
    last_contact: float
    has_started: bool = False
    misses: int = 0

    def hear(self, now: float) -> None:
        """Notes a sign of life from the site's job process."""
        self.last_contact, self.has_started, self.misses = now, True, 0

    def is_quiet(self, now: float) -> bool:
        return self.misses > 0 or now - self.last_contact > QUIET_SECONDS

    def judge(self, answer: PresenceReply | None, now: float, timeout: float) -> str | None:
        """Takes the answer to one question, or None if none came. Returns the reason if the site has gone."""
        if answer and answer.has_job:
            self.hear(now)
            return None
        if answer and not (self.has_started or answer.restarted):  # the site's job process is yet to start
            self.last_contact, self.misses = now, 0
            return None
        self.misses += 1
        if self.misses < _MISSES:
            return None
        if answer:
            return "it was restarted" if answer.restarted else "its job process has ended"
        if now - self.last_contact > timeout + RECONNECT_SECONDS:
            return f"it has not answered for longer than the option 'timeout', {timeout:g} s"
        return None
