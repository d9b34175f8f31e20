"""Gives a new Hugging Face Trainer a checkpoint from which it goes on as if it had made some steps."""

from __future__ import annotations

import math
import shutil
import warnings
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from ....errors import ConfigError


def write_checkpoint(trainer: Any, steps: int, total_steps: int) -> str:
    """Writes a checkpoint at `steps`, with no optimiser state, and returns its folder. Every rank must call this."""
    args = trainer.args
    folder = Path(args.output_dir, f"resumed-at-step-{steps}")
    trainer.save_model(str(folder), True)  # without True, the model would also be pushed to the Hub
    if args.should_save:
        callbacks = (*trainer.callback_handler.callbacks, trainer.control)
        stateful: Any = [each for each in callbacks if isinstance(each, ExportableState)]
        state = TrainerState(global_step=steps, max_steps=total_steps, stateful_callbacks=stateful)
        state.train_batch_size = args.train_batch_size
        for name in ("logging_steps", "eval_steps", "save_steps"):  # the Trainer takes these from a checkpoint
            if (every := getattr(args, name)) is not None:
                setattr(state, name, math.ceil(every * total_steps) if every < 1 else every)
        state.save_to_json(str(folder / "trainer_state.json"))
    trainer.accelerator.wait_for_everyone()
    trainer.add_callback(_FirstRound(folder, steps))
    return str(folder)


class _FirstRound(TrainerCallback):
    """Moves the schedule on once the Trainer has made it, and deletes the checkpoint after that round."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps = folder, steps

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        steps, self._steps = self._steps, 0
        if steps and (isinstance(lr_scheduler, ReduceLROnPlateau) or args.lr_scheduler_type == "greedy"):
            raise ConfigError(
                "the Trainer's learning rate follows its past metrics, which a resumed job does not have. Choose "
                "another lr_scheduler_type, or start a new job from the resume folder's model"
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _step in range(steps):
                lr_scheduler.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            shutil.rmtree(self._folder, ignore_errors=True)
