"""Fits a trainer's model to the server's before it trains. This runs beside the trainer, and imports nothing heavy.

Only under NVFlare's own integrations is it known which model a task is loaded into. Any other trainer may ignore names
that it does not know, and renaming its result would then hide that it never loaded the global model.
"""

from __future__ import annotations

import copy
import gc
import logging
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from nvflare.app_common.abstract.fl_model import FLModel

from ... import PACKAGE
from ...checkpoint.ties import left_out, ties_of
from ...errors import ConfigError
from ...tensors.prefixes import Renaming, renaming
from ..messages.envelope import ADAPTER_KEY
from ..patches import frameworks
from . import catching_up

T = TypeVar("T")
log = logging.getLogger(PACKAGE)

_SAME = Renaming("", "")
# What sets the factor on a LoRA adapter's product, with PEFT's defaults. No name or shape shows it.
_SCALE = {"lora_alpha": 8, "use_rslora": False, "alpha_pattern": {}}


def install(api: str) -> None:
    """`api` is `frameworks.IN_PROCESS` or `frameworks.EXTERNAL`."""
    if frameworks.CLIENT_API.is_available(api):
        catching_up.install()
        fit = TrainerFit()
        frameworks.surround(api, fit.received, fit.returned)


class TrainerFit:
    def __init__(self) -> None:
        self._renaming = _SAME
        self._ties: dict[str, str] = {}  # each tied name that the server lacks, and one that it has of that tensor
        self._settled_names: set[Any] = set()  # the server's, for which those were worked out
        self._adapter: Mapping[str, Any] | None = None  # the server's config, while no config here has been seen
        self._adapter_is_settled = False

    def received(self, task: FLModel) -> FLModel:
        catching_up.note_received(task)
        self._adapter = (task.meta or {}).get(ADAPTER_KEY)
        self._check_adapter()
        names = task.params.keys() if isinstance(task.params, dict) else None
        if names and names != self._settled_names and (own := _own_state()):
            self._settled_names, self._renaming = set(names), (found := renaming(names, own)) or _SAME
            # The Trainer submits its model for evaluation from a file, which has a tied tensor only once.
            self._ties = dict(left_out(ties_of(own), set(map(self._renaming.apply, names))))
            if found:
                whose = "trainer" if found.to else "server"
                log.info(f"the {whose}'s names have the prefix {found.to or found.of!r}, so tensors are renamed to fit")
        if not names or (self._renaming == _SAME and not self._ties):
            return task
        params = {self._renaming.apply(name): value for name, value in task.params.items()}
        return _with_params(task, params | {name: params[given] for name, given in self._ties.items()})

    def returned(self, result: FLModel) -> FLModel:
        self._check_adapter()
        self._adapter_is_settled = self._adapter_is_settled or self._adapter is not None
        if not isinstance(result.params, dict) or (self._renaming == _SAME and not self._ties):
            return result
        back, params = self._renaming.back(), result.params
        return _with_params(result, {back.apply(name): params[name] for name in params if name not in self._ties})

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


def _own_state() -> Mapping[str, Any]:
    """Empty until a patched trainer has its model."""
    patchable = "nvflare.app_opt.hf.api" in sys.modules and frameworks.HUGGING_FACE.is_available(None)
    if patchable and (state := frameworks.hugging_face_state()):
        return state
    if lightning := sys.modules.get("nvflare.app_opt.lightning.api"):
        for trainer in _instances(lightning.pl.Trainer):
            patched = any(isinstance(callback, lightning.FLCallback) for callback in trainer.callbacks)
            if patched and trainer.lightning_module is not None:
                return dict(trainer.lightning_module.state_dict())
    return {}


def _with_params(model: FLModel, params: dict[Any, Any]) -> FLModel:
    """NVFlare keeps the model that it received, and takes a difference from it."""
    changed = copy.copy(model)
    changed.params = params
    return changed


def _instances(kind: type[T]) -> list[T]:
    """An object refers to its class."""
    return [each for each in gc.get_referrers(kind, *kind.__subclasses__()) if issubclass(type(each), kind)]
