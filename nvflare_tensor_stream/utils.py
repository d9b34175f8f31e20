"""The chunk, merge and DXO functions, with the signatures of `nvflare.app_opt.tensor_stream.utils`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import SERVER_SITE_NAME

from .tensors.spec import is_tensor, is_torch
from .tensors.tree import DROP, Path, children, map_leaves, path_name, rebuilt

if TYPE_CHECKING:
    import torch

__all__ = [
    "chunk_tensors_from_params",
    "clean_task_data",
    "clean_task_result",
    "copy_non_tensor_params",
    "get_dxo_from_ctx",
    "get_targets_from_ctx_and_prop_key",
    "get_topic_for_ctx_prop_key",
    "merge_params_dicts",
    "to_numpy_recursive",
    "update_params_with_tensors",
]

Params = dict[Any, Any]

_TOPICS = {FLContextKey.TASK_DATA: "task_data", FLContextKey.TASK_RESULT: "task_result"}


def chunk_tensors_from_params(
    params: Params,
    parent_keys: Sequence[Any] | None = None,
    chunk_size: int | None = 10,
    *,
    any_container: bool = False,
    keep_arrays: bool = False,
) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Yields (path of a dict, up to `chunk_size` of its tensors), inner dicts first. Arrays come out as tensors.

    `any_container` also enters lists, tuples and DXO objects. `keep_arrays` yields arrays, and NumPy's scalars too, as
    they are.
    """
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size}")
    wanted = is_tensor if keep_arrays else _is_tensor

    def walk(items: Iterable[tuple[Any, Any]], path: Path) -> Iterator[tuple[Path, dict[Any, Any]]]:
        found = []
        for key, value in list(items):
            if wanted(value):
                found.append((key, value))
            elif inside := children(value, (*path, key), dicts_only=not any_container):
                yield from walk(inside, (*path, key))
        own = ((key, value if keep_arrays else _to_torch((*path, key), value)) for key, value in found)
        while chunk := dict(islice(own, chunk_size)):
            yield path, chunk

    yield from walk(params.items(), tuple(parent_keys or ()))


def update_params_with_tensors(
    params: Params, parents: Sequence[Any], tensors: Params, to_ndarray: bool = False
) -> None:
    """Puts `tensors` into the dict at the path `parents`, making dicts on the way. An error changes nothing."""
    values = _with_arrays(tensors, tuple(parents)) if to_ndarray else tensors
    for key in parents:
        params = params.setdefault(key, {})
        if not isinstance(params, dict):
            raise ValueError(f"Expected dict at key '{key}', but found {type(params)}")
    params.update(values)


def merge_params_dicts(
    base_params: Params, new_params: Params, to_ndarray: bool = False, *, any_container: bool = False
) -> Params:
    """Merges `new_params` into `base_params` at every depth, and returns `base_params`. New values win.

    With `any_container`, a dict of new values also merges into a list or tuple, by index, and into a DXO object.
    """
    for key, value in (_with_arrays(new_params, ()) if to_ndarray else new_params).items():
        old = base_params.get(key) if isinstance(value, dict) else None
        if isinstance(old, dict):
            value = merge_params_dicts(old, value, any_container=any_container)
        elif any_container and old is not None and (inside := children(old, ())) is not None:
            value = rebuilt(old, merge_params_dicts(dict(inside), value, any_container=True))
        base_params[key] = value
    return base_params


def copy_non_tensor_params(params: Params, *, placeholder: Callable[[Path], Any] | None = None) -> Params:
    """Returns new dicts without the tensors, and without the inner dicts that this leaves empty.

    With `placeholder`, the copy keeps every container, its type and its order, and has `placeholder(path)` in place of
    each tensor, array and NumPy scalar, in lists, tuples and DXO objects too.
    """
    if placeholder:
        skeleton: Params = map_leaves(params, lambda path, leaf: placeholder(path) if is_tensor(leaf) else leaf)
        return skeleton
    return _without_empty(map_leaves(params, lambda _, leaf: DROP if _is_tensor(leaf) else leaf, dicts_only=True))


def to_numpy_recursive(obj: Any) -> Any:
    """Returns a tensor, or dicts of tensors, as arrays. A CPU tensor shares its memory; a GPU tensor is copied."""

    def convert(path: Path, leaf: Any) -> Any:
        if _is_tensor(leaf):
            return _to_numpy(path, leaf)
        if callable(getattr(leaf, "numpy", None)):
            return leaf.numpy()
        raise ValueError(f"Unsupported object type: {type(leaf)}{_at(path)}")

    return map_leaves(obj, convert, dicts_only=True)


def get_dxo_from_ctx(fl_ctx: FLContext, ctx_prop_key: str, tasks: Sequence[str]) -> DXO:
    """Returns the DXO of weights or weight differences under that key. Raises unless the current task is in `tasks`."""
    name, shareable = fl_ctx.get_prop(FLContextKey.TASK_NAME), fl_ctx.get_prop(ctx_prop_key)
    if not name:
        raise ValueError("No task name found in FLContext.")
    if name not in tasks:
        raise ValueError(f"Task name '{name}' not part of configured tasks: {tasks}")
    if shareable is None:
        raise ValueError(f"No task found in FLContext. There is nothing under '{ctx_prop_key}'.")
    dxo = from_shareable(shareable)
    if dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
        raise ValueError(f"Skipping task, data kind is not WEIGHTS or WEIGHT_DIFF: {dxo.data_kind}")
    return dxo


def get_topic_for_ctx_prop_key(ctx_prop_key: str) -> str:
    """Returns the topic under which task data, or a result, travels."""
    if ctx_prop_key not in _TOPICS:
        raise ValueError(f"Unsupported context property key: {ctx_prop_key}")
    return _TOPICS[ctx_prop_key]


def get_targets_from_ctx_and_prop_key(fl_ctx: FLContext, ctx_prop_key: str) -> list[str]:
    """Returns the recipients: for task data the peer that asked for it, and for a result the server."""
    if get_topic_for_ctx_prop_key(ctx_prop_key) == "task_result":
        return [SERVER_SITE_NAME]
    peer = fl_ctx.get_peer_context()
    if peer is None:
        raise ValueError("No peer context found in FLContext, so the task data has no target.")
    return [peer.get_identity_name()]


def clean_task_data(fl_ctx: FLContext) -> None:
    """Gives the context's task data a DXO without tensors. The old DXO, which other clients may share, is untouched."""
    _clean(fl_ctx, FLContextKey.TASK_DATA)


def clean_task_result(fl_ctx: FLContext) -> None:
    """Gives the context's result a DXO without tensors. The old DXO is untouched."""
    _clean(fl_ctx, FLContextKey.TASK_RESULT)


def _clean(fl_ctx: FLContext, key: str) -> None:
    shareable = fl_ctx.get_prop(key)
    dxo = shareable.get("DXO") if isinstance(shareable, dict) else None
    if not isinstance(dxo, dict) or not isinstance(dxo.get("data"), dict):
        raise ValueError(f"No DXO found in FLContext under '{key}'.")
    shareable["DXO"] = {**dxo, "data": copy_non_tensor_params(dxo["data"])}
    fl_ctx.set_prop(key, value=shareable, private=True, sticky=False)


def _is_tensor(value: Any) -> bool:
    return is_torch(value) or isinstance(value, np.ndarray)


def _at(path: Path) -> str:
    return f" at {path_name(path)!r}" if path else ""


def _to_numpy(path: Path, value: Any) -> Any:
    try:
        return value.numpy(force=True) if is_torch(value) else value
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise ValueError(f"Cannot convert the {value.dtype} tensor{_at(path)} to NumPy: {error}") from None


def _to_torch(path: Path, value: Any) -> torch.Tensor:
    import torch

    if isinstance(value, torch.Tensor):
        return value
    if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(value)
    except TypeError as error:
        raise ValueError(f"{error} (the array{_at(path)})") from None


def _with_arrays(params: Params, path: Path) -> Params:
    converted: Params = map_leaves(params, _to_numpy, dicts_only=True, path=path)
    return converted


def _without_empty(params: Params) -> Params:
    pruned = {key: _without_empty(value) if isinstance(value, dict) else value for key, value in params.items()}
    return {key: value for key, value in pruned.items() if not isinstance(value, dict) or value}
