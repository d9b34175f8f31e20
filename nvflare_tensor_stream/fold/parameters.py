"""Decides which of a model's tensors a server optimiser may step.

A buffer, such as a variance or the vectors of a power iteration, is ruined by momentum, while a parameter that is only
averaged still trains. So whatever is in doubt is averaged.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..checkpoint.names import is_statistic
from ..tensors.facts import is_signed, is_zero
from ..tensors.spec import TensorBytes, is_tensor

# This pattern matches the names that torch's own layers, Keras's and PEFT's give their parameters.
_USUAL = re.compile(
    r"(.*[./])?(weight|bias|kernel|(in|[qkv])_proj_(weight|bias)|(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?"
    r"|weight_orig|weight\.original\d?|lora_embedding_[AB]|lora_magnitude_vector)"
)


def parameters_of(model: Mapping[str, Any], known: Collection[str] | None, more: Collection[str]) -> set[str]:
    """Returns the names of the tensors that an optimiser may step.

    `known` has the parameters of the model's class, if it has one. If none of them is in the model, names and shapes
    decide. `more` has the names that the job adds.
    """
    tensors = {name: TensorBytes(str(name), value) for name, value in model.items() if is_tensor(value)}
    floats = {name: tensor for name, tensor in tensors.items() if is_float(tensor.spec.dtype)}
    return (floats.keys() & set(known or ()) or _by_rule(floats)) | (floats.keys() & more)


def _by_rule(floats: Mapping[str, TensorBytes]) -> set[str]:
    candidates = {name: tensor for name, tensor in floats.items() if not is_statistic(name)}
    if usual := {name for name in candidates if _USUAL.fullmatch(str(name))}:
        return usual
    if len(floats) == 1:
        return set(candidates)
    # The names say nothing. A norm layer's statistics are vectors, and a variance has no negative value.
    matrices = {name: tensor for name, tensor in candidates.items() if sum(n > 1 for n in tensor.spec.shape) > 1}
    return {name for name, tensor in (matrices or candidates).items() if not _is_positive(tensor)}


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _is_positive(tensor: TensorBytes) -> bool:
    if "complex" in tensor.spec.dtype:
        return False
    if tensor.spec.dtype == "float64":
        return bool((tensor.tensor > 0).any() and not (tensor.tensor < 0).any())
    form = tensor.spec.form
    zero = all(is_zero(tensor.read(*span)) for span in form.pieces())
    return not (zero or (form.element == tensor.spec.dtype and is_signed(tensor, form)))
