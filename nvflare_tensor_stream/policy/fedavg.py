"""Checks the settings of FedAvg that NVFlare takes as they come."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ..errors import ConfigError

_LEAST = {"num_rounds": 1, "start_round": 0, "num_clients": 0, "patience": 0}
_MAY_BE_NONE = ("num_clients", "patience")


def check_settings(given: Mapping[str, Any]) -> None:
    """Raises `ConfigError` for a setting with which a job would save no model, or a wrong one. All are optional."""
    for name, least in _LEAST.items():
        value = given.get(name, least)
        if not (value is None and name in _MAY_BE_NONE):
            most = sys.maxsize - (given.get("num_rounds", 0) if name == "start_round" else 0)
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                bound = f"at most {most}" if isinstance(value, int) and value > most else f"at least {least}"
                raise ConfigError(f"{name} must be a whole number of {bound}, not {value!r:.50}")
    weights = given.get("aggregation_weights")
    if not isinstance(weights, dict | None) or not all(map(_is_weight, (weights or {}).values())):
        raise ConfigError(f"aggregation_weights must map sites to numbers from 0 up, not {weights!r}")
    try:
        re.compile(given.get("exclude_vars") or "")
    except (re.error, TypeError) as error:
        raise ConfigError(f"exclude_vars is not a regular expression: {error}") from None
    if str(given.get("stop_cond")).lower().endswith("nan"):
        raise ConfigError(f"stop_cond compares with NaN, which no value meets: {given['stop_cond']!r}")


def _is_weight(weight: Any) -> bool:
    return isinstance(weight, Real) and 0 <= float(weight) < math.inf
