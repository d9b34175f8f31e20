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

# The name of the envelope's one entry, of the header that the server adds to a task, and of the client's greeting.
KEY = "nvflare_tensor_stream"
FAILURE_KEY = "nvflare_tensor_stream_failure"
# Set beside it if the task would fail in the same way in every submission of the job.
LASTING_KEY = "nvflare_tensor_stream_lasting"
# The same for what a site's job process and its trainer say to each other, and for what the server is told of that.
HANDOVER = "nvflare_tensor_stream_handover"
# In the meta of a task whose model is an adapter: its PEFT config.
ADAPTER_KEY = "adapter_config"
# Of all that is said about the model: the server's description, a site's findings, and the same in a trainer's meta.
MODEL_KEY = "nvflare_tensor_stream_model"
# Sent with a site's request for a task: the digest of the description that it has.
DESCRIBED_KEY = "nvflare_tensor_stream_described"
# In the meta of a trainer's first task in a resumed job: how many rounds its site had trained in the earlier jobs.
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
    """WEIGHTS or WEIGHT_DIFF. None for anything else, and for values that a filter has encoded or encrypted."""
    try:
        dxo = from_shareable(shareable)
    except ValueError:
        return None
    if dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF) or dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM):
        return None
    return str(DataKind(dxo.data_kind).value)
