"""`cache`: the tensors that a site keeps from one job to the next."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..errors import ConfigError
from ..options import CACHE_VARIABLE, Options
from ..reporting.wording import counted, printable
from ..scratch.cache import Cache
from ..system.units import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="index safetensors files where they lie, without copying them")
    add.add_argument("paths", metavar="PATH", type=Path, nargs="+", help="a safetensors file or a Hugging Face folder")
    listing = actions.add_parser("list", help="show what the cache has")
    clear = actions.add_parser("clear", help="delete its tensors and forget the added files, which stay as they are")
    for action in (add, listing, clear):
        action.add_argument("--cache", metavar="DIR", help=f"the cache's folder (default: ${CACHE_VARIABLE})")


def run(args: argparse.Namespace) -> int:
    folder = args.cache or Options().at_this_site(os.environ).cache
    if not folder:
        raise ConfigError(f"name the cache's folder with --cache DIR, or in {CACHE_VARIABLE}")
    cache = Cache(Path(folder).expanduser().absolute(), Options.cache_bytes)
    if args.action == "add":
        _add(cache, [file for path in args.paths for file in _safetensors_files(path.expanduser())])
    elif not cache.path.is_dir():
        raise ConfigError(f"there is no cache at {cache.path}")
    elif args.action == "list":
        for added in sorted(cache.added()):
            state = "" if added.condition == "unchanged" else f" ({added.condition} since it was added)"
            print(f"{printable(added.path)}: {_amount([nbytes for _, nbytes in added.tensors.values()])}{state}")
        print(f"Kept from jobs: {_amount([file.nbytes for file in cache.stored()])}")
    else:
        kept, files = _amount([file.nbytes for file in cache.stored()]), len(list(cache.added()))
        cache.clear()
        print(f"Deleted {kept}, and forgot {counted(files, 'added file')}")
    return 0


def _safetensors_files(path: Path) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"{path} does not exist")
    files = (
        sorted(file for file in path.rglob("*") if file.suffix.lower() == ".safetensors") if path.is_dir() else [path]
    )
    if not files:
        raise ConfigError(
            f"{path} has no .safetensors file. A model in another format is cached when a job first sends it"
        )
    return files


def _add(cache: Cache, files: list[Path]) -> None:
    from ..checkpoint.files import read_header

    headers = {file.absolute(): read_header(file) for file in files}  # so that a bad one is found before any work
    for file, header in headers.items():
        added = cache.add(file, filter(lambda place: place[1], map(header.place, header.tensors)))
        print(f"Added {printable(added.path)}: {_amount([nbytes for _, nbytes in added.tensors.values()])}", flush=True)


def _amount(sizes: list[int]) -> str:
    return f"{counted(len(sizes), 'tensor')}, {size(sum(sizes))}"
