"""Checks that the names and shapes in a result are the global model's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from ..codecs.base import Readable
from ..errors import ConfigError, PayloadError
from ..options import matcher
from ..tensors.spec import TORCH, Spec

_PARAMETERS = ("weight", "bias", "kernel")
_EXAMPLES = 3
_is_statistic = matcher(
    ("*running_mean*", "*running_var*", "*moving_mean*", "*moving_var*", "*activation_post_process*", "*fake_quant*")
)
_OWN_MODEL = "start from the state_dict() of the model that the sites train"


class OtherNames(PayloadError):
    """A site trains another model than the server has, so no later round can go better."""


def joining(
    known: Mapping[str, Spec], given: Mapping[str, Spec], repeats: Callable[[str], bool], *, layers: bool = False
) -> list[str]:
    """Returns the names of a result's new tensors that join the model. Raises `OtherNames` for any that may not.

    `known` has the model's tensors, and `given` the result's. A buffer may join, and with `layers` so may a parameter.
    Neither may if it could be another name or form of a tensor that the result lacks, which would never be trained.
    `repeats` tells whether a new tensor equals a known one in the result. Such a tensor is no error: it is another name
    of a tied tensor, which checkpoints often leave out.
    """
    if not (new := [name for name in given if name not in known]):
        return []
    check_not_renamed(known, given)
    lacking = [name for name in known if name not in given]
    shapes, modules = {known[name].shape for name in lacking}, {_top(name) for name in lacking}

    def joins(name: str) -> bool:
        if "float" not in given[name].dtype or is_statistic(name):
            return len(new) < len(given)
        stands_in = given[name].shape in shapes or _top(name) in modules
        return not stands_in and (layers or (len(new) < len(given) and _is_named_like_a_buffer(name)))

    joined = [name for name in new if joins(name)]
    if others := [name for name in new if name not in joined and not repeats(name)]:
        raise _other_names(others, known, given, _fix(others))
    return joined


def check_not_renamed(known: Collection[str], given: Collection[str]) -> None:
    """Raises if a name is missing, and another is there that differs from it only by a prefix."""
    new, lacking = [name for name in given if name not in known], [name for name in known if name not in given]
    if prefix := _prefix(new, set(lacking)):
        fix = (
            f"The site's names have the prefix {prefix!r}. Drop it in the trainer: leave out server_key_prefix, or "
            f"send the state_dict() of the model inside the wrapper. Or {_OWN_MODEL}"
        )
        raise _other_names(new, known, given, fix)
    if prefix := _prefix(lacking, set(new)):
        raise _other_names(new, known, given, f"The server's names have the prefix {prefix!r}. {_fix(new)}")


def awaits_its_shape(name: str, spec: Spec, data: Readable, names: Collection[str]) -> bool:
    """Tells whether a tensor only stands in for one whose shape a site will find out, as a quantisation observer's can.

    Such a tensor is empty, or is one value: a non-finite one, or the initial scale or zero point of a torch quantiser.
    """
    if spec.count != 1:
        return not spec.count
    value = spec.wrap(np.array(data.read(0, spec.nbytes)))
    number = complex(value.item() if spec.kind == TORCH else np.asarray(value).item())
    module, dot, attribute = str(name).rpartition(".")
    unused = number == {"scale": 1, "zero_point": 0}.get(attribute) and f"{module}{dot}fake_quant_enabled" in names
    return unused or not np.isfinite(number)


def is_statistic(name: str) -> bool:
    """Tells whether a name is one that torch or Keras gives to a running statistic or to a quantiser's state."""
    return _is_statistic(str(name))


def check_local(patterns: Iterable[str], names: Collection[str]) -> None:
    """Raises `ConfigError` if one of the patterns in `local` matches no tensor, which is most likely a misspelling."""
    if unmatched := [pattern for pattern in patterns if not any(map(matcher([pattern]), names))]:
        raise ConfigError(f"local has {examples(unmatched)}, which matches none of {examples(names)}")


def examples(names: Iterable[str]) -> str:
    """Returns the first few names, quoted for a message, with a count of the rest."""
    names = list(names)
    more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return ", ".join(f"{name!r:.200}" for name in names[:_EXAMPLES]) + more


def _other_names(new: list[str], known: Collection[str], given: Collection[str], fix: str) -> OtherNames:
    lacking = [name for name in known if name not in given]
    has = f"and the result lacks {examples(lacking)}" if lacking else f"which has {examples(known)}"
    return OtherNames(f"{examples(new)} {'is' if len(new) == 1 else 'are'} not in the global model, {has}. {fix}")


def _fix(new: list[str]) -> str:
    if any("lora_" in str(name) for name in new):
        return "Start from the PEFT adapter's folder, and have the trainer return get_peft_model_state_dict(model)"
    return (
        f"{_OWN_MODEL.capitalize()}. For a transformers folder, name that model in "
        "SafetensorsPersistor(model_class=...), and give the server the same release of transformers as the sites"
    )


def _is_named_like_a_buffer(name: str) -> bool:
    module, _, attribute = str(name).rpartition(".")
    return bool(module) and not ("lora_" in module or any(word in attribute.lower() for word in _PARAMETERS))


def _top(name: str) -> str:
    return str(name).partition(".")[0]


def _prefix(longer: Iterable[str], shorter: Collection[str]) -> str | None:
    for name in map(str, longer if shorter else ()):
        after_dots = (at + 1 for at, character in enumerate(name) if character == ".")
        if prefix := next((name[:at] for at in after_dots if name[at:] in shorter), None):
            return prefix
    return None
