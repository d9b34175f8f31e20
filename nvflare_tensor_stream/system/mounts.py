"""Finds which file system a path is on, from Linux's list of mounts."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNTS = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    point: Path
    kind: str
    source: str  # the folder, within the file system, that is mounted

    @property
    def is_in_memory(self) -> bool:
        return self.kind in ("tmpfs", "ramfs", "devtmpfs")

    @property
    def is_of_a_container(self) -> bool:
        return self.kind in ("overlay", "aufs", "fuse.fuse-overlayfs")

    @property
    def is_of_a_pod(self) -> bool:
        """Tells whether the mount is an emptyDir, which Kubernetes deletes with its pod."""
        return "/kubernetes.io~empty-dir/" in self.source


def mount_of(path: Path) -> Mount | None:
    """Returns the mount that holds a path, or None on a system with no list of mounts. The path need not exist."""
    mounts = {}
    for line in MOUNTS.read_bytes().splitlines() if MOUNTS.exists() else ():
        own, _, general = line.partition(b" - ")
        source, point = map(_unescaped, own.split(b" ")[3:5])
        mounts[Path(point)] = Mount(Path(point), general.split()[0].decode(), source)
    path = path.resolve()
    return next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), None)


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))
