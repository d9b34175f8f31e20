"""What the server tells a client with each streamed task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..wire.message import expect


@dataclass(frozen=True)
class Ticket:
    token: str  # a secret that opens this task's transfers, and no others
    run: str  # differs each time a server starts a job, so that nothing stored for another run is used
    counted: str  # the manifest tag of the client's last training result that the server took
    training: bool

    def pack(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def parse(cls, packed: Any) -> Ticket:
        fields = expect(packed, dict, "the task's ticket")
        token, run, counted = (
            expect(fields.get(key), str, f"the ticket's {key}") for key in ("token", "run", "counted")
        )
        return cls(token, run, counted, expect(fields.get("training"), bool, "the ticket's training flag"))
