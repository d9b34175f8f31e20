"""Matches two sets of tensor names that differ only by a prefix, as when one set is from a wrapper of the model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple


class Renaming(NamedTuple):
    """A change of names that replaces the prefix `of` with the prefix `to`."""

    of: str
    to: str

    def apply(self, name: Any) -> Any:
        return self.to + name.removeprefix(self.of) if isinstance(name, str) and name.startswith(self.of) else name

    def back(self) -> Renaming:
        return Renaming(self.to, self.of)


def renaming(names: Collection[Any], wanted: Collection[str]) -> Renaming | None:
    """Returns the prefix to drop or to add that makes each of `names` a wanted name.

    The result is None if no change is needed, or if none or several fit. Every wanted name must have the new
    prefix. Otherwise the model is one part of several, and which part is not known.
    """
    wanted = set(wanted)
    if not (names and wanted) or wanted.issuperset(names) or not all(isinstance(name, str) for name in names):
        return None
    changes = [*(Renaming(old, "") for old in _prefixes(names)), *(Renaming("", new) for new in _prefixes(wanted))]
    fitting = [change for change in changes if wanted.issuperset(map(change.apply, names))]
    return fitting[0] if len(fitting) == 1 else None


def _prefixes(names: Collection[str]) -> list[str]:
    """Returns the prefixes that all the names share and that end with a dot."""
    first = next(iter(names))
    starts = (first[: at + 1] for at, character in enumerate(first) if character == ".")
    return [start for start in starts if all(name.startswith(start) for name in names)]
