"""Reads and sets the progress that NVFlare's Hugging Face and Lightning integrations keep between rounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvflare.app_common.executors.client_api_executor import ClientAPIExecutor

from .feature import Feature, Part

HUGGING_FACE, LIGHTNING = Feature("resuming a Hugging Face Trainer"), Feature("resuming a Lightning trainer")
_LAUNCHING = Feature("resuming a trainer")
_OF_A_STATE, _OF_A_CALLBACK = Feature(HUGGING_FACE.name), Feature(LIGHTNING.name)

_MODULE = Part("integration", lambda api: [api])
_OBJECT = Part("integration's state", lambda state: [state])


@_LAUNCHING.uses(Part("Client API executor", lambda executor: [executor]), "_launch_once")
def keeps_its_trainer(executor: Any) -> bool:
    """Tells whether one trainer runs all of a job's rounds."""
    if not isinstance(executor, ClientAPIExecutor):
        return True
    _LAUNCHING.require(executor)
    return bool(executor._launch_once)


@HUGGING_FACE.uses(_MODULE, "_HFTaskState._prepare_train_call")
def before_training(api: Any, catch_up: Callable[[Any], None]) -> None:
    """Has `catch_up` called with the integration's state, on every rank, unless the script names a checkpoint."""
    stock = api._HFTaskState._prepare_train_call

    def prepare(state: Any, args: Any, kwargs: Any) -> None:
        if not (args or kwargs.get("resume_from_checkpoint")):
            catch_up(state)
        stock(state, args, kwargs)

    api._HFTaskState._prepare_train_call = prepare


@_OF_A_STATE.uses(_OBJECT, "fl_model", "restore_state", "last_completed_global_step", "trainer")
def fresh_task(state: Any) -> tuple[Any, Any]:
    """Returns the Trainer and its task, or None for the task if the Trainer has trained or restarts in each round."""
    _OF_A_STATE.require(state)
    return state.trainer, state.fl_model if state.restore_state and not state.last_completed_global_step else None


@_OF_A_STATE.uses(_OBJECT, "_capture_budget_if_needed", "per_round_budget_steps")
def steps_per_round(state: Any) -> int:
    state._capture_budget_if_needed()
    return int(state.per_round_budget_steps)


@_OF_A_STATE.uses(_OBJECT, "last_checkpoint_path", "last_completed_global_step")
def go_on_from(state: Any, checkpoint: str, steps: int) -> None:
    state.last_checkpoint_path, state.last_completed_global_step = checkpoint, steps


@LIGHTNING.uses(_MODULE, "FLCallback._update_model", "FLCallback.__init__")
def around_lightning(api: Any, patched: Callable[[], None], catch_up: Callable[[Any, Any, Any], None]) -> None:
    """Has `patched` called for each patched trainer, and `catch_up(callback, module, task)` once a task is loaded."""
    make, load = api.FLCallback.__init__, api.FLCallback._update_model

    def make_and_tell(callback: Any, *args: Any, **kwargs: Any) -> None:
        make(callback, *args, **kwargs)
        patched()

    def load_and_catch_up(callback: Any, module: Any, task: Any) -> None:
        load(callback, module, task)
        catch_up(callback, module, task)

    api.FLCallback.__init__, api.FLCallback._update_model = make_and_tell, load_and_catch_up


@_OF_A_CALLBACK.uses(_OBJECT, "_update_fit_loop")
def raises_limits(callback: Any) -> bool:
    """Tells whether the callback raises the trainer's `max_epochs` and `max_steps` after each round."""
    _OF_A_CALLBACK.require(callback)
    return bool(callback._update_fit_loop)


@_OF_A_CALLBACK.uses(_OBJECT, "metrics", "reset_state")
@LIGHTNING.uses(_MODULE, "clear")
def raise_limits(api: Any, callback: Any, trainer: Any) -> None:
    """Has the callback raise the trainer's limits now, without forgetting the task that is under way."""
    kept, api.clear = (api.clear, callback.metrics), lambda: None
    try:
        callback.reset_state(trainer)
    finally:
        api.clear, callback.metrics = kept
