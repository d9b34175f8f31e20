"""Finds config files, and reads them with NVFlare's own loaders."""

from __future__ import annotations

import codecs
import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pyhocon
from nvflare.fuel.utils.config import ConfigFormat
from nvflare.fuel.utils.config_factory import ConfigFactory

from ..system import documents
from .finding import Finding

# The formats are in NVFlare's order of preference.
_FORMATS: dict[str, ConfigFormat] = ConfigFormat.config_ext_formats()
_FORMAT_NAMES = {ConfigFormat.JSON: "JSON", ConfigFormat.PYHOCON: "HOCON", ConfigFormat.OMEGACONF: "YAML"}
_SAVE_AS_UTF8 = "save it as UTF-8 without a byte order mark"


def find_config(folder: Path, stem: str, findings: list[Finding]) -> Path | None:
    """Returns the file that NVFlare would pick, or else one whose name differs only in letter case, or None."""
    present = {file.name: file for file in sorted(folder.iterdir()) if file.is_file()} if folder.is_dir() else {}
    names = [stem + extension for extension in _FORMATS]
    if found := [present[name] for name in names if name in present]:
        for ignored in (file for file in found[1:] if file.suffix != ".default"):
            problem = f"NVFlare ignores this file, because it reads {found[0].name} first"
            findings.append(Finding("warning", ignored, problem, "keep only one of the two"))
        return found[0]
    for name, file in present.items():
        if name.lower() in names:
            problem = "NVFlare looks only for this name in lower case"
            findings.append(Finding("error", file, problem, f"rename it to {name.lower()}"))
            return file
    return None


def read_config(file: Path, findings: list[Finding]) -> dict[str, Any] | None:
    """Returns a config file's content, or None if NVFlare cannot read it. The last finding then says why."""

    def report(problem: str, fix: str) -> None:
        findings.append(Finding("error", file, problem, fix))

    form = _FORMATS["." + file.name.lower().partition(".")[2]]
    if (loader := ConfigFactory.get_config_loader(form)) is None:
        report("NVFlare reads YAML only where omegaconf is installed", "pip install omegaconf, here and on every site")
        return None
    try:
        # The HOCON loader would take a byte order mark for a part of the first key.
        if documents.read_bytes(file).startswith(codecs.BOM_UTF8) and form != ConfigFormat.OMEGACONF:
            raise UnicodeError("it starts with a byte order mark")
        with _offline(file, findings):
            config = loader.load_config(str(file)).to_dict()
        documents.check_depth(config, file)
    except documents.BadDocument as error:
        report(error.problem, "start from the file in a bundled job")
    except RecursionError:
        report("is nested too deeply to be read", "start from the file in a bundled job")
    except OSError as error:
        report(f"cannot be read: {error.strerror or error}", "make it, and any file that it includes, readable")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError) and codecs.lookup(error.encoding).name != "utf-8" and _is_utf8(file):
            problem = f"is UTF-8, but NVFlare reads it in the encoding of this locale, {error.encoding}"
            report(problem, "use a UTF-8 locale, as with LC_ALL=C.UTF-8, here and on every site")
        else:
            report(f"is not the plain UTF-8 that NVFlare reads: {error}", _SAVE_AS_UTF8)
    except Exception as error:  # each loader fails with several unrelated types
        strict = ". JSON has no comments and trailing commas" if isinstance(error, json.JSONDecodeError) else ""
        report(f"is not valid {_FORMAT_NAMES[form]}: {' '.join(str(error).split())}", f"correct the syntax{strict}")
    else:
        for key in not_finite(config):
            report(f"{key} is not a finite number", "give it one, or remove it")
        if isinstance(config, dict) and config:
            return config
        report("is empty, or is not a mapping of keys to values", "start from the file in a bundled job")
    return None


def not_finite(value: Any, path: str = "") -> Iterator[str]:
    """Yields the keys that lead to each NaN and infinity in a config."""
    if isinstance(value, float) and not math.isfinite(value):
        yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from not_finite(item, f"{path}.{key}" if path else str(key))


def _is_utf8(file: Path) -> bool:
    data = documents.read_bytes(file)
    return data.decode(errors="replace").encode() == data


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turns logging off, since NVFlare's parsers log a traceback for each fault that becomes a finding here."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _offline(file: Path, findings: list[Finding]) -> Iterator[None]:
    """Stops a HOCON include, at any depth, from fetching its URL or importing its package, and adds a note instead."""

    def pass_over(*args: Any, **kwargs: Any) -> Any:
        problem = "includes a URL or a package's file, which was not checked"
        findings.append(Finding("note", file, problem, "copy the included text into this file"))
        return []

    def empty_file(*args: Any) -> str:
        pass_over()
        return os.devnull

    with (
        mock.patch.object(pyhocon.ConfigFactory, "parse_URL", pass_over),
        mock.patch.object(pyhocon.ConfigParser, "resolve_package_path", empty_file),
    ):
        yield
