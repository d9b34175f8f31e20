"""Marks a method as the handler of an NVFlare event, and sets what handlers read in an event's context."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants

SERVER, CLIENT = "server", "client"

F = TypeVar("F", bound=Callable[..., Any])
_tables: dict[type, dict[tuple[str, str], Callable[..., Any]]] = {}


def on(side: str, *events: str) -> Callable[[F], F]:
    """Returns a decorator that marks a method as the handler of `events` on one side, `SERVER` or `CLIENT`."""

    def mark(method: F) -> F:
        method.__dict__.setdefault("events", []).extend((side, event) for event in events)
        return method

    return mark


def handlers_of(kind: type) -> dict[tuple[str, str], Callable[..., Any]]:
    """Returns the handlers that a class itself defines, by side and event. Inherited ones are left out."""
    if kind not in _tables:
        _tables[kind] = {key: method for method in vars(kind).values() for key in getattr(method, "events", ())}
    return _tables[kind]


def set_round(number: int, fl_ctx: FLContext) -> None:
    """Puts the round's number into a context, with any flags that it has there. NVFlare ignores a change of flags."""
    how = fl_ctx.get_prop_detail(AppConstants.CURRENT_ROUND) or {"private": True, "sticky": False}
    fl_ctx.set_prop(AppConstants.CURRENT_ROUND, number, private=how["private"], sticky=how["sticky"])
