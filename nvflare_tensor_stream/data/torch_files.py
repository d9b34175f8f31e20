"""Extends torch's safe loader to files that hold more types than it accepts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any


def load_safely(source: Any, *, left_out: Iterable[str] = (), mmap: bool = False) -> Any:
    """Loads a torch file with `weights_only`, but with NumPy's arrays and numbers allowed too.

    An object of a class named in `left_out` becomes an empty dict.
    """
    import numpy as np
    import torch

    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}]
    for name, example in (("_reconstruct", np.empty(0)), ("scalar", np.float64())):
        allowed += [(example.__reduce__()[0], f"numpy.{core}.multiarray.{name}") for core in ("core", "_core")]
    known = {"numpy.ndarray", "numpy.dtype", *(each[1] for each in allowed if isinstance(each, tuple))}
    allowed += [(_Nothing, name) for name in left_out if name not in known]
    # Leaving the block withdraws what it was given, so leave out what the caller's program allows already.
    with torch.serialization.safe_globals(list(set(allowed) - set(torch.serialization.get_safe_globals()))):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


class _Nothing:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()  # the one type to which the loader gives both items and attributes
