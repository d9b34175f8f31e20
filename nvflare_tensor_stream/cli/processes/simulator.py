"""NVFlare's simulator, with the same arguments, and without a race as its sites start.

Its threads write their site's name into one dict, and then send that dict to their worker. On a busy machine two
workers can so get one name, and the job then waits for ever for the other site.
"""

from __future__ import annotations

import runpy
import threading
from typing import Any


class PerThread:
    """An attribute that is a dict, of which each thread gets a copy of its own."""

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
