"""What a job asks of its checkpoint, gathered from the several arguments in which it can be said."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..options import DTYPES
from .contents import BASE

# These arguments of `from_pretrained` are not settings of a config. Each maps to its field of `StartRequest`.
_MOVED = {"revision": "revision", "subfolder": "subfolder", "dtype": "dtype", "torch_dtype": "dtype"}


class StartRequest(NamedTuple):
    """The arguments of `SafetensorsPersistor` that choose and change the first model."""

    revision: str | None = None
    subfolder: str | None = None
    model_class: str | None = None
    model_args: Mapping[str, Any] | None = None
    dtype: str | None = None
    lora: Mapping[str, Any] | None = None  # the adapter's settings, from `adapters.settings_of`

    @classmethod
    def of(cls, checkpoint: str, **given: Any) -> StartRequest:
        """Checks the arguments, and takes a revision, a subfolder or a dtype from `model_args` or `lora`."""
        model_args, lora = given["model_args"], given["lora"]
        if not isinstance(model_args, Mapping | None):
            raise ConfigError(f"model_args must be a dict such as {{'num_labels': 3}}, not {model_args!r}")
        moved = [(_MOVED[name], value) for name, value in (model_args or {}).items() if name in _MOVED]
        model_args = {name: value for name, value in (model_args or {}).items() if name not in _MOVED}
        if lora is not None:
            lora, chosen = _split_lora(lora, checkpoint)
            moved += chosen
        fields = {name: _text(name, given[name]) for name in ("revision", "subfolder", "dtype")}
        for name, value in ((name, _text(name, value)) for name, value in moved if value not in (None, "", "auto")):
            if fields[name] not in (None, value):
                raise ConfigError(f"{name} is given twice, as {fields[name]!r} and as {value!r}; give it once")
            fields[name] = value
        model_class = None if given["model_class"] is None else _class_name(given["model_class"])
        return cls(**fields, model_class=model_class, model_args=model_args or None, lora=lora)


def _split_lora(lora: Any, checkpoint: str) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """Returns the adapter's settings, and the base's revision and subfolder. Another base's revision is ignored."""
    from .adapters import settings_of

    subfolder = lora.get("subfolder") if isinstance(lora, Mapping) else None
    settings = settings_of({k: v for k, v in lora.items() if k != "subfolder"} if isinstance(lora, Mapping) else lora)
    base, revision = settings.pop(BASE, None), settings.pop("revision", None)
    if base and PurePath(base).is_absolute() and PurePath(base).name == checkpoint:
        settings[BASE] = base  # the job carries its checkpoint, which was copied from this path
    return settings, [("revision", revision if base in (None, checkpoint) else None), ("subfolder", subfolder)]


def _text(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if name == "dtype":
        if (dtype := str(value).removeprefix("torch.")) not in DTYPES:
            raise ConfigError(f"dtype must be one of {', '.join(DTYPES)}, not {value!r}")
        return dtype
    if not isinstance(value, str | PurePath) or not str(value):
        raise ConfigError(f"{name} must be a name, not {value!r}")
    if name == "subfolder" and (PurePath(value).is_absolute() or ".." in PurePath(value).parts):
        raise ConfigError(f"subfolder must be a folder inside the model's, not {value!r}")
    return PurePath(value).as_posix() if name == "subfolder" else str(value)


def _class_name(given: Any) -> str:
    path = f"{given.__module__}.{given.__name__}" if isinstance(given, type) else given
    if not isinstance(path, str) or not path or ("." in path and not path.startswith("transformers.")):
        raise ConfigError(
            f"model_class must be one of transformers' models, such as 'BertForSequenceClassification', not {given!r}. "
            "For a model of your own, give the module itself as the model"
        )
    return path.rpartition(".")[2]
