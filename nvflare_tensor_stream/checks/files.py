"""Finds and parses config files. Reading is more tolerant than NVFlare's, and each difference is a finding."""

from __future__ import annotations

import contextlib
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from nvflare.fuel.utils.config import ConfigFormat
from pyhocon import ConfigFactory, ConfigTree

from .finding import Finding

# In NVFlare's order of preference.
_FORMATS: dict[str, ConfigFormat] = ConfigFormat.config_ext_formats()
_FORMAT_NAMES = {ConfigFormat.JSON: "JSON", ConfigFormat.PYHOCON: "HOCON", ConfigFormat.OMEGACONF: "YAML"}
# Following one of these would reach the network or import a package.
_FOREIGN_INCLUDE = re.compile(
    r'\binclude\s+(?:required\s*\(\s*)?(?:(?:url|package)\s*\(\s*"|"https?://)[^"]*"[ )]*', re.I
)
_INTERPOLATION = re.compile(r"\$\{([^{}]+)\}")


class _YamlLoader(yaml.SafeLoader):
    """As OmegaConf reads YAML: `1e3` is a number, and a repeated key is refused."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if key.tag == "tag:yaml.org,2002:str"]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.MarkedYAMLError(problem=f"the key {repeated!r} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*(?:\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def find_config(folder: Path, stem: str, findings: list[Finding]) -> Path | None:
    """The file that NVFlare would pick, or else one that differs from it only in letter case."""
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
    def report(problem: str, fix: str) -> None:
        findings.append(Finding("error", file, problem, fix))

    form = _FORMATS["." + file.name.lower().partition(".")[2]]
    try:
        content = file.read_bytes()
    except OSError as error:
        report(f"cannot be read: {error.strerror}", "make it readable")
        return None
    text, encoding = _decode(content)
    if form == ConfigFormat.PYHOCON and _FOREIGN_INCLUDE.search(text):
        problem = "includes a URL or a package's file, which was not checked"
        findings.append(Finding("note", file, problem, "copy the included text into this file"))
    if form == ConfigFormat.OMEGACONF and find_spec("omegaconf") is None:
        problem = "NVFlare reads YAML only where omegaconf is installed, and here it is not"
        findings.append(Finding("warning", file, problem, "pip install omegaconf, here and on every site"))

    config = None
    try:
        config = _parse(text, form, file.parent)
    except Exception as error:  # pyhocon alone fails with several unrelated types
        problem = f"is not valid {_FORMAT_NAMES[form]}: {' '.join(str(error).split())}"
        if form == ConfigFormat.JSON:
            with contextlib.suppress(Exception):
                config = _parse(text, ConfigFormat.PYHOCON, file.parent) or None
        if config:
            report(problem, f"remove its comments and trailing commas, or rename it to {file.name.split('.')[0]}.conf")
        else:
            report(problem, "correct the syntax")
            return None
    else:
        if encoding and not _reads_alike(content, form, file.parent, config):
            report(f"is saved {encoding}, which NVFlare cannot read", "save it as UTF-8 without a byte order mark")
    if not isinstance(config, dict) or not config:
        report("is empty, or is not a mapping of keys to values", "start from the file in a bundled job")
        return None
    return config


def _decode(content: bytes) -> tuple[str, str | None]:
    """The text, and how it was saved unless that is plain UTF-8."""
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace"), "in an encoding other than UTF-8"
    if encoding == "utf-8":
        return text, None
    return text, "with a byte order mark (BOM)" if encoding == "utf-8-sig" else f"as {encoding[:6].upper()}"


def _reads_alike(content: bytes, form: ConfigFormat, folder: Path, config: Any) -> bool:
    try:
        return bool(_parse(content.decode("utf-8"), form, folder) == config)
    except Exception:
        return False


def _parse(text: str, form: ConfigFormat, folder: Path) -> Any:
    if form == ConfigFormat.JSON:
        return json.loads(text)
    if form == ConfigFormat.PYHOCON:
        return _plain(ConfigFactory.parse_string(_FOREIGN_INCLUDE.sub("", text), basedir=str(folder)))
    document = yaml.load(text, _YamlLoader)
    return _interpolate(document, document, ())


def _plain(value: Any) -> Any:
    if isinstance(value, ConfigTree):
        return {key.strip('"'): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _interpolate(value: Any, root: Any, chain: tuple[str, ...]) -> Any:
    """Resolves OmegaConf's `${a.b}`. Its other forms become `{$...}`, which marks a value known only on a site."""

    def look_up(reference: str) -> Any:
        if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", reference):
            return "{$" + re.sub(r"\W", "_", reference) + "}"
        if reference in chain:
            raise ValueError(f"${{{reference}}} refers to itself")
        target = root
        for key in reference.split("."):
            if isinstance(target, str):
                target = _interpolate(target, root, (*chain, reference))
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"${{{reference}}} is not defined") from None
        return _interpolate(target, root, (*chain, reference))

    if isinstance(value, dict):
        return {str(key): _interpolate(item, root, chain) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate(item, root, chain) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _INTERPOLATION.fullmatch(value):
        return look_up(whole[1])
    return _INTERPOLATION.sub(lambda match: str(look_up(match[1])), value)
