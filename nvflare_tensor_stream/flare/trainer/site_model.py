"""Remembers the job's model from task to task in a site's job process, and chooses where the site's own is kept."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants

from ...site_settings import SiteSettings
from ...tensors.facts import Hash
from ...wire.description import Description
from ...wire.message import convert, decode
from ...wire.past import Past
from ..job.folders import lasting_root, run_folder
from .local_tensors import LocalTensors

LOCAL_MODEL = "local_model.safetensors"
_STORE = "tensor_stream_local"


class ModelAtSite:
    """Holds the description of the job's model. The server sends it only to a site whose `digest` differs."""

    def __init__(self, settings: SiteSettings, fl_ctx: FLContext) -> None:
        self.digest = ""
        self._description = Description()
        self._settings, self._site = settings, fl_ctx.get_identity_name()

    def open(self, header: Mapping[str, Any], fl_ctx: FLContext) -> LocalTensors:
        """Reads the header of a task, and returns the object that keeps that task's local tensors at the site."""
        if packed := header.get("model"):
            description = decode(packed, Description, "the model's description")
            self._description, self.digest = _as_found_here(description, fl_ctx), Hash(packed).hexdigest()
        round = fl_ctx.get_prop(FLContextKey.TASK_DATA).get_header(AppConstants.CURRENT_ROUND)
        round = round if isinstance(round, int) and round >= 0 else None
        has_trained = "past" in header and convert(header["past"], Past, "the run's past").trained > 0
        store, whole = self._store(fl_ctx), run_folder(fl_ctx) / LOCAL_MODEL
        return LocalTensors(self._description, store, whole, round, has_trained=has_trained)

    def _store(self, fl_ctx: FLContext) -> Path:
        """Returns the folder of the local tensors. If the run can resume, the folder has to outlast the job."""
        if (run := self._description.run) is None:
            return run_folder(fl_ctx) / _STORE
        name = hashlib.sha256(f"{run} {self._site}".encode()).hexdigest()[:32]
        return lasting_root(self._settings, fl_ctx) / _STORE / name


def _as_found_here(description: Description, fl_ctx: FLContext) -> Description:
    """Returns the description with this site's path of a model that the job carries."""
    if (source := description.source) and source.in_job:
        path = Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id()), source.in_job).absolute()
        return replace(description, source=replace(source, name=str(path))) if path.is_dir() else description
    return description
