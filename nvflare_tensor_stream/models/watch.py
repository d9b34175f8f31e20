"""Holds a trainer's model to one rule: what changes in training is in the result, or is local, or stops the job."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..checkpoint.names import examples
from ..checkpoint.ties import left_out, ties_of
from ..errors import ConfigError
from ..tensors.spec import is_tensor
from .binding import AdaptedModel, Binding, IsLocal
from .changes import Fingerprint, changed, fingerprints, may_change_in_part


class ModelWatch:
    """Watches what training changes in one model during one task.

    `names` are the names of the task's tensors, and `extras` those among them that PEFT would not save.
    """

    def __init__(self, binding: Binding, names: Collection[str], extras: Collection[str], is_local: IsLocal) -> None:
        self.binding, self._names, self._extras, self._is_local = binding, set(names), set(extras), is_local
        self._before = fingerprints(self._unsent())

    def check_base(self) -> None:
        """Raises if training has changed what an adapter's result cannot carry."""
        if names := changed(self._before, self._unsent()):
            raise ConfigError(
                f"training changed {examples(names)}, which the adapter does not have, so the saved model would not "
                "be the trained one. Freeze them, add their modules to modules_to_save, or name them in local="
            )

    def completed(self, result: Mapping[str, Any], task: Mapping[str, Any], *, is_difference: bool) -> dict[str, Any]:
        """Returns a result with the extras that it lacks, and with the local tensors for the site to keep."""
        is_adapter = isinstance(self.binding, AdaptedModel)
        if not (is_adapter or any(map(self._is_local, self._names - result.keys()))):
            return dict(result)
        state = self.binding.state()
        if is_adapter:  # PEFT saves the prompts that a network has made, and the job exchanges that network
            result = {name: it for name, it in result.items() if name in task or name != "prompt_embeddings"}
        lacking = (name for name in state if name not in result and (name in self._extras or self._is_local(name)))
        added = {name: state[name].detach().cpu() for name in lacking if torch.is_tensor(state[name])}
        if is_difference:
            added = {name: it - torch.as_tensor(task[name]) for name, it in added.items() if name in task}
        return {**result, **added}

    def withheld(self, result: Collection[str], task: Mapping[str, Any]) -> list[str]:
        """Returns the task's tensors whose values differ in the model, and that the script left out of its result."""
        lacking = [name for name in task if name not in result and is_tensor(task[name])]
        if not lacking or any(name not in task and not self._is_local(name) for name in result):
            return []  # a result under other names may hold the lacking tensors in any form
        state = self.binding.state()
        tied = dict(left_out(ties_of(state), result))
        own = {name: state[name] for name in lacking if name in state and name not in tied}
        return changed({name: Fingerprint(task[name], whole=may_change_in_part(it)) for name, it in own.items()}, own)

    def is_trained(self, task: Mapping[str, Any]) -> bool:
        """Tells whether the model has moved away from the task."""
        known = {name: Fingerprint(value, whole=False) for name, value in task.items() if is_tensor(value)}
        return bool(changed(known, self.binding.state()))

    def _unsent(self) -> dict[str, Any]:
        if not isinstance(self.binding, AdaptedModel):
            return {}
        return self.binding.unsent(lambda name: name in self._names or self._is_local(name))
