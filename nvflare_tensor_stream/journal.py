"""The record of a job's transfers that the server keeps in its job folder: one JSON object a line."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Final, get_args

import msgspec

from .errors import TensorStreamError
from .system.documents import parse_json

log = logging.getLogger("nvflare_tensor_stream")

JOURNAL_VERSION = 1
JOURNAL_NAME = "tensor_stream.jsonl"
# This file holds the journals of a run's earlier jobs, one after another. A resumed job has it beside its own journal.
HISTORY_NAME = "tensor_stream_history.jsonl"
# This is the journal of a job that does not stream. It has no transfers, and serves only the command that runs the job.
PLAIN_JOURNAL_NAME = "tensor_stream_plain.jsonl"
FILES: Final = "files"
NVFLARE: Final = "nvflare"
CIPHERTEXTS, TENSORS, VALUES = "ciphertexts", "tensors", "values"

# A larger number is damage, and would overflow the floats of a report.
Whole = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


@dataclass(frozen=True)
class Started:
    time: float
    codec: str
    cache: bool = False  # whether the job uses a cache


@dataclass(frozen=True)
class KeyMetrics:
    """The job chooses its best model, or stops, by these metrics."""

    time: float
    names: list[str] = field(hash=False)


@dataclass(frozen=True)
class Progress:
    """A long transfer is under way."""

    time: float
    site: str
    direction: str  # "down" is from the server to the site, "up" is back
    done_bytes: Whole
    raw_bytes: Whole
    seconds: float


@dataclass(frozen=True)
class Transfer:
    """The tensors of one task or one result have been streamed."""

    time: float
    site: str
    task: str
    round: Whole | None  # as NVFlare numbers it, from 0; None for tasks outside a round
    direction: str
    raw_bytes: Whole  # the size of the tensors, a tied one counted under each of its names
    wire_bytes: Whole  # every message of the transfer in both directions, repeats included
    skipped_bytes: Whole  # tensors that were not sent: already held, repeated, or all zero
    seconds: float
    retries: Whole
    error: float  # norm of what quantisation lost, over the norm of the quantised differences
    site_peak_bytes: Whole  # the memory of the site's job process and trainer together
    server_peak_bytes: Whole
    # This counts the tensors that a lossy codec did not simply code, by reason.
    fallbacks: dict[str, Whole] = field(default_factory=dict, hash=False)
    # This counts the frames' bytes by why they were sent; the rest of `wire_bytes` is framing. Older journals lack it.
    frame_bytes: dict[str, Whole] | None = field(default=None, hash=False)
    # These two count, by the same reasons, the frames' bytes and the values of the tensors whose type and size a
    # lossy codec can take.
    quantisable_bytes: dict[str, Whole] = field(default_factory=dict, hash=False)
    values: dict[str, Whole] = field(default_factory=dict, hash=False)
    training: bool | None = None  # whether the task is one of `train_tasks`
    site_disk_bytes: Whole = 0  # the peak size of the site's working files
    server_disk_bytes: Whole = 0  # the peak size of the server's working files and saved models
    ahead_bytes: Whole = 0  # the part of a download's `wire_bytes` that crossed during the round before


@dataclass(frozen=True)
class Bypass:
    """A task or a result had content that was not streamed, and went by NVFlare's own transfer."""

    time: float  # when the task was handed out, or the result had arrived
    site: str
    task: str
    round: Whole | None
    direction: str
    nbytes: Whole
    content: str  # what most of the content was: CIPHERTEXTS, TENSORS or other VALUES


@dataclass(frozen=True)
class Handover:
    """A site gave a task to a trainer in a process of its own, and took its result back."""

    time: float
    site: str
    task: str
    round: Whole | None
    way: str  # FILES, or NVFLARE for NVFlare's own transfer
    seconds: float  # the time of both directions together; 0 where not known
    trainer_peak_bytes: Whole  # the trainer's peak memory; 0 where not known


@dataclass(frozen=True)
class Round:
    """The workflow has started a round."""

    time: float
    round: Whole


@dataclass(frozen=True)
class Timing:
    """A round has ended. The fields are the moments at which the server went from one part of the round to the next."""

    time: float
    round: Whole
    started: float
    received: float  # when the workflow took the last result
    aggregating: float
    aggregated: float
    saved_best: bool  # whether the server saved a best model just before aggregating


@dataclass(frozen=True)
class Unused:
    """The server is known not to have used a site's training result."""

    time: float
    site: str
    task: str
    round: Whole | None


@dataclass(frozen=True)
class Closed:
    """Our loop takes no more results for this round. The round's model is the mean of the results of `used`."""

    time: float
    round: Whole
    used: list[str] = field(hash=False)
    left_out: list[str] = field(hash=False)  # the sampled sites that are not in `used`


@dataclass(frozen=True)
class Update:
    """One site's part in a round's mean. A figure is None if it is not known. The last four are estimates."""

    weight: float | None = None  # the site's share of the mean
    count: float | None = None  # the NUM_STEPS_CURRENT_ROUND that the site gave
    update_norm: float | None = None
    agreement: float | None = None  # the cosine between the site's update and the weighted mean of the others
    likeness: float | None = None  # the plain mean of the update's cosines with each other site's update
    consistency: float | None = None  # the cosine with the same site's previous update


@dataclass(frozen=True)
class Updates:
    """A round's results have been averaged."""

    time: float
    round: Whole
    sites: dict[str, Update] = field(hash=False)


@dataclass(frozen=True)
class Gone:
    """The job no longer waits for this site."""

    time: float
    site: str
    reason: str


@dataclass(frozen=True)
class Kept:
    """The resume folder has this round."""

    time: float
    round: Whole


@dataclass(frozen=True)
class Resumed:
    """This job goes on with a run that an earlier one began."""

    time: float
    round: Whole  # the first round that this job runs
    why: str  # why the earlier job ended, if `submit` knew


@dataclass(frozen=True)
class Averaged:
    """The server's optimiser has left `count` more tensors, which the sites change, to plain averaging."""

    time: float
    count: Whole
    names: list[str] = field(hash=False)  # the names of the first hundred such tensors


@dataclass(frozen=True)
class HubModel:
    """The job's model, or its adapter's base, comes from this repository on the Hugging Face Hub."""

    time: float
    name: str
    commit: str
    subfolder: str | None


@dataclass(frozen=True)
class SiteModel:
    """What a site says of its own model has changed."""

    time: float
    site: str
    unchecked: str | None  # why the site's model could not be compared with the job's
    local_count: Whole  # how many tensors the site trains and keeps
    local: list[str] = field(hash=False)  # the names of the first hundred local tensors


@dataclass(frozen=True)
class Metrics:
    """The numeric metrics in a site's result, as its filters left them."""

    time: float
    site: str
    task: str
    round: Whole | None
    values: dict[str, float]


@dataclass(frozen=True)
class Failure:
    """A site's task failed or, if `fatal` is set, the whole job was stopped."""

    time: float
    site: str
    task: str
    round: Whole | None
    message: str
    fatal: bool
    # This is True if sites failed or went, so that another submission may get past a fatal failure. It is None for a
    # failure that is not fatal, and in an older journal.
    passing: bool | None = None


@dataclass(frozen=True)
class Unstreamed:
    """The job's models, or some of them, go by NVFlare's own transfer."""

    time: float
    why: str


@dataclass(frozen=True)
class NotAhead:
    """The model that a round makes, or the rest of it, is not sent ahead."""

    time: float
    round: Whole | None  # None for all the rounds of a workflow that is not our loop
    why: str


@dataclass(frozen=True)
class Aborting:
    """The job has been told to stop. Its process may be killed before it can record its end."""

    time: float


@dataclass(frozen=True)
class StopRequest:
    """An admin has asked the job to end after its current round."""

    time: float


@dataclass(frozen=True)
class Stopped:
    """The job has ended its rounds early at an admin's request. This round was its last."""

    time: float
    round: Whole


@dataclass(frozen=True)
class Ended:
    time: float
    status: str  # "finished", "aborted" or "failed"
    server_disk_bytes: Whole = 0


_OfSites = Progress | Transfer | Bypass | Handover | Unused | Metrics | Failure | Gone | SiteModel
_OfRounds = Round | NotAhead | Closed | Updates | Averaged | Kept | Timing | Stopped
_OfTheJob = Started | KeyMetrics | HubModel | Resumed | Unstreamed | StopRequest | Aborting | Ended
Record = _OfTheJob | _OfRounds | _OfSites
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Record)}


class Journal:
    """Appends records. No descriptor stays open, and a reader sees each record at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._copies: list[Path] = []
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        line = json.dumps({"version": JOURNAL_VERSION, "kind": type(record).__name__.lower(), **asdict(record)})
        with self._lock:
            for path in (self.path, *self._copies):
                with path.open("a", encoding="utf-8") as file:
                    file.write(line + "\n")

    def try_adding(self, record: Record) -> None:
        """Appends a record, and only warns if that fails: a journal that cannot be written must not stop a job."""
        try:
            self.add(record)
        except OSError as error:
            log.warning(f"cannot write {self.path}: {error}")

    def copy_to(self, path: Path) -> None:
        """Appends every record to `path` too, both the earlier records and those to come."""
        with self._lock, path.open("ab") as file:
            file.write(b"\n" + self.path.read_bytes())  # a crash may have cut the file's last line short
            self._copies.append(path)


def parse_record(line: bytes | str) -> Record | None:
    """Returns the record on a journal's line, or None if it is damaged or of a kind that this release does not know."""
    try:
        stored = parse_json(line, JOURNAL_NAME)
        if stored["version"] > JOURNAL_VERSION:
            raise TensorStreamError(
                f"{JOURNAL_NAME} has format version {stored['version']}; upgrade nvflare-tensor-stream to read it"
            )
        record: Record = msgspec.convert(stored, _KINDS[stored["kind"]])
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        return None
    return record


def was_aborted(records: Collection[Record | None]) -> bool:
    """Tells whether these records, of one job, show that it was told to stop before it had failed."""
    told = (isinstance(each, Aborting) or (isinstance(each, Ended) and each.status == "aborted") for each in records)
    return any(told) and not any(isinstance(each, Failure) and each.fatal for each in records)
