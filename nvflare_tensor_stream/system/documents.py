"""Reads the small text files that describe things: records, indexes and configs. One size limit holds for all."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ConfigError

MOST_BYTES = 64 << 20
MOST_DEPTH = 100
_TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep"


class BadDocument(ConfigError):
    """A document that cannot be used. `problem` is the message without the document's name."""

    def __init__(self, name: object, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.problem = problem


def read_bytes(path: Path) -> bytes:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise BadDocument(path, "is not a file")
    if status.st_size > MOST_BYTES:
        raise BadDocument(path, f"is larger than {MOST_BYTES >> 20} MiB")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path), path)


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise BadDocument(path, f"holds a {type(content).__name__}, not a JSON object")
    return content


def parse_json(text: bytes | str, name: object) -> Any:
    try:
        content = json.loads(text)
    except RecursionError:
        raise BadDocument(name, _TOO_DEEP) from None
    except ValueError as error:
        raise BadDocument(name, f"is not valid JSON: {error}") from None
    check_depth(content, name)
    return content


def check_depth(content: Any, name: object) -> None:
    """Raises `BadDocument` for content nested so deep that copying or printing it might overflow the stack."""
    level = [content]
    for _ in range(MOST_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return
    raise BadDocument(name, _TOO_DEEP)


def lines(path: Path) -> Iterator[bytes]:
    """Yields a file's lines, each with its line feed if it has one. A line longer than `MOST_BYTES` is skipped."""
    with path.open("rb") as file:
        inside = False
        while line := file.readline(MOST_BYTES):
            too_long = len(line) == MOST_BYTES and not line.endswith(b"\n")
            if not (inside or too_long):
                yield line
            inside = too_long
