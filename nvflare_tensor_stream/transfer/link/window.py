"""Decides how many bytes to keep in flight on one client's link. It is told the times, and reads no clock."""

from __future__ import annotations

import math

MOST_BYTES = 64 << 20
_FIRST_BYTES = 512 << 10
_LEAST_BYTES = 64 << 10
# The slack, beyond what fills the link, keeps both ends busy for this long. On a fast link a few chunks are enough.
_SLACK_SECONDS = 0.1
_CHUNKS = 3
_DECAY = 0.9


class Window:
    """The limit on bytes in flight: twice the best recent rate times the shortest round trip, and some slack.

    While the window is the limit, the measured rate is a window each round trip, so the window doubles. Once the link
    or either end is the limit, the rate stops growing, and so does the window. A slow link thus carries small chunks:
    progress stays visible, and NVFlare's own messages do not queue for minutes behind ours.
    """

    def __init__(self, most_chunk_bytes: int) -> None:
        self.most_chunk_bytes = most_chunk_bytes
        self.most_slack_bytes = MOST_BYTES
        self.nbytes = _FIRST_BYTES
        self._withheld_bytes = 0
        self._rate = 0.0
        self._round_trip = math.inf

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk. Each costs time, so a limit on the slack makes chunks fewer before it shrinks them."""
        return min((self.nbytes + self._withheld_bytes) // _CHUNKS, self.most_chunk_bytes, self.nbytes)

    def beside(self, opposite: Window | None) -> int:
        """Returns the bytes to keep in flight while a transfer runs the other way, behind whose chunks calls queue."""
        return max(self.nbytes, min(self.nbytes + opposite.nbytes, self.most_slack_bytes)) if opposite else self.nbytes

    def note_round_trip(self, seconds: float) -> None:
        """Notes the time that a request and its reply spent on the link, without the time at the server."""
        self._round_trip = min(self._round_trip, max(seconds, 0.0))

    def note_delivery(self, nbytes: int, seconds: float, *, late: bool) -> None:
        """Notes that `nbytes` arrived while one full chunk was in flight. A `late` chunk voids the earlier rates."""
        self._rate = max(nbytes / max(seconds, 1e-6), 0.0 if late else _DECAY * self._rate)
        wanted = min(self._rate * _SLACK_SECONDS, _CHUNKS * self.most_chunk_bytes)
        slack = min(wanted, self.most_slack_bytes)
        self._withheld_bytes = int(wanted - slack)
        self.nbytes = int(min(max(2 * self._rate * self._round_trip + slack, _LEAST_BYTES), MOST_BYTES))

    def note_loss(self) -> None:
        self._rate /= 2
        self._withheld_bytes //= 2
        self.nbytes = max(self.nbytes // 2, _LEAST_BYTES)
