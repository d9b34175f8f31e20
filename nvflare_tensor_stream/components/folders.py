"""Where a site keeps its working files."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from nvflare.apis.fl_context import FLContext

from ..store.folder import Folder


def run_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())).absolute()


def working_folder(fl_ctx: FLContext, parent: str | None, purpose: str) -> Folder:
    """A folder of this site and job alone, even where several share `parent`."""
    if parent is None:
        return Folder(run_folder(fl_ctx) / purpose)
    site = re.sub(r"[^\w-]", "_", fl_ctx.get_identity_name())[:64]
    run = hashlib.sha256(bytes(run_folder(fl_ctx))).hexdigest()[:12]
    return Folder(Path(parent).expanduser().absolute() / f"{purpose}-{site}-{run}")
