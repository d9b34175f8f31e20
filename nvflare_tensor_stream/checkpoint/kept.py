"""The names under which `keep_every` keeps earlier rounds' models, beside the last one."""

from __future__ import annotations

import re
from pathlib import Path

_PREFIX = re.compile(r"round_(\d+)_")


def kept_name(name: str, round: int) -> str:
    """Returns the name of a round's model, given that of the last model's file or folder."""
    return f"round_{round}_{name}"


def kept_round(name: str) -> int | None:
    """Returns the round of a kept model's file or folder, and None for any other name."""
    return int(found[1]) if (found := _PREFIX.match(name)) else None


def kept_models(last: Path) -> dict[int, Path]:
    """Returns the kept models beside the last one, in the order of their rounds."""
    found = ((kept_round(path.name), path) for path in last.parent.glob("round_*"))
    return dict(
        sorted((round, path) for round, path in found if round is not None and path.name == kept_name(last.name, round))
    )
