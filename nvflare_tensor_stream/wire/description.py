"""What the server tells a site about the job's model. A site's own model is built from it, or compared with it."""

from __future__ import annotations

from typing import Any

import msgspec


class ModelSource(msgspec.Struct, frozen=True):
    """Where a Hugging Face model's files come from."""

    name: str  # the model's name on the Hub, or the path of a folder
    commit: str | None = None
    subfolder: str | None = None
    in_job: str | None = None  # the model's path within the app's folder, if the job carries it


class Sample(msgspec.Struct, frozen=True, array_like=True):
    """A few values of a tensor, which `checkpoint.traits.sampled` has chosen."""

    shape: tuple[int, ...]
    values: bytes  # float32


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    """The model that the server will save. A job that starts from a plain file has only the last group of fields."""

    source: ModelSource | None = None  # the source of the model, or of an adapter's base
    model_class: str | None = None
    config: dict[str, Any] | None = None  # the config from transformers
    generation_config: dict[str, Any] | None = None
    ties: tuple[tuple[str, ...], ...] = ()  # the names of each tensor that the config ties, if the model travels whole
    adapter: dict[str, Any] | None = None  # PEFT's config
    # The extras are tensors that go with the adapter although PEFT would not save them, such as BatchNorm's statistics.
    extras: tuple[str, ...] = ()
    base: dict[str, Sample] = {}  # samples of the tensors of an adapter's base that do not travel

    inner_adapter: dict[str, Any] | None = None  # PEFT's config, if a module that travels whole has an adapter
    local: tuple[str, ...] = ()  # patterns of the tensors that stay at each site
    excluded: tuple[str, ...] = ()  # regular expressions for the tensors that the server would not average
    run: str | None = None  # an id that is the same in each job of a run that can resume
    is_checked: bool = False  # the server knows its model, so a site says whether its own was compared


class Findings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a site tells the server about its own model, with a result."""

    unchecked: str | None = None  # why the site's model could not be compared with the description
    local: tuple[str, ...] = ()  # the tensors that the site trains and keeps
    withheld: tuple[str, ...] = ()  # tensors that the site has trained, but its script has left out of this result
