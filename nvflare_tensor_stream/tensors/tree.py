"""Walks and rebuilds the nested containers of a payload."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import PayloadError

MAX_DEPTH = 64
DROP = object()
_SEQUENCES = (list, tuple)

Path = tuple[Any, ...]


def children(node: Any, path: Path, *, dicts_only: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """Returns the keys and values of a dict, list, tuple or DXO object, or None for anything else, which is a leaf."""
    if len(path) > MAX_DEPTH:
        raise PayloadError(f"{path_name(path[:6])}/... is nested more than {MAX_DEPTH} levels deep, or contains itself")
    if isinstance(node, dict):
        return node.items()
    if dicts_only:
        return None
    if isinstance(node, _SEQUENCES):
        return enumerate(node)
    if type(node).__name__ == "DXO" and _is_nvflare(node):
        return ("data", node.data), ("meta", node.meta)
    return None


def rebuilt(node: Any, items: Mapping[Any, Any]) -> Any:
    """Returns a container of the kind of `node` that holds `items`, which are keyed as `children` keys them."""
    if isinstance(node, dict):
        mapped = _empty_like(node)
        mapped.update(items)
        return mapped
    if isinstance(node, _SEQUENCES):
        return list(items.values()) if isinstance(node, list) else tuple(items.values())
    dxo = copy.copy(node)
    dxo.data, dxo.meta = items["data"], items["meta"]
    return dxo


def map_leaves(node: Any, visit: Callable[[Path, Any], Any], *, dicts_only: bool = False, path: Path = ()) -> Any:
    """Returns a copy of the containers of `node`, with each leaf replaced by `visit(path, leaf)`.

    A container loses the children for which `visit` returns `DROP`. With `dicts_only`, every dict becomes a plain one.
    """
    if (inside := children(node, path, dicts_only=dicts_only)) is None:
        return visit(path, node)
    items = {}
    for key, child in inside:
        if (value := map_leaves(child, visit, dicts_only=dicts_only, path=(*path, key))) is not DROP:
            items[key] = value
    return items if dicts_only else rebuilt(node, items)


def path_name(path: Path) -> str:
    return "/".join(key if isinstance(key, str) else repr(key) for key in path)


def _is_nvflare(node: Any) -> bool:
    return type(node).__module__.startswith("nvflare.")


def _empty_like(node: dict[Any, Any]) -> dict[Any, Any]:
    """Returns an empty dict of the kind of `node`, or a plain dict for a subclass that NVFlare cannot serialise."""
    if _is_nvflare(node):  # NVFlare serialises its own dict types, and OrderedDict
        empty = copy.copy(node)
        empty.clear()
        return empty
    return OrderedDict() if isinstance(node, OrderedDict) else {}
