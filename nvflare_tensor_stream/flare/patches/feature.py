"""Checks that NVFlare has the private names that a feature uses.

Each function in this package lists its names with `@FEATURE.uses(PART, ...)`, and a test holds that list to the
function's code. Whoever turns a feature on first calls `missing`, `require` or `is_available`.
"""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import nvflare

from ... import PACKAGE
from ...errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger(PACKAGE)


class Part(NamedTuple):
    """A kind of NVFlare object. `find` returns the objects of that kind in a subject, such as a context or a FedJob."""

    name: str
    find: Callable[[Any], Iterable[Any]]


def module(path: str) -> Part:
    return Part(f"module {path}", lambda _: [importlib.import_module(path)])


class Feature:
    """Lists the private names of NVFlare that one feature uses, and checks that they exist."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.needs: list[tuple[Part, str, str]] = []  # a part, a path of attributes, and the function that uses it

    def uses(self, part: Part, *paths: str) -> Callable[[F], F]:
        """Returns a decorator that records that a function uses these paths of attributes on `part`."""

        def note(function: F) -> F:
            self.needs += [(part, path, function.__name__) for path in paths]
            return function

        return note

    def missing(self, subject: Any) -> str | None:
        """Returns the reason to stop the job if NVFlare lacks one of the names, and else None."""
        lack = self._lack(subject)
        return lack and f"{lack}, which {self.name} needs. Install NVFlare 2.9"

    def require(self, subject: Any) -> None:
        if problem := self.missing(subject):
            raise ConfigError(problem)

    def is_available(self, subject: Any) -> bool:
        """Tells whether NVFlare has every name, and warns if not. Use it for a feature that a job can run without."""
        if lack := self._lack(subject):
            log.warning(f"{lack}, so the job runs without {self.name}")
        return not lack

    def _lack(self, subject: Any) -> str | None:
        for part, path, _ in self.needs:
            lack = f"NVFlare {nvflare.__version__} has no {path} on its {part.name}"
            try:
                objects = list(part.find(subject))
            except (AttributeError, ImportError, TypeError) as error:
                return f"{lack} ({error})"
            try:
                list(map(attrgetter(path), objects))
            except AttributeError:
                return lack
        return None
