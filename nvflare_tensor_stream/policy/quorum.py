"""Decides when a round is over."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

from ..errors import ConfigError


class RoundState(Enum):
    WAIT = "wait"
    CLOSE = "close"
    TOO_FEW = "too few"  # the sites that may yet answer would not make up the quorum
    TIMED_OUT = "timed out"


class Tally(NamedTuple):
    """The counts and times of a round so far."""

    counted: int  # the results that count towards the quorum
    awaited: int  # the sites that may yet send a result
    seconds: float
    seconds_with_quorum: float


class Quorum(NamedTuple):
    min_responses: int | None = None
    wait_time_after_min_received: float = 0
    round_timeout: float | None = None

    def check(self, sampled: Any) -> None:
        """Raises `ConfigError` for a bad setting. `sampled` is the number of sites in a round, if that is known."""
        least, wait, timeout = self
        if least is not None and (type(least) is not int or least < 1):
            raise ConfigError(f"min_responses must be a whole number of at least 1, not {least!r}")
        if not _is_seconds(wait):
            raise ConfigError(f"wait_time_after_min_received must be a number of seconds from 0 up, not {wait!r}")
        if timeout is not None and not (_is_seconds(timeout) and timeout > 0):
            raise ConfigError(f"round_timeout must be a number of seconds above 0, not {timeout!r}")
        if wait and least is None:
            raise ConfigError("wait_time_after_min_received needs min_responses; without it every site is waited for")
        if least and type(sampled) is int and 0 < sampled < least:
            raise ConfigError(f"min_responses is {least}, but only {sampled} sites train in a round")

    def needs(self, sampled: int) -> int:
        return self.min_responses or sampled

    def judge(self, tally: Tally, needed: int) -> RoundState:
        timed_out = self.round_timeout is not None and tally.seconds >= self.round_timeout
        if tally.counted >= needed:
            waited = tally.seconds_with_quorum >= self.wait_time_after_min_received
            return RoundState.CLOSE if waited or timed_out or not tally.awaited else RoundState.WAIT
        if tally.counted + tally.awaited < needed:
            return RoundState.TOO_FEW
        return RoundState.TIMED_OUT if timed_out else RoundState.WAIT


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
