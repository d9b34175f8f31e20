"""What the command `submit` and a job's server say to each other, and what `submit` leaves for `report`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# This names the note in a job's meta, the command that reads the journal, and the job's group of statistics.
NAME = "nvflare_tensor_stream"
# This command asks a job to end after its current round.
STOP = "nvflare_tensor_stream_stop"
# A workspace has a file that marks it as one of ours, the record of a job that is under way, and a folder into
# which `submit` copies that job's journal.
WORKSPACE_MARKER, RECORD_NAME, RUNNING_FOLDER = ".nvflare-tensor-stream", "submission.json", "running"
# One answer holds at most this much of a journal.
MOST_JOURNAL_BYTES = 1 << 20
_PROPERTIES = "custom_props"
SERVER_RESTARTED, SITE_DIED = "the server was restarted", "a site's job process died"
SERVER_KILLED = "the server's job process was killed"


class Note(NamedTuple):
    """The note that `submit` adds to a job's meta. It is empty in a job that was submitted in any other way.

    Every site gets a job's meta, so the note holds nothing about any site: no name, and no error.
    """

    fingerprint: str = ""  # a hash of the job's files
    why: str = ""  # why the previous job ended, if its journal cannot say: one of the fixed phrases above

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> Note:
        properties = meta.get(_PROPERTIES)
        match properties.get(NAME) if isinstance(properties, dict) else None:
            case {"fingerprint": str(fingerprint), "why": str(why)}:
                return cls(fingerprint, why)
        return cls()

    def added_to(self, meta: Mapping[str, Any]) -> dict[str, Any]:
        return {**meta, _PROPERTIES: {**(meta.get(_PROPERTIES) or {}), NAME: self._asdict()}}
