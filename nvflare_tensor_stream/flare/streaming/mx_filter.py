"""The server's half of a job whose trainers pack their own updates with `mx.quantize` and `mx.to_params`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable

from ... import PACKAGE, mx
from ...errors import PayloadError
from ..patches.building import keep_out_of_custom


class MXUnpackFilter(DXOFilter):
    """A task result filter that restores packed tensors before aggregation, and leaves all others alone.

    A result with a malformed or non-finite packed tensor is rejected whole. Shapes are checked against the bytes
    received before anything is allocated, so a result grows at most eightfold.
    """

    __module__ = PACKAGE

    def __init__(self) -> None:
        super().__init__(supported_data_kinds=[DataKind.WEIGHTS, DataKind.WEIGHT_DIFF], data_kinds_to_filter=None)

    def add_to_fed_job(self, job: Any, ctx: Any, **kwargs: Any) -> None:
        job.check_kwargs(args_to_check=kwargs, args_expected={"filter_type": True, "tasks": False})
        job.add_filter(self, kwargs["filter_type"], kwargs.get("tasks"), ctx)
        keep_out_of_custom(job)

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> DXO | None:
        try:
            params = mx.from_params(dxo.data)
            # Both dicts have the same order, and a tensor goes back to the library that its bytes came in.
            for (name, value), sent in zip(params.items(), dxo.data.values(), strict=True):
                if isinstance(value, mx.MXTensor):
                    params[name] = _unpack(name, value, as_array=isinstance(sent, np.ndarray))
        except ValueError as error:
            peer = fl_ctx.get_peer_context()
            site = peer.get_identity_name(default="a site") if peer else "a site"
            raise PayloadError(f"rejected the result from {site}: {error}") from None
        if params.keys() == dxo.data.keys():
            return None
        dxo.data = params
        return dxo


def _unpack(name: str, packed: mx.MXTensor, as_array: bool) -> torch.Tensor | np.ndarray:
    # NumPy has no bfloat16.
    values = packed.dequantize(torch.float32 if as_array and packed.dtype == torch.bfloat16 else None)
    if values.numel() and not all(end.isfinite() for end in values.aminmax()):
        raise ValueError(f"tensor {name!r:.200} holds NaN or infinity; check that site's training")
    return values.numpy() if as_array else values
