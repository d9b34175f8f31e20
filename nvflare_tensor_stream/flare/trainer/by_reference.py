"""Lets the other ranks on a machine map a task's files, where NVFlare's `patch` would pickle the model to each.

NVFlare's integrations, and many scripts, pass the task on with `torch.distributed.broadcast_object_list`. Within that
call alone, a large tensor of the current task is pickled as its place in the working folder.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

_LEAST_BYTES = 1 << 20
_references = 0  # how many tensors this process has pickled or unpickled by reference


def install(dist: Any, task: Callable[[], Mapping[str, Any]]) -> None:
    """Wraps `dist.broadcast_object_list`, if all ranks are on this machine. `task` returns the current params."""
    size = os.environ.get("WORLD_SIZE", "1")
    if size == "1" or size != os.environ.get("LOCAL_WORLD_SIZE") or not dist.is_available():
        return
    stock = dist.broadcast_object_list

    @wraps(stock)
    def broadcast_object_list(object_list: Any, src: Any = None, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        before, marked = _references, _mark(task())
        try:
            result = stock(object_list, src, group, *args, **kwargs)
        finally:
            for tensor in marked:
                vars(tensor).pop("__reduce_ex__", None)
        if _references != before:
            dist.barrier(group)  # the files go when the task ends, so every rank has to have mapped them first
        return result

    dist.broadcast_object_list = broadcast_object_list


def _mark(params: Mapping[str, Any]) -> list[Any]:
    """Makes each large tensor that is a view of a file pickle as a reference, and returns those tensors."""
    from ...models.scattering import listed
    from ...tensors.spec import is_torch

    large = {name: value for name, value in params.items() if is_torch(value) and value.nbytes >= _LEAST_BYTES}
    marked = [(large[name], each) for name, each in listed(large).items() if each.location and each.location.is_seen()]
    for tensor, each in marked:
        tensor.__reduce_ex__ = partial(_as_reference, each)
    return [tensor for tensor, _ in marked]


def _as_reference(each: Any, protocol: int) -> tuple[Any, ...]:
    global _references
    _references += 1
    return _open, (each,)


def _open(each: Any) -> Any:
    from ...models.scattering import opened

    global _references
    _references += 1
    if (tensor := opened({"": each})[""]).is_meta:
        raise OSError(f"this rank cannot see {each.location.path}, which rank 0 on the same machine has")
    return tensor
