"""Patches the Client API's conversion of a trainer's tensors to NumPy, which fails for bf16."""

from __future__ import annotations

from typing import Any

from ...tensors.spec import is_torch, widened
from .feature import Feature, module

CONVERSION = Feature("bf16 results in the NumPy exchange format")
_CAME_AS_TENSORS = "tensor_stream_tensors"


@CONVERSION.uses(module("nvflare.client.converter_utils"), "_numpy_to_pytorch", "_pytorch_to_numpy")
def keep_kinds() -> None:
    """Has the Client API return as a tensor what came as one, and all else as an array.

    So all sites return the same kind, whatever dtype they train in, which matters because the stock aggregator cannot
    add an array to a tensor. Only streaming can carry such a mixture.
    """
    import nvflare.client.converter_utils as stock

    inwards, outwards = stock._numpy_to_pytorch, stock._pytorch_to_numpy
    if inwards.__name__ == "note_kinds":
        return

    def note_kinds(params: dict[Any, Any], state: dict[str, Any], *rest: Any) -> Any:
        state.setdefault(_CAME_AS_TENSORS, {}).update({name: is_torch(value) for name, value in params.items()})
        return inwards(params, state, *rest)

    def restore_kinds(params: dict[Any, Any], state: dict[str, Any], *rest: Any) -> dict[Any, Any]:
        came = state.get(_CAME_AS_TENSORS, {})
        kept = {name: value for name, value in params.items() if came.get(name) and is_torch(value)}
        others = {name: widened(value) for name, value in params.items() if name not in kept}
        result = outwards(others, state, *rest) | kept
        return {name: result[name] for name in params if name in result}

    stock._numpy_to_pytorch, stock._pytorch_to_numpy = note_kinds, restore_kinds
