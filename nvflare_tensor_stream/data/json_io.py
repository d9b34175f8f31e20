"""Reads and writes JSON files, local or on an fsspec or PyArrow filesystem, and prints an outline of their content."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..system.atomic import replacing
from .validation import ValidationError, existing_file, local_path, path_text


def load_from_json(path: str | os.PathLike[str], filesystem: Any = None) -> Any:
    """Returns the contents of a JSON file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    name = path_text(path)
    try:
        if filesystem is None:
            content = existing_file(path).read_bytes()
        elif _is_arrow(filesystem):
            with filesystem.open_input_stream(name, compression=None) as stream:
                content = stream.read()
        else:
            content = filesystem.cat_file(name)
    except FileNotFoundError as error:
        raise ValidationError(f"{name} does not exist") from error
    except OSError as error:
        raise ValidationError(f"cannot read {name}: {error}") from error
    return _parse(content, name)


def save_to_json(obj: Any, path: str | os.PathLike[str], filesystem: Any = None) -> None:
    """Writes strict JSON: NaN and the infinities become null, and tensors and arrays become lists.

    The file is written under another name and then moved, so a failure leaves the old one as it was.
    """
    name = path_text(path)
    try:
        content = (json.dumps(_plain(obj), indent=2, allow_nan=False) + "\n").encode()
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it contains itself" if isinstance(error, RecursionError) else error
        raise ValidationError(f"cannot save {name} as JSON: {cause}") from error
    try:
        if filesystem is None:
            replace_file(local_path(path), content)
        else:
            _replace_on(filesystem, name, content)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ValidationError(f"cannot save {name}: its folder does not exist") from error
    except IsADirectoryError as error:
        raise ValidationError(f"cannot save {name}: it is a folder") from error


def print_json(j: Any, indent: str = "  ", verbose: bool = False, print_type: bool = True) -> None:
    """Prints an outline of parsed JSON or of an open JSON file: each key with its value's type, or else its value.

    A list of dicts shows its first item and how many follow, or every item when `verbose`.
    """
    if not isinstance(indent, str):
        raise ValidationError(f"indent must be a string such as two spaces, not {indent!r}")
    if hasattr(j, "read"):
        j = _parse(j.read(), getattr(j, "name", "the file"))

    def leaf(value: Any) -> str:
        return type(value).__name__ if print_type else str(value)

    def outline(value: Any, depth: int) -> Iterator[tuple[int, str]]:
        if isinstance(value, Mapping):
            entries, hidden = [(str(key), item) for key, item in value.items()], 0
        else:
            entries = [(f"[{index}]", item) for index, item in enumerate(value if verbose else value[:1])]
            hidden = len(value) - len(entries)
        for label, item in entries:
            if _has_keys(item):
                yield depth, f"{label}:"
                yield from outline(item, depth + 1)
            else:
                yield depth, f"{label}: {leaf(item)}"
        if hidden:
            yield depth, f"... {hidden} more"

    for depth, line in outline(j, 0) if _has_keys(j) else [(0, leaf(j))]:
        print(indent * depth + line)


def replace_file(file: Path, content: bytes) -> None:
    """Writes a file whole or not at all. A link is followed, and the file keeps its permissions."""
    if file.exists() and not file.is_file():
        file.write_bytes(content)  # a pipe or a device, which must not be replaced
        return
    file = file.resolve()
    with replacing(file, alone=False) as draft, draft.open("xb") as stream:
        if file.exists():
            shutil.copymode(file, draft)
        stream.write(content)


def _replace_on(filesystem: Any, name: str, content: bytes) -> None:
    draft = f"{name}.{uuid.uuid4().hex}.tmp"
    arrow = _is_arrow(filesystem)
    if not arrow and filesystem.isdir(name):
        raise IsADirectoryError(name)  # `mv` would put the draft inside the folder
    try:
        with filesystem.open_output_stream(draft) if arrow else filesystem.open(draft, "wb") as stream:
            stream.write(content)
        (filesystem.move if arrow else filesystem.mv)(draft, name)
    except BaseException:
        with contextlib.suppress(OSError):
            (filesystem.delete_file if arrow else filesystem.rm_file)(draft)
        raise


def _is_arrow(filesystem: Any) -> bool:
    if hasattr(filesystem, "open_input_stream"):
        return True
    if hasattr(filesystem, "cat_file"):
        return False
    raise ValidationError(f"filesystem must be an fsspec or PyArrow filesystem, not {type(filesystem).__name__}")


def _parse(content: bytes | str, name: str) -> Any:
    try:
        return json.loads(content.removeprefix("\ufeff") if isinstance(content, str) else content)
    except UnicodeDecodeError as error:
        raise ValidationError(f"{name} is not Unicode text (at byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"{name} is not valid JSON: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key.item() if getattr(key, "shape", None) == () else key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _has_keys(value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(value)
    return isinstance(value, list | tuple) and any(map(_has_keys, value))
