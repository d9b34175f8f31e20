"""What the server has recorded of the running job."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import JobMetaKey, get_job_meta_study

from ...submission import Note
from ...system.documents import read_object


def name_of(fl_ctx: FLContext) -> str:
    return str(_meta(fl_ctx).get(JobMetaKey.JOB_NAME.value))


def study_of(fl_ctx: FLContext) -> str:
    """Returns the job's study. The server sets it from the submitter's session, whatever the job says."""
    return str(get_job_meta_study(_meta(fl_ctx)))


def note_of(fl_ctx: FLContext) -> Note:
    return Note.of(_meta(fl_ctx))


def _meta(fl_ctx: FLContext) -> dict[str, Any]:
    return read_object(Path(fl_ctx.get_workspace().get_job_meta_path(fl_ctx.get_job_id())))
