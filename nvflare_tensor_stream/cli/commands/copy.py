"""`copy`: a bundled job, or the federation's template, as a folder of the user's own."""

from __future__ import annotations

import argparse
import shlex
import shutil
from pathlib import Path

from ...errors import ConfigError
from ...system.paths import expanded
from ...system.text import printable
from .. import PROGRAM
from ..staging.bundled import TEMPLATE, bundled_jobs


def _sources() -> dict[str, Path]:
    return {**bundled_jobs(), TEMPLATE.parent.name: TEMPLATE.parent}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=str.lower, choices=list(_sources()), help="one of %(choices)s")
    parser.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", help="a new or empty folder (default: NAME)")


def run(args: argparse.Namespace) -> int:
    source = _sources()[args.name]
    folder = expanded(args.folder or args.name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already; name a new or empty folder")
    if source == TEMPLATE.parent:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(TEMPLATE, folder / TEMPLATE.name)
        print(f"Copied the template to {printable(folder / TEMPLATE.name)}")
        return 0
    # Only the files' contents are copied, so that the copy of a read-only installation can be edited.
    for path in source.rglob("*"):
        relative = path.relative_to(source)
        if path.is_file() and "__pycache__" not in relative.parts:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / relative)
    print(printable(f"Copied {args.name} to {folder}. Try it with: {PROGRAM} run {shlex.quote(str(folder))}"))
    return 0
