"""Fits a trainer's model to the server's before it trains. This runs beside the trainer, and imports nothing heavy.

Only under NVFlare's own integrations is it known which model a task is loaded into. Any other trainer may ignore names
that it does not know, and renaming its result would then hide that it never loaded the global model.
"""

from __future__ import annotations

import copy
import gc
import logging
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from nvflare.app_common.abstract.fl_model import FLModel

from ... import PACKAGE
from ...errors import ConfigError
from ...tensors.prefixes import Renaming, renaming
from ..patches import frameworks
from .envelope import ADAPTER_KEY

T = TypeVar("T")
log = logging.getLogger(PACKAGE)

# What sets the factor on a LoRA adapter's product, with PEFT's defaults. No name or shape shows it.
_SCALE = {"lora_alpha": 8, "use_rslora": False, "alpha_pattern": {}}


def install(api: str) -> None:
    """`api` is `frameworks.IN_PROCESS` or `frameworks.EXTERNAL`."""
    if frameworks.CLIENT_API.is_available(api):
        fit = TrainerFit()
        frameworks.surround(api, fit.received, fit.returned)


class TrainerFit:
    def __init__(self) -> None:
        self._renaming: Renaming | None = None
        self._settled_names: set[Any] = set()  # the server's, for which that was worked out
        self._adapter: Mapping[str, Any] | None = None  # the server's config, while no config here has been seen
        self._adapter_is_settled = False

    def received(self, task: FLModel) -> FLModel:
        self._adapter = (task.meta or {}).get(ADAPTER_KEY)
        self._check_adapter()
        names = task.params.keys() if isinstance(task.params, dict) else None
        if names and names != self._settled_names and (own := _own_names()):
            self._settled_names, self._renaming = set(names), renaming(names, own)
            if found := self._renaming:
                whose = "trainer" if found.to else "server"
                log.info(f"the {whose}'s names have the prefix {found.to or found.of!r}, so tensors are renamed to fit")
        return _renamed(task, self._renaming)

    def returned(self, result: FLModel) -> FLModel:
        self._check_adapter()
        self._adapter_is_settled = self._adapter_is_settled or self._adapter is not None
        return _renamed(result, self._renaming and self._renaming.back())

    def _check_adapter(self) -> None:
        """With another scale the sites would train well, and the saved adapter would be wrong."""
        theirs, peft = self._adapter, sys.modules.get("peft")
        if self._adapter_is_settled or not (peft and theirs and theirs.get("peft_type") == "LORA"):
            return
        wanted = {name: theirs.get(name, usual) for name, usual in _SCALE.items()}
        alike = (config for config in _instances(peft.LoraConfig) if config.r == theirs.get("r"))
        own = [{name: getattr(config, name) for name in _SCALE} for config in alike]
        if own and wanted not in own:
            name = next(name for name in _SCALE if own[0][name] != wanted[name])
            raise ConfigError(
                f"the trainer's LoRA config has {name}={own[0][name]!r}, and the server's adapter has "
                f"{name}={wanted[name]!r}. Give both the same"
            )
        self._adapter_is_settled = bool(own)


def _own_names() -> Collection[str]:
    """Empty until a patched trainer has its model."""
    patchable = "nvflare.app_opt.hf.api" in sys.modules and frameworks.HUGGING_FACE.is_available(None)
    if patchable and (names := frameworks.hugging_face_names()):
        return names
    if lightning := sys.modules.get("nvflare.app_opt.lightning.api"):
        for trainer in _instances(lightning.pl.Trainer):
            patched = any(isinstance(callback, lightning.FLCallback) for callback in trainer.callbacks)
            if patched and trainer.lightning_module is not None:
                return list(trainer.lightning_module.state_dict())
    return ()


def _renamed(model: FLModel, change: Renaming | None) -> FLModel:
    if not (change and isinstance(model.params, dict)):
        return model
    renamed = copy.copy(model)
    renamed.params = {change.apply(name): value for name, value in model.params.items()}
    return renamed


def _instances(kind: type[T]) -> list[T]:
    """An object refers to its class."""
    return [each for each in gc.get_referrers(kind, *kind.__subclasses__()) if issubclass(type(each), kind)]
