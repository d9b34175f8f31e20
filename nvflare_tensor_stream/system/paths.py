"""Expands paths as users write them."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import ConfigError


def expanded(path: str | os.PathLike[str]) -> Path:
    """Returns the path with a leading ~ or ~USER replaced by that home folder. Raises if there is no such user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if os.path.lexists(path):  # the ~ is part of a file's own name
            return Path(path)
        home = Path(path).parts[0]
        raise ConfigError(f"the path {path} starts with {home}, which is no user's home on this machine") from None
