"""What rounding the mean to bf16 or fp16 loses, kept for the next round.

A step of 1e-4 does not move a bf16 weight of 0.2. The remainder is a share of its weight, in 16 bits, so the two have
about the precision of fp32. As a share it leaves a zero at zero, and does no harm to a model that a workflow replaces.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..checkpoint.files import ModelFile
from ..checkpoint.weights import MappedWeights
from ..codecs.base import Bytes, Values
from ..scratch.folder import Folder
from ..tensors.spec import NUMPY, Spec
from . import arithmetic

# A remainder is counted in these units. Half a unit in a weight's last place is at most 2**14 of them.
_UNITS = {"bfloat16": 2.0**-22, "float16": 2.0**-25}
_MOST_UNITS = 2**15 - 1


class Rounding:
    """Rounds one round's new model to its dtypes. The remainders go to a new file, so the `old` ones stay whole."""

    def __init__(
        self,
        old: Mapping[str, Any],
        model: Mapping[str, Spec],
        changed: set[str],
        folder: Folder,
        metadata: Mapping[str, str] | None,
    ) -> None:
        narrow = {name: spec for name, spec in model.items() if spec.dtype in _UNITS}
        self._old = {name: old[name] for name in narrow if name in old and old[name].shape == narrow[name].shape}
        self._specs = {name: spec for name, spec in narrow.items() if name in changed or name in self._old}
        specs = {name: Spec(name, "int16", spec.shape, NUMPY) for name, spec in self._specs.items()}
        self._file = ModelFile(folder, specs, metadata) if specs else None

    def rounded(self, name: str, first: int, spec: Spec, values: Values) -> Bytes:
        """Returns a piece of the new model in its dtype, and records what the rounding lost. Overwrites `values`."""
        if name not in self._specs:
            return arithmetic.rounded(spec, values)
        unit, exact = _UNITS[spec.dtype], torch.from_numpy(values)
        if name in self._old:
            carried = torch.from_numpy(self._read(name, first, len(values))).float()
            exact.add_(carried.mul_(unit).mul_(exact).nan_to_num_(0, 0, 0))
        new = exact.to(getattr(torch, spec.dtype))
        kept = new.float()
        lost = exact.sub_(kept).div_(kept).div_(unit).nan_to_num_(0, 0, 0).clamp_(-_MOST_UNITS, _MOST_UNITS)
        self._write(name, first, lost.to(torch.int16).numpy())
        return new.view(torch.uint8).numpy()

    def unchanged(self, name: str, first: int, count: int) -> None:
        """Carries over the remainders of a piece that no site changed."""
        if name in self._specs:
            self._write(name, first, self._read(name, first, count) if name in self._old else np.zeros(count, np.int16))

    def remainders(self) -> Mapping[str, Any]:
        return MappedWeights.of(self._file.places()) if self._file else {}

    def _read(self, name: str, first: int, count: int) -> Any:
        return self._old[name].reshape(-1)[first : first + count]

    def _write(self, name: str, first: int, remainders: Any) -> None:
        if self._file:
            self._file.write([(name, first * remainders.itemsize, remainders.view(np.uint8))])
