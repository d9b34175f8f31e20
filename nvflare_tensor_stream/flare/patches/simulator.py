"""Replaces `build_ctx`, the dict that the simulator's threads share as they start their sites."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from .feature import Feature, Part, module

SITE_START = Feature("the guard against two simulated sites starting under one name")

_MODULE = module("nvflare.private.fed.app.simulator.simulator_runner")
# No runner exists yet, so an object with the names that its constructor uses stands for one.
_RUNNER = Part(
    "SimulatorClientRunner",
    lambda _: [
        SimpleNamespace(**dict.fromkeys(each.SimulatorClientRunner.__init__.__code__.co_names))
        for each in _MODULE.find(_)
    ],
)


@SITE_START.uses(_RUNNER, "build_ctx")
@SITE_START.uses(_MODULE, "SimulatorClientRunner")
def replace_build_context(descriptor: Any) -> None:
    from nvflare.private.fed.app.simulator.simulator_runner import SimulatorClientRunner

    SimulatorClientRunner.build_ctx = descriptor
