"""The checks of arguments that the data utilities share."""

from __future__ import annotations

import os
from numbers import Integral
from pathlib import Path

from ..errors import TensorStreamError


class ValidationError(TensorStreamError, ValueError):
    """An argument is wrong, or a file is missing or does not hold what was asked for."""


def path_text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise ValidationError(f"a path must be a non-empty str or a Path, not {path!r}")
    return text


def local_path(path: object) -> Path:
    return Path(os.path.expanduser(path_text(path)))


def existing_file(path: object) -> Path:
    file = local_path(path)
    if not file.exists():
        raise ValidationError(f"{file} does not exist")
    if file.is_dir():
        raise ValidationError(f"{file} is a folder, not a file")
    return file


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValidationError(f"{name} must be a whole number, zero or more, not {value!r}")
    return int(value)
