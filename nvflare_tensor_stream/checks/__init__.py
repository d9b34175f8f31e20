"""Finds what would make a job fail, from its files alone: neither torch nor the job's own code is imported.

Start with `check_job`, in this file, which runs the other modules' checks in turn.
"""

from __future__ import annotations

from pathlib import Path

from ..errors import TensorStreamError
from .classes import check_classes
from .files import find_config, quietly
from .finding import Finding
from .layout import load_configs
from .script import check_script
from .streaming import check_streaming

__all__ = ["Finding", "check_job"]

_ORDER = ("error", "warning", "note")


def check_job(folder: Path) -> list[Finding]:
    """Returns the findings about a job, errors first. A folder that holds no job at all raises `TensorStreamError`."""
    if not folder.is_dir():
        state = "is a file" if folder.exists() else "does not exist"
        raise TensorStreamError(f"{folder} {state}; expected a job folder, with meta.json in it")
    findings: list[Finding] = []
    if (folder / "job.py").is_file() and not find_config(folder, "meta", []):
        findings += check_script(folder / "job.py")
    else:
        with quietly():
            configs = load_configs(folder, findings)
        for config in configs:
            findings += check_classes(config)
        findings += check_streaming(configs)
    return sorted(dict.fromkeys(findings), key=lambda finding: _ORDER.index(finding.severity))
