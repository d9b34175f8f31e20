"""The one walker over nested payloads."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ..errors import PayloadError

MAX_DEPTH = 64
DROP = object()

Path = tuple[Any, ...]


def map_leaves(node: Any, visit: Callable[[Path, Any], Any], *, dicts_only: bool = False, path: Path = ()) -> Any:
    """A copy of the containers of `node`, with each leaf replaced by `visit(path, leaf)`.

    Dicts, lists, tuples and DXO objects are entered. A dict loses the keys for which `visit` returns `DROP`.
    """
    if len(path) > MAX_DEPTH:
        raise PayloadError(f"{path_name(path[:6])}/... is nested more than {MAX_DEPTH} levels deep, or contains itself")

    def enter(key: Any, child: Any) -> Any:
        return map_leaves(child, visit, dicts_only=dicts_only, path=(*path, key))

    if isinstance(node, dict):
        mapped = {} if dicts_only else _empty_like(node)
        for key, child in node.items():
            if (value := enter(key, child)) is not DROP:
                mapped[key] = value
        return mapped
    if not dicts_only and isinstance(node, list | tuple):
        items = [enter(index, child) for index, child in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if not dicts_only and _is_nvflare(node) and type(node).__name__ == "DXO":
        dxo = copy.copy(node)
        dxo.data, dxo.meta = enter("data", node.data), enter("meta", node.meta)
        return dxo
    return visit(path, node)


def path_name(path: Path) -> str:
    return "/".join(key if isinstance(key, str) else repr(key) for key in path)


def _is_nvflare(node: Any) -> bool:
    return type(node).__module__.startswith("nvflare.")


def _empty_like(node: dict[Any, Any]) -> dict[Any, Any]:
    """NVFlare serialises its own dict types and OrderedDict; any other subclass has to travel as a dict."""
    if _is_nvflare(node):
        empty = copy.copy(node)
        empty.clear()
        return empty
    return OrderedDict() if isinstance(node, OrderedDict) else {}
