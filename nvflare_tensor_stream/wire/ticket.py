"""What the server tells a client with each streamed task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from .message import build


@dataclass(frozen=True)
class Ticket:
    token: str  # a secret that opens this task's transfers, and no others
    run: str  # differs each time a server starts a job, so that nothing stored for another run is used
    counted: str  # the manifest tag of the client's last training result that the server took
    training: bool
    message_bytes: int  # the largest message that both ends can send
    last_of: int  # how many rounds the workflow has, if this is the last, and otherwise 0

    def pack(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def parse(cls, packed: Any) -> Ticket:
        return build(cls, packed, "the task's ticket")
