"""Refuses a resume folder that would be lost when the job ends or crashes."""

from __future__ import annotations

from pathlib import Path

from nvflare.apis.fl_context import FLContext

from ...errors import ConfigError
from ...system.mounts import mount_of
from ..job.folders import is_archived, run_folder
from ..patches import resume


def check_place(path: Path, fl_ctx: FLContext) -> None:
    simulated = resume.is_simulated(fl_ctx)
    emptied = Path(fl_ctx.get_workspace().get_root_dir()).resolve().parent
    if (simulated and path.resolve().is_relative_to(emptied)) or is_archived(path, fl_ctx):
        raise ConfigError(f"NVFlare would delete {path} with this job's files; give resume a folder elsewhere")
    if not (mount := mount_of(path)):
        return
    # A passing mount is allowed if it also has the job's own folder, since the server is then no worse off. A launcher
    # mounts only the job's own files into its container.
    is_passing = mount.is_in_memory or (mount.is_of_a_container and not simulated)
    if mount.is_of_a_pod or (is_passing and mount != mount_of(run_folder(fl_ctx))):
        where = "in memory" if mount.is_in_memory else "on the container's own disk"
        raise ConfigError(
            f"{path} is {where}, so the rounds that are kept there would be lost in a crash; give resume a folder on "
            "a disk or a mounted volume that lasts"
        )
