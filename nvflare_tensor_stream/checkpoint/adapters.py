"""Makes and inspects PEFT adapters on a model whose tensors are views of files, so that the base takes no memory."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError
from ..scratch.snapshots import Snapshot
from ..system.documents import read_object
from ..tensors.facts import Hash
from ..wire.description import Sample
from .contents import ADAPTER_CONFIG, BASE
from .files import read_checkpoint
from .model_folder import Conversion
from .names import examples
from .traits import base_name, samples_of
from .weights import MappedWeights, Place

# PEFT puts this before the names of the base's tensors.
PREFIX = "base_model.model."
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# PEFT's other ways to start LoRA take a part out of the base, and the changed base does not travel.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_SAMPLED_BYTES = 4096


class Adapter(NamedTuple):
    """A new adapter."""

    tensors: dict[str, Any]
    config: dict[str, Any]
    extras: list[str]  # the names in `tensors` that PEFT would not save
    convert: Conversion | None  # turns `tensors` into the form that PEFT opens, if the two differ


def settings_of(lora: Any) -> dict[str, Any]:
    """Returns a PEFT config's arguments. Defaults are left out, since the server's PEFT may be an older one."""
    if find_spec("peft") is None:
        raise ConfigError("lora needs PEFT, also on the server: pip install 'nvflare-tensor-stream[lora]'")
    import peft

    if not isinstance(lora, Mapping | peft.PeftConfig):
        raise ConfigError(f"lora must be a PEFT config, or a dict such as {{'r': 8}}, not {lora!r:.200}")
    try:
        config = peft.get_peft_config({"peft_type": "LORA", **lora}) if isinstance(lora, Mapping) else lora
        given, usual = plain(config.to_dict()), plain(dict(_defaults(config)))
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"lora is not a PEFT config: {error}") from None
    if changes_base(given) or given.get("init_lora_weights") == "eva":
        raise ConfigError(
            f"lora cannot start with init_lora_weights={given['init_lora_weights']!r}, which changes the base or needs "
            "data. Make that adapter yourself, save it as a plain LoRA adapter, and give its folder as the model"
        )
    left_out = ("inference_mode", "peft_version", "auto_mapping")
    changed = {name: value for name, value in given.items() if value != usual.get(name) and name not in left_out}
    return {"peft_type": given["peft_type"], **changed}


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a PEFT config's dict as JSON would bring it back."""

    def convert(value: Any) -> Any:
        return vars(value) if dataclasses.is_dataclass(value) else sorted(value)

    return dict(json.loads(json.dumps(settings, default=convert)))


def changes_base(config: Mapping[str, Any]) -> bool:
    """Tells whether PEFT alters the base's weights as it adds this adapter."""
    return config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE


def class_for(config: Mapping[str, Any] | None) -> str | None:
    """Returns the name of the base's class that an adapter's config asks for, or None."""
    config = config or {}
    return _CLASSES.get(str(config.get("task_type"))) or (config.get("auto_mapping") or {}).get("base_model_class")


def state_on(empty_model: Any, lora: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the adapter's tensors without values, or None for a method that cannot be tried without the weights.

    It raises if the adapter does not fit the model.
    """
    import peft

    with torch.device("meta"), _explaining(empty_model), contextlib.suppress(RuntimeError):  # meta tensors raise it
        return dict(peft.get_peft_model_state_dict(_adapted(empty_model, lora)))
    return None


def make(model: Any, lora: Mapping[str, Any], untrained: Collection[str], folder: Path, *, resized: bool) -> Adapter:
    """Adds a new adapter to a model. The adapter is the same each time, or the job could not resume.

    `resized` says that the model's embedding has new rows, so the embedding has to go with the adapter.
    """
    import peft

    with torch.random.fork_rng(devices=[]), _explaining(model):
        torch.default_generator.manual_seed(0)
        adapted = _adapted(model, lora)
        adapted.save_pretrained(folder, save_embedding_layers=resized or "auto")
    tensors = dict(MappedWeights.of(read_checkpoint(folder, folder / "unused", as_numpy=False)))
    if alone := [name for name in untrained if not any(base_name(each).endswith(f".{name}") for each in tensors)]:
        raise ConfigError(
            f"{examples(alone)} start untrained and are not in the adapter, so each site would have its own. "
            "Give lora a task_type, such as 'SEQ_CLS', or name them in its modules_to_save"
        )
    # A site's PEFT may not save the embeddings, since it cannot tell that they were resized.
    extras = list(tensors.keys() - peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys())
    added, convert = statistics(adapted, tensors), None
    if encoder := prompt_encoder_state(adapted):
        tensors, added, convert = {}, added | encoder, partial(_prompts, adapted)
    return Adapter(tensors | added, read_object(folder / ADAPTER_CONFIG), sorted([*extras, *added]), convert)


def statistics(model: Any, saved: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Returns the running statistics of a model's norms, which change in training although the base is frozen.

    The statistics of a module that is `saved` whole with the adapter are left out.
    """
    state, saved = model.state_dict(), set(map(base_name, saved))
    norms = [path for path, module in model.named_modules() if getattr(module, "track_running_stats", False)]
    names = (f"{path}.{name}" for path in norms for name, _ in model.get_submodule(path).named_buffers())
    return {
        prefix + name: state[name]
        for name in names
        if name in state and ".modules_to_save." not in name and base_name(prefix + name) not in saved
    }


def prompt_encoder_state(adapted: Any) -> dict[str, Any]:
    """Returns the tensors of a network that makes the prompts, as in P-tuning. PEFT saves only the prompts."""
    encoders = getattr(adapted, "prompt_encoder", None)
    state = encoders.state_dict(prefix="prompt_encoder.") if encoders else {}
    return dict(state) if len(state) > 1 else {}


def sample_base(state: Mapping[str, Any], untrained: Collection[str], travelling: Collection[str]) -> dict[str, Sample]:
    """Returns a sample of each of the base's tensors that a site has to load for itself."""
    sent = {base_name(name).removeprefix(PREFIX) for name in travelling}
    shared = {state[name].data_ptr() for name in {*sent, *untrained} if torch.is_tensor(state.get(name))}
    return samples_of({name: it for name, it in state.items() if torch.is_tensor(it) and it.data_ptr() not in shared})


def identify(base: Mapping[str, Place], config: Mapping[str, Any]) -> str:
    """Returns a hash of a sample of the base and of the adapter's scaling.

    A resume folder tells new adapters apart by this hash, since all adapters on one architecture start equal.
    """
    identity = Hash(json.dumps([config.get(name) for name in ("lora_alpha", "use_rslora")]).encode())
    for file, offset, spec in (base[name] for name in sorted(base)):
        identity.update(Snapshot(file, offset, spec.nbytes).read(0, min(spec.nbytes, _SAMPLED_BYTES)).data)
    return identity.hexdigest()


def _prompts(adapted: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors with the prompts that their encoder makes, in place of the encoder's own."""
    import peft

    adapted.eval().load_state_dict(tensors, strict=False)
    with torch.no_grad():
        made = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return made | {name: tensor for name, tensor in tensors.items() if not name.startswith("prompt_encoder.")}


def _defaults(config: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(config):
        if field.default_factory is not dataclasses.MISSING:
            yield field.name, field.default_factory()
        elif field.default is not dataclasses.MISSING:
            yield field.name, field.default


def _adapted(model: Any, lora: Mapping[str, Any]) -> Any:
    import peft

    model.name_or_path = model.config.name_or_path = ""  # PEFT would ask the Hub about a name
    return peft.get_peft_model(model, config_of({**lora, BASE: None}, trust_remote_code=False))


def config_of(settings: Mapping[str, Any], *, trust_remote_code: bool) -> Any:
    """Returns PEFT's config for training. Only the caller can allow a prompt's tokenizer to run code."""
    import peft

    settings = {name: value for name, value in settings.items() if name != "peft_version"} | {"inference_mode": False}
    if settings.get("tokenizer_kwargs"):
        settings["tokenizer_kwargs"] = {**settings["tokenizer_kwargs"], "trust_remote_code": trust_remote_code}
    # `from_peft_type` passes over the settings of a later release of PEFT.
    return getattr(peft.PeftConfig, "from_peft_type", lambda **fields: peft.get_peft_config(fields))(**settings)


@contextlib.contextmanager
def _explaining(model: Any) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects this setting by itself
            yield
    except OSError:
        raise
    except Exception as error:  # PEFT raises many types
        raise ConfigError(f"PEFT cannot put this adapter on {type(model).__name__}: {error}") from None
