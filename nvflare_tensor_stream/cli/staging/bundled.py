"""The jobs and the federation's template that ship with the package."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

TEMPLATE = _ROOT / "poc_workspace" / "project.yml"


def bundled_jobs() -> dict[str, Path]:
    found = (*_ROOT.glob("jobs/*/meta.json"), *_ROOT.glob("jobs/*/job.py"))
    return {folder.name: folder for folder in sorted(path.parent for path in found)}
