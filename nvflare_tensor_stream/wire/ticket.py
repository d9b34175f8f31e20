"""What the server tells a client with each streamed task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..errors import PeerError
from .message import build


@dataclass(frozen=True)
class Ticket:
    token: str  # a secret that opens this task's transfers, and no others
    run: str  # differs each time a server starts a job, so that nothing stored for another run is used
    training: bool
    message_bytes: int  # the largest message that both ends can send
    error: float  # the share of an update that `compact` may lose
    slow: bool  # what the client last said of its link, for a client whose process has been restarted since
    hub_model: str  # the name on the Hugging Face Hub of the model that the job started from, or empty

    def pack(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def parse(cls, packed: Any) -> Ticket:
        ticket = build(cls, packed, "the task's ticket")
        if not 0 < ticket.error < 1:
            raise PeerError("the task's ticket allows an impossible error")
        return ticket
