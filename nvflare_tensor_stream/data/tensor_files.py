"""Loads one tensor from a file, by default without running code that the file names."""

from __future__ import annotations

import io
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .torch_files import load_safely
from .validation import ValidationError, existing_file

if TYPE_CHECKING:
    import torch

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"
# Before it used zip files, torch.save began with a pickle of this number.
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# The pickle of a tensor or an array refers to these names, and to the names that `_TensorUnpickler` replaces.
_HARMLESS = {
    "_codecs.encode",
    "builtins.bytes",
    "__builtin__.bytes",
    "collections.OrderedDict",
    "numpy.dtype",
    "numpy.core.numeric._frombuffer",
    "numpy._core.numeric._frombuffer",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
}


class _NeedsPickle(Exception):
    """Raised for a file with an object that only unrestricted unpickling builds. The message names the object."""


def load_tensor_from_file(
    file_path: str | os.PathLike[str], device: str | torch.device | None = None, *, allow_pickle: bool = False
) -> torch.Tensor:
    """Returns the tensor or array in a .safetensors file, or in a torch file, a NumPy file or a pickle of any name.

    The tensor comes back detached, on the CPU unless `device` is given. `allow_pickle=True` lets the file run any code.
    """
    import numpy as np
    import torch

    file = existing_file(file_path)
    try:
        target = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ValidationError(f"device {device!r} is not one that torch knows: {error}") from error
    try:
        found = _read(file, allow_pickle)
    except ValidationError:
        raise
    except _NeedsPickle as error:
        raise ValidationError(
            f"{file} holds {error}, not a plain tensor or array. Loading that can run any code: "
            "pass allow_pickle=True if you trust the file"
        ) from None
    except Exception as error:  # each reader fails on a damaged file with errors of its own
        raise ValidationError(f"{file} is not a readable tensor file ({type(error).__name__}: {error})") from error

    if isinstance(found, np.ndarray):
        try:
            found = torch.from_numpy(np.require(found, found.dtype.newbyteorder("="), ["C", "W"]))
        except TypeError:
            raise ValidationError(f"{file} holds an array of {found.dtype}, which no tensor can hold") from None
    if not isinstance(found, torch.Tensor):
        keys = f" with the keys {_some(list(found))}" if isinstance(found, Mapping) and found else ""
        raise ValidationError(f"{file} holds a {type(found).__name__}{keys}, not one tensor")
    return found.detach().to(target)


def _read(file: Path, allow_pickle: bool) -> Any:
    import numpy as np

    suffix = file.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(file)
    with file.open("rb") as stream:
        magic = stream.read(32)
        stream.seek(0)
        if magic.startswith(_NPY_MAGIC):
            try:
                return np.load(stream, allow_pickle=allow_pickle)
            except ValueError as error:
                if "allow_pickle" in str(error):
                    raise _NeedsPickle("an array of Python objects") from None
                raise
        if suffix == ".npz":
            raise ValidationError(
                f"{file} holds an archive of the arrays {_some(np.load(stream).files)}, not one tensor"
            )
        if magic.startswith(_ZIP_MAGIC) or _TORCH_MAGIC in magic:
            return _read_torch(stream, allow_pickle)
        return pickle.load(stream) if allow_pickle else _TensorUnpickler(stream).load()


def _read_safetensors(file: Path) -> torch.Tensor:
    from safetensors import safe_open

    with safe_open(file, framework="pt") as tensors:
        names = list(tensors.keys())
        if len(names) != 1:
            raise ValidationError(f"{file} holds {len(names)} tensors ({_some(names)}), not one")
        # The tensor maps the file, which the caller may overwrite.
        return tensors.get_tensor(names[0]).clone()


def _read_torch(stream: Any, allow_pickle: bool) -> Any:
    import torch

    try:
        return torch.load(stream, map_location="cpu", weights_only=False) if allow_pickle else load_safely(stream)
    except pickle.UnpicklingError as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise _NeedsPickle(refused[1]) from None
        if allow_pickle:
            raise
        raise _NeedsPickle("data that torch's safe loader refuses") from None


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import numpy as np

        full_name = f"{module}.{name}"
        if full_name == "torch.storage._load_from_bytes":
            # torch's own function unpickles its argument without restriction.
            return lambda data: _read_torch(io.BytesIO(data), allow_pickle=False)
        if full_name in ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"):
            return lambda *_: np.empty(0)
        if full_name == "numpy.ndarray":
            # The class is needed only as an argument of `_reconstruct`. Called, it would read pointers from a buffer.
            return None
        if full_name not in _HARMLESS:
            raise _NeedsPickle(full_name)
        return super().find_class(module, name)


def _some(names: list[Any]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
