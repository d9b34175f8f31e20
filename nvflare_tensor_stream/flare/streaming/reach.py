"""Workflows whose models do not travel as tasks and results, and so are out of the components' reach."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_COLLAB = "a Collab job's sites call each other directly"
# The classes are given by name, since importing them all would take seconds.
_CAUSES = {
    "nvflare.collab.recipe.CollabRecipe": _COLLAB,
    "nvflare.collab.runtime.controller.CollabController": _COLLAB,
    "nvflare.app_common.ccwf.server_ctl.ServerSideController": (
        "in swarm learning and other client-to-client workflows they go from site to site"
    ),
}
NOTHING_STREAMED = (
    "this job streamed nothing: no task or result had a tensor. Check the option 'tasks', and that the model travels "
    "as tensors or arrays, not as bytes or lists"
)


def out_of_reach(workflows: Iterable[Any]) -> str | None:
    """Returns a warning if the models of one of these workflows or recipes cannot be streamed, or else None."""
    for workflow in workflows:
        for kind in type(workflow).__mro__:
            if cause := _CAUSES.get(f"{kind.__module__}.{kind.__name__}"):
                return f"the models of {type(workflow).__name__} are not streamed: {cause}, by NVFlare's own transfer"
    return None
