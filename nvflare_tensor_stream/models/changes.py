"""Finds the tensors that training has changed, without a copy of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint.traits import is_rounding_of, sampled
from ..tensors.facts import whole_hash
from ..tensors.spec import TensorBytes

_MOST_HASHED_VALUES = 1 << 16


class Fingerprint:
    """A tensor's values at one time: a sample of them, and with `whole` a hash of them all."""

    def __init__(self, tensor: Any, *, whole: bool) -> None:
        tensor = torch.as_tensor(tensor)
        self._sample, self._layout = sampled(tensor), (tensor.dtype, tensor.shape)
        self._hash = _hash(tensor) if whole else None

    def differs_from(self, tensor: Any) -> bool:
        """Tells whether a tensor has other values. A conversion to another dtype is no change."""
        tensor = torch.as_tensor(tensor)
        if self._hash and (tensor.dtype, tensor.shape) == self._layout:
            if _hash(tensor) == self._hash:
                return False
            # A different hash is a change, unless the sample shows that the tensor has been rounded.
            now = sampled(tensor)
            return now is None or torch.equal(now, self._sample) or not is_rounding_of(now, self._sample)
        if self._sample is None or (now := sampled(tensor)) is None:
            return tensor.shape != self._layout[1]
        if now.shape != self._sample.shape or torch.equal(now, self._sample):
            return now.shape != self._sample.shape
        # Merging an adapter into a frozen matrix and taking it out again leaves errors in the last digit.
        most = 4 * torch.finfo(tensor.dtype).eps * self._sample.norm()
        return not is_rounding_of(now, self._sample) and bool((now - self._sample).norm() > most)


def may_change_in_part(tensor: Any) -> bool:
    """Tells whether a sample could miss a change: training may change one row of a trained tensor or a small buffer."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_plain and (
        tensor.requires_grad or (type(tensor) is torch.Tensor and tensor.numel() <= _MOST_HASHED_VALUES)
    )


def fingerprints(tensors: Mapping[str, Any]) -> dict[str, Fingerprint]:
    return {name: Fingerprint(tensor, whole=may_change_in_part(tensor)) for name, tensor in tensors.items()}


def changed(before: Mapping[str, Fingerprint], tensors: Mapping[str, Any]) -> list[str]:
    return [name for name, known in before.items() if name in tensors and known.differs_from(tensors[name])]


def _hash(tensor: Any) -> bytes:
    source = TensorBytes("", tensor.detach())
    return whole_hash(source, source.spec.form)
