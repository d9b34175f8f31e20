"""Where a site keeps its working files: never in a folder that NVFlare archives, since a kill leaves them there."""

from __future__ import annotations

import hashlib
import logging
import re
import tempfile
import weakref
from pathlib import Path

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from ...scratch.claim import ClaimedFolder, clear_abandoned
from ...scratch.folder import Folder, is_in_memory
from ...scratch.quota import Quota
from ...scratch.usage import DiskUse
from ...site_settings import SiteSettings
from ...system.paths import expanded

log = logging.getLogger(__name__)

STORE, SUMS = "tensor_stream_store", "tensor_stream_sums"
_quotas: weakref.WeakValueDictionary[str, Quota] = weakref.WeakValueDictionary()
_usages: weakref.WeakValueDictionary[str, DiskUse] = weakref.WeakValueDictionary()


def run_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())).absolute()


def working_folder(
    fl_ctx: FLContext, purpose: str, given: str | None, most_bytes: int | None, *, first: bool = False
) -> Folder:
    """Returns a folder for this site and job alone, even in a shared parent. Clears what the site's dead jobs left.

    The simulator gives every run in a workspace one name, and may end a client's process between two tasks. So a
    folder of this job's own name is cleared only if the caller knows that it is the `first` to ask in this run.
    """
    parent = _parent(fl_ctx, given)
    site = re.sub(r"[^\w-]", "_", fl_ctx.get_identity_name())[:64]
    owner = f"{site}-{hashlib.sha256(bytes(run_folder(fl_ctx))).hexdigest()[:12]}"
    found = (path for kind in (STORE, SUMS) for path in parent.glob(f"{kind}-{site}-{'[0-9a-f]' * 12}"))
    clear_abandoned(path for path in found if first or not path.name.endswith(owner))
    quota = _quotas.setdefault(owner, Quota(most_bytes)) if most_bytes else None
    return ClaimedFolder(parent / f"{purpose}-{owner}", quota, _usages.setdefault(owner, DiskUse()))


def lasting_root(settings: SiteSettings, fl_ctx: FLContext) -> Path:
    """Returns a client's folder that outlasts the job. The simulator empties its workspace for each run."""
    if settings.folder:
        return expanded(settings.folder)
    if fl_ctx.get_prop(FLContextKey.SIMULATE_MODE):
        return expanded(settings.user_cache)
    return Path(fl_ctx.get_workspace().get_root_dir()).absolute()


def is_archived(path: Path, fl_ctx: FLContext) -> bool:
    workspace, job = fl_ctx.get_workspace(), fl_ctx.get_job_id()
    roots = workspace.get_run_dir, workspace.get_result_root, workspace.get_log_root, workspace.get_audit_root
    return any(path.resolve().is_relative_to(Path(root(job)).resolve()) for root in roots)


def _parent(fl_ctx: FLContext, given: str | None) -> Path:
    if given is not None:
        parent = expanded(given).absolute()
        if not is_archived(parent, fl_ctx):
            return parent
        log.warning("the folder %s would be archived with the job, so working files go to the default place", parent)
    root, temporary = Path(fl_ctx.get_workspace().get_root_dir()).absolute(), Path(tempfile.gettempdir())
    # NVFlare's Docker launcher puts all of the workspace but the job's folder in memory.
    return temporary if is_in_memory(root) and not is_in_memory(temporary) else root
