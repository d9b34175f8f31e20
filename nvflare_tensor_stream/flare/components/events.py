"""Marks a method as the handler of an NVFlare event, on the server or on a client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

SERVER, CLIENT = "server", "client"

F = TypeVar("F", bound=Callable[..., Any])
_tables: dict[type, dict[tuple[str, str], Callable[..., Any]]] = {}


def on(side: str, *events: str) -> Callable[[F], F]:
    def mark(method: F) -> F:
        method.__dict__.setdefault("events", []).extend((side, event) for event in events)
        return method

    return mark


def handlers_of(kind: type) -> dict[tuple[str, str], Callable[..., Any]]:
    """Those that the class itself defines, by side and event."""
    if kind not in _tables:
        _tables[kind] = {key: method for method in vars(kind).values() for key in getattr(method, "events", ())}
    return _tables[kind]
