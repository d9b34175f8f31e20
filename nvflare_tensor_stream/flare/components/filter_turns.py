"""The server's task data filters run for one site at a time.

The sites of a broadcast share its tensors, and NVFlare filters for each on a thread of its own. A filter that writes in
place would otherwise mix one site's values into another's, before either could be copied.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

_CHECK_SECONDS = 0.05


class FilterTurns:
    def __init__(self) -> None:
        self._is_over: Callable[[], bool] | None = None  # of the turn that is being taken
        self._changed = threading.Condition()

    def take(self, is_over: Callable[[], bool]) -> Callable[[], None]:
        """Waits for a turn, and returns what ends it.

        NVFlare fires no event when a filter raises, but it cancels the task, so `is_over` ends the turn too.
        """
        with self._changed:
            while self._is_over and not self._is_over():
                self._changed.wait(_CHECK_SECONDS)
            self._is_over = is_over

        def end() -> None:
            with self._changed:
                if self._is_over is is_over:
                    self._is_over = None
                    self._changed.notify()

        return end
