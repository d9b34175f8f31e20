"""Whether the names in a result are the global model's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from ..errors import PayloadError

_PARAMETERS = ("weight", "bias", "kernel")
_EXAMPLES = 3


class OtherNames(PayloadError):
    """A site trains another model than the server has, so no later round can go better."""


def joining(known: Collection[str], given: Mapping[str, bool], repeats: Callable[[str], bool]) -> list[str]:
    """The buffers that a result has and the model lacks. It raises for any other name that is not `known`.

    `given` says of each name whether its tensor is of floats. `repeats` says whether it equals one of the result's
    known tensors: that is another name of a tied tensor, which checkpoints often leave out.
    """
    if not (new := [name for name in given if name not in known]):
        return []
    check_not_renamed(known, given)
    buffers = [name for name in new if len(new) < len(given) and _is_buffer(name, given[name])]
    if others := [name for name in new if name not in buffers and not repeats(name)]:
        raise _other_names(others, known, given, _fix(others))
    return buffers


def check_not_renamed(known: Collection[str], given: Collection[str]) -> None:
    """Raises if a name is missing, and another is there that differs from it only by a prefix."""
    new, lacking = [name for name in given if name not in known], [name for name in known if name not in given]
    for longer, shorter, whose in ((new, set(lacking), "site's"), (lacking, set(new), "server's")):
        for name in map(str, longer if shorter else ()):
            if prefix := next((name[:at] for at in _after_dots(name) if name[at:] in shorter), None):
                raise _other_names(new, known, given, f"The {whose} names have the prefix {prefix!r}. {_fix(new)}")


def examples(names: Iterable[str]) -> str:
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
        "Start from the state_dict() of the model that the sites train. For a transformers folder, install "
        "transformers on the server and name that model in SafetensorsPersistor(model_class=...)"
    )


def _is_buffer(name: str, is_float: bool) -> bool:
    """Only the name can tell a module's statistic or constant from a parameter."""
    module, _, attribute = str(name).rpartition(".")
    is_parameter = "lora_" in module or any(word in attribute.lower() for word in _PARAMETERS)
    return not is_float or (bool(module) and not is_parameter)


def _after_dots(name: str) -> Iterable[int]:
    return (at + 1 for at, character in enumerate(name) if character == ".")
