"""Swaps a Shareable's content for a manifest, and back.

An envelope is not a DXO, so a site without a receiver fails instead of training on an empty model. Only the
Shareable's own entries are replaced: what they refer to may be shared with other clients, and is never changed.
"""

from __future__ import annotations

from typing import Any

from nvflare.apis.dxo import DataKind, MetaKey
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.security.logging import is_secure

from ...errors import TensorStreamError
from ...utils import get_dxo_from_ctx

# The name of the envelope's one entry, of the header that the server adds to a task, and of the client's greeting.
KEY = "nvflare_tensor_stream"
FAILURE_KEY = "nvflare_tensor_stream_failure"


def content_of(shareable: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in shareable.items() if key != ReservedHeaderKey.HEADERS}


def replace_content(shareable: Shareable, content: dict[Any, Any]) -> None:
    for key in content_of(shareable):
        del shareable[key]
    shareable.update(content_of(content))


def model_kind(fl_ctx: FLContext, ctx_prop_key: str) -> str | None:
    """WEIGHTS or WEIGHT_DIFF. None for anything else, and for values that a filter has encoded or encrypted."""
    try:
        dxo = get_dxo_from_ctx(fl_ctx, ctx_prop_key, [fl_ctx.get_prop(FLContextKey.TASK_NAME)])
    except ValueError:
        return None
    return None if dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM) else str(DataKind(dxo.data_kind).value)


def explain(error: Exception) -> str:
    """With NVFlare's secure logging, only the type: the text may hold a name, a path or a value of this site's."""
    if is_secure():
        return type(error).__name__
    return str(error) if isinstance(error, TensorStreamError) else f"{type(error).__name__}: {error}"
