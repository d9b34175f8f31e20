"""Swaps a Shareable's content for a manifest, and back.

An envelope is not a DXO, so a site without a receiver fails instead of training on an empty model. Only the
Shareable's own entries are replaced: what they refer to may be shared with other clients, and is never changed.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.apis.shareable import ReservedHeaderKey, Shareable

# This key names the envelope's one entry, the header that the server adds to a task, and the client's greeting.
KEY = "nvflare_tensor_stream"
FAILURE_KEY = "nvflare_tensor_stream_failure"
# This flag is set beside `FAILURE_KEY` if the task would fail in the same way in every submission of the job.
LASTING_KEY = "nvflare_tensor_stream_lasting"
# This key names what a site's job process and its trainer say to each other, and the figures that the server gets.
HANDOVER = "nvflare_tensor_stream_handover"
# If a task's model is an adapter, the task's meta has its PEFT config under this key.
ADAPTER_KEY = "adapter_config"
# This key names what a site tells the server about its model, and what it and its trainer tell each other in a meta.
MODEL_KEY = "nvflare_tensor_stream_model"
# A site's request for a task has, under this key, the digest of the model's description that the site holds.
DESCRIBED_KEY = "nvflare_tensor_stream_described"
# In a resumed job, the meta of a trainer's first task says under this key how many rounds its site trained before.
TRAINED_KEY = "nvflare_tensor_stream_trained"


def content_of(shareable: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in shareable.items() if key != ReservedHeaderKey.HEADERS}


def replace_content(shareable: Shareable, content: dict[Any, Any]) -> None:
    for key in content_of(shareable):
        del shareable[key]
    shareable.update(content_of(content))


def add_to_meta(task: Shareable, facts: Mapping[str, Any]) -> None:
    """Adds to the meta of a task's DXO. The sites of a broadcast share one DXO, so it is replaced and not changed."""
    if isinstance(dxo := task.get("DXO"), dict):
        task["DXO"] = {**dxo, "meta": {**(dxo.get("meta") or {}), **copy.deepcopy(facts)}}


def model_kind(shareable: Shareable) -> str | None:
    """Returns WEIGHTS or WEIGHT_DIFF, or None for any other kind and for values that a filter encoded or encrypted."""
    try:
        dxo = from_shareable(shareable)
    except ValueError:
        return None
    if dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF) or dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM):
        return None
    return str(DataKind(dxo.data_kind).value)
