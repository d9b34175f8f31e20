"""Has the server's task data filters run for one site at a time.

The sites of a broadcast share its tensors, and NVFlare filters for each on a thread of its own. A filter that writes in
place would otherwise mix one site's values into another's, before either could be copied. But a filter may also wait
for other sites, so no turn keeps them out for long.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

_CHECK_SECONDS = 0.01
_LONGEST_SECONDS = 10.0


@dataclass
class Turn:
    is_cancelled: Callable[[], bool]  # NVFlare fires no event when a filter raises, but it cancels the task
    start: float
    ended: bool = False
    shared: bool = False  # whether another site's filters ran during this turn


class FilterTurns:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._turns: list[Turn] = []
        self._lock = threading.Lock()

    def take(self, is_cancelled: Callable[[], bool]) -> Turn:
        """Waits until no other turn is open, or the oldest has lasted too long, and returns a new turn."""
        with self._lock:
            while True:
                self._turns = [turn for turn in self._turns if not (turn.ended or turn.is_cancelled())]
                if not self._turns or self._clock() - self._turns[0].start > _LONGEST_SECONDS:
                    break
                time.sleep(_CHECK_SECONDS)
            self._turns.append(Turn(is_cancelled, self._clock()))
            for turn in self._turns:
                turn.shared |= len(self._turns) > 1
            return self._turns[-1]
