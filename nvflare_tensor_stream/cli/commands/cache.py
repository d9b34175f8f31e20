"""`cache`: the tensors that a site keeps from one job to the next."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import ConfigError
from ...options import is_hub_name
from ...reporting.wording import counted
from ...scratch.cache import Cache
from ...scratch.cache_rules import CacheRules
from ...site_settings import SiteSettings, variable
from ...system.paths import expanded
from ...system.text import printable
from ...system.units import size

if TYPE_CHECKING:
    from ...checkpoint.files import Header


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="index safetensors files where they lie, without copying them")
    add.add_argument("paths", metavar="PATH", type=Path, nargs="+", help="a safetensors file, a folder or a Hub name")
    listing = actions.add_parser("list", help="show what the cache has")
    clear = actions.add_parser("clear", help="delete its tensors and forget the added files, which stay as they are")
    for action in (add, listing, clear):
        action.add_argument(
            "--cache",
            metavar="DIR",
            help=f"the cache's folder (default: this site's, as ${variable('cache')} or else in ~/.cache)",
        )


def run(args: argparse.Namespace) -> int:
    folder = args.cache or CacheRules.of(SiteSettings.read(os.environ)).folder
    if not folder:
        raise ConfigError(f"{variable('cache')} is off; name a cache's folder there, or with --cache DIR")
    cache = Cache(expanded(folder).absolute())
    if args.action == "add":
        _add(cache, [expanded(path) for path in args.paths])
    elif not cache.path.is_dir():
        raise ConfigError(f"there is no cache at {cache.path}")
    elif args.action == "list":
        for added in sorted(cache.added(), key=lambda added: added.path):
            state = "" if added.condition == "unchanged" else f" ({added.condition} since it was added)"
            print(f"{printable(added.path)}: {_amount([nbytes for _, nbytes in added.tensors.values()])}{state}")
        print(f"Kept from jobs: {_amount([file.nbytes for file in cache.stored()])}")
    else:
        kept, files = _amount([file.nbytes for file in cache.stored()]), len(list(cache.added()))
        cache.clear()
        print(f"Deleted {kept}, and forgot {counted(files, 'added file')}")
    return 0


def _headers(path: Path) -> dict[Path, Header]:
    """Returns the header of each safetensors file that a path or a Hub name stands for.

    In a folder, empty and damaged files are passed over: the Hub's cache has empty ones as markers.
    """
    from ...checkpoint.files import read_header
    from ...checkpoint.hub import download

    if not path.exists() and is_hub_name(str(path)):
        path = download(str(path))[0]
    if not path.exists():
        raise ConfigError(f"{path} does not exist")
    if not path.is_dir():
        return {path.absolute(): read_header(path)}
    found = (file for file in sorted(path.rglob("*"), reverse=True) if file.suffix.lower() == ".safetensors")
    files = {file.resolve(): file.absolute() for file in found if file.is_file() and file.stat().st_size}
    headers = {}
    for file in sorted(files.values()):
        try:
            headers[file] = read_header(file)
        except (ConfigError, OSError) as error:
            print(f"Passed over: {printable(error)}", file=sys.stderr)
    if not headers:
        raise ConfigError(
            f"{path} has no .safetensors file. A model in another format is cached when a job first sends it"
        )
    return headers


def _add(cache: Cache, paths: list[Path]) -> None:
    headers = {file: header for path in paths for file, header in _headers(path).items()}  # fails before any is added
    for file, header in headers.items():
        added = cache.add(file, filter(lambda place: place[1], map(header.place, header.tensors)))
        print(f"Added {printable(added.path)}: {_amount([nbytes for _, nbytes in added.tensors.values()])}", flush=True)


def _amount(sizes: list[int]) -> str:
    return f"{counted(len(sizes), 'tensor')}, {size(sum(sizes))}"
