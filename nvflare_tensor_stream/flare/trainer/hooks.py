"""Connects `fit.FIT` to a trainer's process: to the Client API, to torch, and to NVFlare's two integrations.

Each hook waits until the trainer has imported what it hooks, so nothing heavy is imported here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from nvflare.app_common.abstract.fl_model import FLModel
from wrapt import register_post_import_hook

from ..patches import frameworks
from . import by_reference, catching_up, fit


@cache
def install(api: str) -> None:
    """Puts `fit.FIT` around the Client API. `api` is `frameworks.IN_PROCESS` or `frameworks.EXTERNAL`."""
    if frameworks.CLIENT_API.is_available(api):
        catching_up.install()
        _install_hooks()
        frameworks.surround(api, lambda task: fit.FIT.received(task), lambda result: fit.FIT.returned(result))


@cache
def _install_hooks() -> None:
    register_post_import_hook(_hook_torch, "torch")
    register_post_import_hook(_hook_hugging_face, frameworks.HF_API)
    register_post_import_hook(_hook_lightning, frameworks.LIGHTNING_API)


def _hook_torch(torch: Any) -> None:
    stock = torch.nn.Module.load_state_dict

    @wraps(stock)
    def load_state_dict(module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        fit.FIT.note_loading(module, state_dict)
        return stock(module, state_dict, *args, **kwargs)

    torch.nn.Module.load_state_dict = load_state_dict
    by_reference.install(torch.distributed, lambda: fit.FIT.task_params())


def _hook_hugging_face(api: Any) -> None:
    def load(model: Any, params: Mapping[str, Any], is_adapter: bool, stock: Callable[[Any], Any]) -> Any:
        """Loads a task, on every rank. NVFlare would refuse the tensors that go with an adapter but are not PEFT's."""
        from ...models.binding import AdaptedModel

        fit.FIT.meet(model)
        if not is_adapter:
            return stock(params)
        binding = AdaptedModel(model)
        others = (params.keys() & binding.state().keys()) - binding.saved_names()
        report = stock({name: value for name, value in params.items() if name not in others})
        binding.load_others({name: params[name] for name in others})
        return report

    if frameworks.HUGGING_FACE.is_available(None):
        frameworks.around_hugging_face_load(api, load)
        frameworks.before_hugging_face_training(api, _allow_replication)


def _allow_replication(trainer: Any) -> None:
    """Lets the Trainer wrap its model in DDP, although it has evaluated first, as NVFlare's loop does.

    accelerate marks an evaluated model as prepared and then never wraps it, so only rank 0's data would count.
    """
    if trainer.args.world_size > 1 and trainer.model_wrapped is trainer.model:
        vars(trainer.model).pop("_is_accelerate_prepared", None)


def _hook_lightning(api: Any) -> None:
    def fitted(module: Any, task: FLModel) -> FLModel:
        """Returns the task under the module's names. It runs on every rank, as a sharded `state_dict()` needs."""
        fit.FIT.meet(module)
        return fit.FIT.renamed(task, module.state_dict)

    if frameworks.LIGHTNING.is_available(api):
        frameworks.before_lightning_load(api, fitted)
