"""Works out which config each site of a job gets, and loads those configs."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from ..errors import TensorStreamError
from ..flare.patches import checking
from .config import SiteConfig, site_config
from .files import find_config, not_finite, read_config
from .finding import Finding, nearest

_SIDES = ("server", "client")


def load_configs(folder: Path, findings: list[Finding]) -> list[SiteConfig]:
    """Returns the configs that are deployed and can be read, and adds the faults that it meets to `findings`."""
    configs = []
    for app, sides in _deployments(folder, findings):
        for side in sides:
            file = find_config(app / "config", f"config_fed_{side}", findings)
            if file is None:
                problem = f"is missing, though its app goes to {'the server' if side == 'server' else 'clients'}"
                fix = "add it (as .json, .conf or .yml), or change deploy_map"
                findings.append(Finding("error", app / "config" / f"config_fed_{side}.json", problem, fix))
            elif (parsed := read_config(file, findings)) and (config := site_config(file, side, parsed, findings)):
                configs.append(config)
    return configs


def _deployments(folder: Path, findings: list[Finding]) -> Iterator[tuple[Path, list[str]]]:
    """Yields each app's folder, and the sides that it goes to: "server", "client" or both."""
    apps = sorted(path for path in folder.iterdir() if _sides_present(path))
    meta_file = find_config(folder, "meta", findings)
    if meta_file is None:
        if _sides_present(folder):  # NVFlare takes a bare app as a job for all sites
            yield folder, list(_SIDES)
            return
        if not apps:
            raise TensorStreamError(
                f"{folder} is not a job folder; expected meta.json and APP/config/config_fed_server.json in it"
            )
        fix = f'add it, with "deploy_map": {{"{apps[0].name}": ["@ALL"]}}'
        findings.append(Finding("error", folder / "meta.json", "is missing", fix))
    elif (meta := read_config(meta_file, findings)) and (targets := _targets(meta_file, meta, findings)):
        for name, sites in targets.items():
            if not (folder / name / "config").is_dir():
                meant = nearest(name, (app.name for app in apps))
                fix = f"write {meant!r}" if meant else "add that folder, or remove the entry"
                findings.append(
                    Finding("error", meta_file, f"deploy_map names {name!r}, but {name}/config is missing", fix)
                )
            elif any(site.upper() == "@ALL" for site in sites):
                yield folder / name, list(_SIDES)
            else:
                yield folder / name, ["server"] * ("server" in sites) + ["client"] * bool(set(sites) - {"server"})
        return
    # With no usable deploy_map, the apps in the folder are still worth checking.
    yield from ((app, _sides_present(app)) for app in apps)


def _sides_present(app: Path) -> list[str]:
    try:
        return [side for side in _SIDES if find_config(app / "config", f"config_fed_{side}", [])]
    except OSError:
        return []


def _targets(file: Path, meta: dict[str, Any], findings: list[Finding]) -> dict[str, list[str]] | None:
    """Returns each app's sites, or None if the server's own validator refuses the meta file."""
    checking.CHECKING.require(None)
    deploy_map = meta.get("deploy_map")
    if any(not_finite(meta)):  # read_config has already reported each NaN and infinity
        return None
    archive = io.BytesIO()
    # Empty configs stand in for the real ones, whose faults are reported file by file.
    with ZipFile(archive, "w") as job:
        job.writestr("job/meta.json", json.dumps(meta, default=str))
        for app in deploy_map if isinstance(deploy_map, dict) else ():
            job.writestr(f"job/{app}/config/", "")
            for side in _SIDES:
                job.writestr(f"job/{app}/config/config_fed_{side}.json", "{}")
    try:
        valid, reason = checking.validate_job("job", archive.getvalue())
    except (ArithmeticError, AttributeError, StopIteration, TypeError, ValueError) as error:
        valid, reason = False, str(error) or "deploy_map names no client"
    if valid:
        return {app: checking.site_names(sites) for app, sites in meta["deploy_map"].items()}
    problem = f"NVFlare refuses it: {reason.replace(' for job job', '')}"
    findings.append(Finding("error", file, problem, 'correct that; the simplest deploy_map is {"app": ["@ALL"]}'))
    return None
