"""The Client API's conversion of a trainer's tensors to NumPy, which fails for bf16."""

from __future__ import annotations

from typing import Any

from ...tensors.spec import is_narrow
from .feature import Feature, module

CONVERSION = Feature("bf16 results in the NumPy exchange format")


@CONVERSION.uses(module("nvflare.client.converter_utils"), "_pytorch_to_numpy")
def spare_narrow_floats() -> None:
    """A tensor of a dtype that NumPy lacks stays a tensor. Only streaming can carry such a mixture."""
    import nvflare.client.converter_utils as stock

    convert = stock._pytorch_to_numpy
    if convert.__name__ == "convert_the_others":
        return

    def convert_the_others(params: dict[Any, Any], *arguments: Any) -> dict[Any, Any]:
        narrow = {name for name, value in params.items() if is_narrow(value)}
        arrays = convert({name: value for name, value in params.items() if name not in narrow}, *arguments)
        return {name: arrays.get(name, value) for name, value in params.items() if name in narrow or name in arrays}

    stock._pytorch_to_numpy = convert_the_others
