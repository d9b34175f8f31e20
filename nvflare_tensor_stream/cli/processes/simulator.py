"""Runs NVFlare's simulator with the same arguments, but without a race as its sites start.

The simulator's threads write their site's name into one shared dict, and then send that dict to their worker. On a busy
machine two workers can get the same name, and the job then waits for ever for the other site.
"""

from __future__ import annotations

import runpy
import threading
from typing import Any


class PerThread:
    """A descriptor for a dict attribute, which gives each thread its own copy of the dict."""

    def __set__(self, owner: Any, value: dict[str, Any]) -> None:
        vars(owner)["_per_thread"] = value, threading.local()

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        shared, local = vars(owner)["_per_thread"]
        return vars(local).setdefault("own", dict(shared))


if __name__ == "__main__":
    from ...flare.patches import simulator

    if simulator.SITE_START.is_available(None):
        simulator.replace_build_context(PerThread())
    runpy.run_module("nvflare.private.fed.app.simulator.simulator", run_name="__main__")
