"""What each end tells the other about its set-up, so that a mismatch stops the first task and names the fix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..options import MIN_CHUNK_BYTES, SHARED_OPTIONS, Options
from .message import WIRE_VERSION

_COUNTERPARTS = {"sender": "receiver", "receiver": "sender"}


@dataclass(frozen=True)
class Greeting:
    """One end's set-up. `fields` has a "version" in every wire version, whatever else changes."""

    fields: dict[str, Any]

    @classmethod
    def of(cls, options: Options, roles: Iterable[str], problem: str | None, message_bytes: int) -> Greeting:
        """Returns this end's greeting. `message_bytes` is the largest message that its NVFlare will send."""
        if message_bytes < MIN_CHUNK_BYTES:
            problem = f"NVFlare's max_message_size is {message_bytes}; raise it to {MIN_CHUNK_BYTES} or more"
        shared = {name: getattr(options, name) for name in SHARED_OPTIONS}
        shared = {name: list(value) if isinstance(value, tuple) else value for name, value in shared.items()}
        own = {"roles": sorted(roles), "problem": problem, "message_bytes": min(message_bytes, options.chunk_bytes)}
        return cls({"version": WIRE_VERSION, **own, **shared})

    def message_bytes(self, theirs: dict[str, Any]) -> int:
        """Returns the largest message size that both ends can send. NVFlare silently drops a larger reply."""
        limits = self.fields["message_bytes"], theirs.get("message_bytes")
        return max(min(limit for limit in limits if type(limit) is int), MIN_CHUNK_BYTES)

    def has(self, role: str) -> bool:
        return role in self.fields["roles"]

    def mismatch(self, me: str, peer: str, theirs: Any) -> str | None:
        """Returns why the two ends cannot work together, or None if they can."""
        mine = self.fields
        if mine["problem"]:
            return f"on {me}, {mine['problem']}"
        if not isinstance(theirs, dict):
            if not any(self.has(role) for role in _COUNTERPARTS):
                return None
            return (
                f"{peer} has no streaming components, but {me} has. Add TensorSender, TensorReceiver and "
                f"ContextCleaner to the job config of {peer}, or call enable_streaming after the job has its clients"
            )
        if theirs.get("version") != WIRE_VERSION:
            return (
                f"{peer} speaks wire version {theirs.get('version')!r:.20} and {me} speaks {WIRE_VERSION}. "
                "Install the same release of nvflare-tensor-stream on every site"
            )
        if theirs.get("problem"):
            return f"on {peer}, {theirs['problem']!s:.500}"
        their_roles = theirs["roles"] if isinstance(theirs.get("roles"), list) else []
        for role, counterpart in _COUNTERPARTS.items():
            if self.has(role) != (counterpart in their_roles):
                lacking, missing = (peer, counterpart) if self.has(role) else (me, role)
                return f"{lacking} has no Tensor{missing.title()}, which the other end needs. Add it to its job config"
        for name in SHARED_OPTIONS:
            if theirs.get(name) != mine[name]:
                return (
                    f"{peer} has {name} {theirs.get(name)!r:.200} and {me} has {mine[name]!r}. "
                    "Set it to the same value in both job configs"
                )
        return None
