"""Reads meta.json with the server's own code, for the command `check`."""

from __future__ import annotations

from typing import Any

from .feature import Feature, module

CHECKING = Feature("checking a job")


@CHECKING.uses(module("nvflare.private.fed.server.job_meta_validator"), "JobMetaValidator.validate")
def validate_job(name: str, archive: bytes) -> tuple[bool, str]:
    from nvflare.private.fed.server.job_meta_validator import JobMetaValidator

    valid, reason, _ = JobMetaValidator().validate(name, archive)
    return valid, reason


@CHECKING.uses(module("nvflare.private.fed.utils.fed_utils"), "extract_participants")
def site_names(targets: Any) -> list[str]:
    from nvflare.private.fed.utils.fed_utils import extract_participants

    return list(extract_participants(targets))
