"""Lets the server hear from sites, ask which are connected, and tell NVFlare that one has gone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.message import Message

from .feature import Feature, Part, module
from .resume import is_simulated
from .running import COMMUNICATOR, CONTROLLER, workflows
from .streaming import CELL

PRESENCE = Feature("noticing that a site has gone")

_SIMULATOR = Part("simulator", lambda fl_ctx: [fl_ctx.get_engine()] if is_simulated(fl_ctx) else [])
_COMMUNICATORS = module("nvflare.apis.impl.wf_comm_server")
_STATUS = Part("status of a dead client", lambda _: [each._DeadClientStatus() for each in _COMMUNICATORS.find(_)])


@PRESENCE.uses(COMMUNICATOR, "client_is_active")
@PRESENCE.uses(CONTROLLER, "communicator")
def on_hearing(fl_ctx: FLContext, heard: Callable[[str], None]) -> None:
    """Has `heard` called with a site's name for each of the site's requests, results and heartbeats."""

    def listening(is_active: Callable[..., None]) -> Callable[..., None]:
        def note(client_name: str, reason: str, fl_ctx: FLContext) -> None:
            heard(client_name)
            is_active(client_name, reason, fl_ctx)

        return note

    for workflow in workflows(fl_ctx):
        workflow.communicator.client_is_active = listening(workflow.communicator.client_is_active)


@PRESENCE.uses(module("nvflare.fuel.f3.cellnet.net_agent"), "_CHANNEL", "_TOPIC_PEERS")
@PRESENCE.uses(CELL, "core_cell.broadcast_request")
def ask_for_peers(cell: Any, addresses: Sequence[str], timeout: float) -> Any:
    """Asks each cell at `addresses` which cells are connected to it, and returns the replies by address."""
    from nvflare.fuel.f3.cellnet.net_agent import _CHANNEL, _TOPIC_PEERS

    return cell.core_cell.broadcast_request(_CHANNEL, _TOPIC_PEERS, list(addresses), Message(), timeout, optional=True)


@PRESENCE.uses(_STATUS, "report_time")
@PRESENCE.uses(_COMMUNICATORS, "_DeadClientStatus")
@PRESENCE.uses(COMMUNICATOR, "_dead_clients", "_dead_clients_lock")
@PRESENCE.uses(CONTROLLER, "communicator")
def report_dead(workflow: Any, site: str) -> None:
    """Reports a site dead as NVFlare does, but with the grace period over. Any word from the site takes that back."""
    from nvflare.apis.impl.wf_comm_server import _DeadClientStatus

    with workflow.communicator._dead_clients_lock:
        workflow.communicator._dead_clients.setdefault(site, _DeadClientStatus()).report_time = 0.0


@PRESENCE.uses(_SIMULATOR, "server.cell.core_cell.agents")
def simulated_peers(fl_ctx: FLContext) -> list[str]:
    """Returns the cells connected to the simulator's server cell, to which the sites' job processes connect."""
    return list(fl_ctx.get_engine().server.cell.core_cell.agents)


@PRESENCE.uses(_SIMULATOR, "args.gpu", "args.threads")
def sites_take_turns(fl_ctx: FLContext) -> bool:
    """Tells whether a simulator may end sites' processes and start them again, as with fewer threads than sites."""
    engine = fl_ctx.get_engine()
    return is_simulated(fl_ctx) and bool(engine.args.gpu or engine.args.threads < len(engine.get_clients()))
