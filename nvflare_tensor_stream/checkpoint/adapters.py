"""A new PEFT adapter on a model whose tensors are views of files, so that the base takes no memory."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..errors import ConfigError
from ..scratch.snapshots import Snapshot
from ..system.documents import read_object
from ..tensors.facts import Hash
from .contents import ADAPTER_CONFIG
from .names import examples
from .weights import Place

BASE = "base_model_name_or_path"
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# PEFT's other ways to start LoRA need data, or take a part out of the base, which does not travel.
_STARTS = (True, False, "gaussian", "orthogonal")
_SAMPLED_BYTES = 4096


def settings_of(lora: Any) -> dict[str, Any]:
    """Its arguments, for a job's config. Defaults are left out, since the server's PEFT may be an older one."""
    if find_spec("peft") is None:
        raise ConfigError("lora needs PEFT, also on the server: pip install 'nvflare-tensor-stream[lora]'")
    import peft

    if not isinstance(lora, Mapping | peft.PeftConfig):
        raise ConfigError(f"lora must be a PEFT config, or a dict such as {{'r': 8}}, not {lora!r:.200}")
    try:
        config = peft.get_peft_config({"peft_type": "LORA", **lora}) if isinstance(lora, Mapping) else lora
        given, usual = (json.loads(json.dumps(each.to_dict(), default=sorted)) for each in (config, type(config)()))
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"lora is not a PEFT config: {error}") from None
    if given.get("init_lora_weights", True) not in _STARTS:
        raise ConfigError(
            f"lora cannot start with init_lora_weights={given['init_lora_weights']!r}, which changes the base or needs "
            "data. Make that adapter yourself, and give its folder as the model"
        )
    changed = {name: value for name, value in given.items() if value != usual.get(name) and name != "inference_mode"}
    return {"peft_type": given["peft_type"], **changed}


def class_for(lora: Mapping[str, Any] | None) -> str | None:
    """The class that PEFT opens such an adapter with."""
    return _CLASSES.get(str(lora.get("task_type"))) if lora else None


def state_on(empty_model: Any, lora: Mapping[str, Any]) -> dict[str, Any]:
    """The adapter's tensors, without values. It raises if the adapter does not fit the model."""
    import peft

    with torch.device("meta"), _explaining(empty_model):
        return dict(peft.get_peft_model_state_dict(_adapted(empty_model, lora)))


def save_new(model: Any, lora: Mapping[str, Any], untrained: Iterable[str], folder: Path) -> None:
    """The same job must start from the same adapter each time, or it could not resume."""
    import peft

    with torch.random.fork_rng(devices=[]), _explaining(model):
        torch.default_generator.manual_seed(0)
        adapted = _adapted(model, lora)
        names = list(peft.get_peft_model_state_dict(adapted))
        adapted.save_pretrained(folder)
    if alone := [name for name in untrained if not any(each.endswith(f".{name}") for each in names)]:
        raise ConfigError(
            f"{examples(alone)} start untrained and are not in the adapter, so each site would have its own. "
            "Give lora a task_type, such as 'SEQ_CLS', or name them in its modules_to_save"
        )
    # Had PEFT known this name, it would have asked the Hub about it.
    config = {**read_object(folder / ADAPTER_CONFIG), BASE: lora[BASE]}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def identify(base: Mapping[str, Place], config: Mapping[str, Any]) -> str:
    """New adapters on two models of one architecture are equal, so a resume folder needs this to tell them apart."""
    identity = Hash(json.dumps([config.get(name) for name in ("lora_alpha", "use_rslora")]).encode())
    for file, offset, spec in (base[name] for name in sorted(base)):
        identity.update(Snapshot(file, offset, spec.nbytes).read(0, min(spec.nbytes, _SAMPLED_BYTES)).data)
    return identity.hexdigest()


def _adapted(model: Any, lora: Mapping[str, Any]) -> Any:
    import peft

    model.name_or_path = model.config.name_or_path = ""
    return peft.get_peft_model(model, peft.get_peft_config({**lora, BASE: None}))


@contextlib.contextmanager
def _explaining(model: Any) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself
            yield
    except OSError:
        raise
    except Exception as error:  # PEFT raises many types
        raise ConfigError(f"PEFT cannot put this adapter on {type(model).__name__}: {error}") from None
