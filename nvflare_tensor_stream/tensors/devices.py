"""Copies from a tensor on any device to this process's memory."""

from __future__ import annotations

import threading
from functools import cache
from typing import TYPE_CHECKING

from ..codecs.base import Bytes

if TYPE_CHECKING:
    import torch

MOST_COPIED_BYTES = 16 << 20
_copying = threading.Lock()


def wait_for(tensor: torch.Tensor) -> None:
    """Waits for all the work on a CUDA tensor's device, since nothing says which stream made the tensor."""
    if tensor.is_cuda:
        import torch

        torch.cuda.synchronize(tensor.device)


def copy_to_host(block: torch.Tensor, out: Bytes) -> None:
    """Copies a block's bytes into `out`, which must have the block's size, of at most `MOST_COPIED_BYTES`."""
    import torch

    target = torch.from_numpy(out)
    if not block.is_cuda:
        target.view(block.dtype).view(block.shape).copy_(block)
        return
    with _copying, torch.inference_mode():
        pinned = _pinned()[: len(out)]
        pinned.view(block.dtype).view(block.shape).copy_(block)
        target.copy_(pinned)


@cache
def _pinned() -> torch.Tensor:
    import torch

    return torch.empty(MOST_COPIED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
