"""Reads the limits that a container's cgroups put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, in cgroups v1 and v2. They may not exist."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # A container may be told the host's path for the group that it sees at the top.
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / folder


def numbers(folder: Path, *names: str) -> list[int]:
    """Returns all the numbers in the named files, or an empty list if any file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
