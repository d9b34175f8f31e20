"""The errors that the server allows `compact`."""

from __future__ import annotations

from typing import NamedTuple

# A tighter bound would take more bits than `mxint8`.
_LEAST_ERROR = 0.02
# An exact result has in it whatever its site's copy lacked of the global model, and no later step mends that.
_LAG_OF_EXACT_RESULTS = 0.1


class Bounds(NamedTuple):
    error: float  # the error of an upload, as a share of the update
    lag: float  # how far the sites' copy may lag behind the global model, as a share of that model's last step

    def download_error(self, step: float, behind: float, *, exact_results: bool) -> float:
        """Returns the share that a download may lose of the global tensor minus its replica, whose norm is `behind`."""
        lag = min(self.lag, _LAG_OF_EXACT_RESULTS) if exact_results else self.lag
        return max(lag * min(step / behind, 1) if behind else 0, _LEAST_ERROR)


AVERAGING = Bounds(0.6, 0.6)
# Momentum carries an error on for many rounds, and is unstable if the sites lag.
MOMENTUM = Bounds(0.2, 0.1)
# An optimiser that divides by each value's own size magnifies the error of the small ones.
ADAPTIVE = Bounds(0.1, 0.1)
