"""Replaces a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, alone: bool = True, durable: bool = True) -> Iterator[Path]:
    """Yields a free name beside `path`. The file made there replaces `path` if the block ends without an error.

    A writer that is `alone` always gets the same name, so that files left by killed writers do not pile up.
    """
    partial = path.with_name(partial_name(path.name if alone else secrets.token_hex(16)))
    try:
        partial.unlink(missing_ok=True)  # a leftover may be a link, which must not be written through
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def partial_name(name: str) -> str:
    return f".{name}.partial"


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    """Flushes a file or a folder to disk. For a folder, every error but EIO is ignored.

    Many network and FUSE file systems cannot sync a folder, and keep its names without a sync.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.EIO or not path.is_dir():
            raise
