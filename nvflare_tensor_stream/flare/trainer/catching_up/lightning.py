"""Takes a new Lightning trainer through earlier rounds without training: only its counts, schedules and shuffles."""

from __future__ import annotations

import math
import warnings
from itertools import islice
from typing import Any, NoReturn

import torch
from nvflare.app_opt.lightning import api
from nvflare.app_opt.lightning.callbacks import RestoreState
from torch.utils.data import DataLoader, IterableDataset

from ....errors import ConfigError
from ...patches import schedules

_COUNTS = ("ready", "started", "processed", "completed")


def replay(module: Any, callback: Any, rounds: int, *, outlives_rounds: bool) -> None:
    """Moves a module's trainer on by `rounds` rounds. Call it as training starts.

    `outlives_rounds` says that the trainer is known not to be made anew in each round.
    """
    trainer = module.trainer
    keeper = next((each for each in trainer.callbacks if isinstance(each, RestoreState)), None)
    has_schedule = bool(keeper and trainer.lr_scheduler_configs)
    if not outlives_rounds:
        if has_schedule:
            _refuse(
                "was patched after its task came, and may be made anew in each round",
                "Patch it before the loop, or give patch restore_state=False",
            )
        return
    if not schedules.raises_limits(callback):
        _refuse("has its limits raised by the script", "Leave update_fit_loop at its default")
    steps_per_epoch = _ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    for _ in range(rounds):
        most_epochs = _left(trainer.max_epochs, trainer.current_epoch)
        steps = min(_left(trainer.max_steps, trainer.global_step), most_epochs * steps_per_epoch)
        if has_schedule or trainer.max_steps > 0:
            _check_is_predictable(module, steps)
        # An epoch that is cut short counts too, and the next round starts another.
        whole, rest = divmod(steps, steps_per_epoch) if math.isfinite(steps) else (most_epochs, 0)
        if keeper and has_schedule:
            _step_schedules(trainer, int(steps), int(whole), steps_per_epoch)
            keeper.on_fit_end(trainer, module)
        _shuffle(trainer, int(whole) + (rest > 0), int(whole))
        _count(module, trainer.current_epoch + int(whole) + (rest > 0), trainer.global_step + steps)
        schedules.raise_limits(api, callback, trainer)
        if keeper and has_schedule:  # each fit remakes the schedules, perhaps from the new limits, and restores them
            trainer.strategy.setup_optimizers(trainer)
            keeper.on_fit_start(trainer, module)
    _draw_seed(trainer.train_dataloader)


def _check_is_predictable(module: Any, round_steps: float) -> None:
    trainer = module.trainer
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        _refuse("has a learning rate that follows its past metrics", "Choose another scheduler")
    if not module.automatic_optimization or "deepspeed" in trainer.strategy.strategy_name:
        _refuse("does not make its own steps", "Use automatic optimisation, without DeepSpeed")
    if not math.isfinite(round_steps):
        _refuse("has data of unknown length", "Give it max_steps")


def _step_schedules(trainer: Any, steps: int, epochs: int, steps_per_epoch: float) -> None:
    """Steps each scheduler as often as the next round would, which makes `steps` and finishes `epochs`."""
    size, epoch = int(min(steps_per_epoch, steps)), trainer.current_epoch
    last_batches = (
        min((each % size + 1) * trainer.accumulate_grad_batches, trainer.num_training_batches) for each in range(steps)
    )
    turns = {"step": list(last_batches), "epoch": range(epoch + 1, epoch + epochs + 1)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for config in trainer.lr_scheduler_configs:
            for turn in turns[config.interval]:
                if turn % config.frequency == 0:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def _shuffle(trainer: Any, epochs: int, whole: int) -> None:
    """Draws the random numbers that a round's loader does, so that no order of the data is used twice."""
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    # A fit makes an iterator as it starts, and one for each epoch but the trainer's first. This fit has made one.
    at_the_start = 2 if trainer.current_epoch else 0
    for epoch in range(epochs):
        for _ in range(1 if epoch else at_the_start):
            _draw_seed(loader)
        order = iter(loader.sampler)
        for _ in islice(order, None if epoch < whole and trainer.num_training_batches == len(loader) else 1):
            pass


def _draw_seed(loader: Any) -> None:
    """Draws the random number that a loader draws for each new iterator."""
    if isinstance(loader, DataLoader):
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def _count(module: Any, epochs: int, steps: float) -> None:
    """Sets the trainer's counts of finished epochs and steps."""
    loop = module.trainer.fit_loop
    loop.epoch_progress.load_state_dict(dict.fromkeys(("total", "current"), dict.fromkeys(_COUNTS, epochs)))
    if module.automatic_optimization and math.isfinite(steps):
        made = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        made.ready = made.completed = int(steps)
        loop.epoch_loop.on_load_checkpoint({"_batches_that_stepped": int(steps)})  # loggers plot by this count


def _left(limit: int | None, done: int) -> float:
    return limit - done if limit and limit > 0 else math.inf


def _ceil(value: float) -> float:
    return math.ceil(value) if math.isfinite(value) else value


def _refuse(problem: str, advice: str) -> NoReturn:
    raise ConfigError(
        f"the Lightning trainer {problem}, so a resumed job cannot go on with its schedule. {advice}, or start a new "
        "job from the resume folder's model"
    )
