"""What a site's script calls to train the job's model. It is a thin layer on NVFlare's Client API.

model = client.load_model()  # or build your own
while task := client.receive(model):
    loss = train(model)
    client.send(model, num_examples=len(data), metrics={"loss": loss})

Under torchrun, every rank makes these calls. The model may then be replicated or sharded.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .flare.trainer.session import Task, TrainerSession

__all__ = ["Task", "load_model", "load_processor", "receive", "send", "site_name"]

_session = TrainerSession()


def load_model(folder: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """Returns the job's Hugging Face model as the server will save it: its class, settings, weights and adapter.

    It waits for the first task, which `receive` or NVFlare's `patch` then still gets.

    Args:
        folder: This site's own copy of an adapter's base. By default it is loaded from where the job says.
        options: The site's own arguments for `from_pretrained`, such as `dtype`, `device_map` or
            `quantization_config`. No code from the Hub is run without `trust_remote_code=True`. With
            `device_map="meta"` the model has no values until `receive`, so that it can be sharded first.
    """
    return _session.load_model(os.fspath(folder) if folder else None, options)


def load_processor(folder: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """Returns the tokenizer of the job's Hugging Face model, or its processor of images or sound.

    Args:
        folder: This site's own copy of the model's files. By default they are loaded from where the job says.
        options: Arguments for `AutoProcessor.from_pretrained`.
    """
    return _session.load_processor(os.fspath(folder) if folder else None, options)


def receive(model: Any, local: Sequence[str] = ()) -> Task | None:
    """Waits for the next task, loads it into the model, and returns it. Returns None once the job has ended.

    It raises unless the model is the job's. A request for the site's trained model is answered without returning.

    Args:
        model: A `torch.nn.Module`, which may be compiled or wrapped.
        local: Patterns of tensors that never leave this site, beside those that the job names.
    """
    return _session.receive(model, local)


def send(model: Any, num_examples: float, metrics: Mapping[str, Any] | None = None) -> None:
    """Answers the current task: with the trained tensors and the metrics, or for an evaluation with the metrics alone.

    Args:
        model: The model that was given to `receive`.
        num_examples: How much data this site has. It is the result's weight in the average. Under torchrun, rank
            0's number and metrics are sent.
        metrics: Numbers by name. The server takes them to be of the model that was received, and chooses the best
            model by them.
    """
    _session.send(model, num_examples, metrics)


def site_name() -> str:
    """Returns this site's name."""
    return _session.site_name()
