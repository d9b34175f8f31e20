"""Estimates a job's bytes, time, memory and disk. `python -m benchmarks.plan` holds the formulas to real runs.

Where the data decide, a constant has three values: the least that was seen, a likely one and the most.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from ..codecs import COMPACT, FINE, LOSSLESS, RAW, TABLE
from ..system.units import seconds_on_link
from .sizes import DTYPE_BYTES, ModelSize

PLAIN = "nvflare"
PLANNED_CODECS = (LOSSLESS, RAW, FINE, "mxfp4", COMPACT)
LEAST, LIKELY, MOST = range(3)
_MIB = 1 << 20

# Each lossy codec spends this many bits on a value of an update.
_BITS = {FINE: (7.0, 7.9, 8.4), "mxfp4": (3.5, 4.1, 4.7), COMPACT: (0.4, 1.2, 1.8)}
_COMPACT_BITS_WITH = {"sgd": (1.4, 2.4, 4.5), "adam": (2.2, 3.2, 5.0), "adagrad": (2.2, 3.2, 5.0)}
_LIKELY_BITS_OF_FINE_TUNING = 0.7  # what compact likely spends on fine-tuning a transformers model
# Many values of a 16-bit model do not change in a round, so its updates take this share of the bits.
_IF_NARROW = (0.2, 0.8, 1.0)
# A new adapter's steps are large at first, and travel in mxint8.
_LARGE_ROUNDS = 2
# `lossless` leaves these shares of an update and of a whole model. The key is the bytes of a value.
_OF_AN_UPDATE = {2: (0.05, 0.25, 0.85), 4: (0.4, 0.6, 0.85), 8: (0.5, 0.85, 1.0)}
_OF_A_MODEL = {2: (0.65, 0.8, 1.0), 4: (0.8, 0.9, 1.0), 8: (0.5, 0.95, 1.0)}
# An adapter's real size is this many times its guessed size.
_GUESS = (0.4, 1.0, 2.0)
_BYTES_A_TENSOR, _BYTES_A_TRANSFER = 100, 10_000  # overheads, with NVFlare's own messages

# These rates are in bytes of the model a second, on two cores. They are for a site's coding, the server's handling of
# results, and the server's saving.
_SITE_RATE, _RESULT_RATE, _SAVE_RATE = 0.5e9, 1.5e9, 0.5e9
_PLAIN_RATE, _PLAIN_SLEEPS = 0.3e9, 2.5

_SERVER_BYTES, _BYTES_A_SITE, _SITE_BYTES = 225 * _MIB, 10 * _MIB, 300 * _MIB
_BYTES_A_RANK = 32 * _MIB  # memory for the piece that a rank moves
_CODEC_BYTES, _TRANSFORMERS_BYTES = 65 * _MIB, 130 * _MIB  # memory for importing the codecs, and transformers
# NVFlare's own aggregator keeps this many copies of the model in the server's memory, and plain NVFlare adds some for
# each site.
_STOCK_COPIES, _PLAIN_COPIES_A_SITE = 4, (0.5, 2.5, 3.6)
_PLAIN_SITE_COPIES = (0.6, 1.2, 2.4)
_BUFFERS = {None: 0, "sgd": 1, "adagrad": 1, "adam": 2}
# The margins cover indexes, the journal, and files that are kept in whole blocks.
_DISK_MARGIN, _DISK_BYTES = 1.03, 64 << 10


@dataclass(frozen=True)
class PlannedJob:
    """The facts about a job that its costs depend on."""

    model: ModelSize
    sites: int
    rounds: int
    link: float  # each site's speed, in bits a second each way
    server_link: float = math.inf  # the server's speed, which all the sites share
    trained: float = 1.0  # the share of the model that changes
    training_seconds: float = 0.0
    new_adapter: bool = False
    cached: bool = False  # the sites have the first model
    external: bool = False  # each trainer is a process of its own
    optimizer: str | None = None  # the server's optimiser
    fp32_results: bool = False  # the trainers return a 16-bit model in fp32
    best_model: bool | None = None  # whether the server keeps a best model; if None, only the case MOST counts one
    carries_its_start: bool = False  # the job may have its checkpoint packed into it
    ranks: int = 1  # the processes over which a site shards the model
    keep_every: int | None = None

    @property
    def site_rate(self) -> float:
        return min(self.link, self.server_link / self.sites)

    @property
    def width(self) -> int:
        """The bytes of a value."""
        return DTYPE_BYTES.get(self.model.dtype, 4)

    @property
    def widening(self) -> int:
        """The ratio of a result's size to its task's."""
        return 2 if self.fp32_results and self.width == 2 else 1

    @property
    def kept_models(self) -> int:
        """How many rounds' models `keep_every` keeps."""
        return self.rounds // self.keep_every if self.keep_every else 0

    def saved_models(self, case: int) -> int:
        return 1 + (case == MOST if self.best_model is None else self.best_model)


class Costs(NamedTuple):
    """A job's estimated costs. Bytes sent count all sites, both ways. A site's memory leaves out its trainer's."""

    first_round_bytes: float
    first_round_seconds: float
    round_bytes: float
    round_seconds: float
    job_bytes: float
    job_seconds: float
    server_memory_bytes: float
    server_disk_bytes: float
    site_memory_bytes: float
    site_disk_bytes: float


class _RoundBytes(NamedTuple):
    """The bytes that one site downloads and uploads in a round."""

    down: float
    up: float


def costs(job: PlannedJob, codec: str, case: int = LIKELY) -> Costs:
    """Returns a job's costs with a codec, or with NVFlare alone for `PLAIN`. `case` is `LEAST`, `LIKELY` or `MOST`."""
    if codec == PLAIN:
        first = early = later = _RoundBytes(*(_sent(job, case, n * job.model.named_bytes) for n in (1, job.widening)))
    else:
        later = _updates(job, codec, case)
        early = _updates(job, FINE, case) if job.new_adapter and TABLE[codec].lossy else later
        first = _RoundBytes(_first_download(job, codec, case), early.up)
    earlies = min(job.rounds, _LARGE_ROUNDS) - 1
    counts = (1, earlies, job.rounds - 1 - earlies)
    sent = [job.sites * sum(each) for each in (first, early, later)]
    seconds = [_seconds(job, codec, each) for each in (early, early, later)]
    if codec != PLAIN:  # nothing goes ahead of the first round
        seconds[0] += max(seconds_on_link(first.down, job.site_rate), _site_work(job))
    job_bytes, job_seconds = (sum(map(operator.mul, counts, figures)) for figures in (sent, seconds))
    room = _plain_room(job, case) if codec == PLAIN else _room(job, codec, case)
    return Costs(sent[0], seconds[0], sent[2], seconds[2], job_bytes, job_seconds, *room)


def recommended(job: PlannedJob) -> str:
    """Returns the most exact codec whose job takes little longer than the fastest's: 15%, or 2 s a round."""
    seconds = {codec: costs(job, codec).job_seconds for codec in PLANNED_CODECS}
    fastest = min(seconds.values())
    return next(codec for codec in PLANNED_CODECS if seconds[codec] <= max(1.15 * fastest, fastest + 2 * job.rounds))


def stock_server_bytes(job: PlannedJob) -> float:
    """Returns the memory of a server that streams, but has NVFlare's own aggregator and persistor."""
    return _SERVER_BYTES + _STOCK_COPIES * job.model.named_bytes


def rank_bytes(job: PlannedJob) -> float:
    """Returns one rank's share of the model's weights or, for a new adapter, of its base model's."""
    return max(job.model.nbytes, job.model.start_bytes * job.new_adapter) / job.ranks


def resume_folder_bytes(job: PlannedJob) -> float:
    """Returns a resume folder's size: two rounds while one replaces the other, and the models of `keep_every`."""
    return _on_disk(
        job, (2 * job.saved_models(MOST) + job.kept_models) * job.model.named_bytes + 2 * _server_state(job)
    )


def server_pod_bytes(job: PlannedJob, codec: str) -> float:
    """Returns the disk that the server's job needs in a pod, which also holds its checkpoint and a zip of its result.

    NVFlare makes the zip once the working files have gone. The zip has each saved model twice, as a file and in a
    folder, and the starting checkpoint if that came with the job.
    """
    saved, start = (job.saved_models(MOST) + job.kept_models) * job.model.named_bytes, job.model.start_bytes
    packed = _on_disk(job, 3 * saved) + job.carries_its_start * start
    return _DISK_MARGIN * start + max(_on_disk(job, _server_disk(job, codec, MOST)), packed)


def _on_disk(job: PlannedJob, nbytes: float) -> float:
    return _DISK_MARGIN * _scale(job, MOST) * nbytes + _DISK_BYTES


def _scale(job: PlannedJob, case: int) -> float:
    return _GUESS[case] if job.model.guessed else 1.0


def _sent(job: PlannedJob, case: int, nbytes: float) -> float:
    return _scale(job, case) * nbytes + _BYTES_A_TRANSFER + _BYTES_A_TENSOR * len(job.model.tensors)


def _first_download(job: PlannedJob, codec: str, case: int) -> float:
    share = 0 if job.cached else 1 if codec == RAW else _OF_A_MODEL[job.width][case]
    return _sent(job, case, share * sum(tensor.nbytes for tensor in job.model.tensors if not tensor.zero))


def _updates(job: PlannedJob, codec: str, case: int) -> _RoundBytes:
    down, up = (_update_bytes(job, codec, case, widening) for widening in (1, job.widening))
    return _RoundBytes(_sent(job, case, down), _sent(job, case, up))


def _update_bytes(job: PlannedJob, codec: str, case: int, widening: int = 1) -> float:
    model, width = job.model, widening * job.width
    exact = widening * (1 if codec == RAW else _OF_AN_UPDATE[width][case])
    if not TABLE[codec].lossy:
        return job.trained * exact * model.nbytes
    bits = _BITS[codec][case]
    if codec == COMPACT and job.optimizer:
        bits = _COMPACT_BITS_WITH[job.optimizer][case]
    elif codec == COMPACT and case == LIKELY and model.of_transformers and not job.new_adapter:
        bits = _LIKELY_BITS_OF_FINE_TUNING
    packed = model.quantisable.values * bits / 8 * (_IF_NARROW[case] if width == 2 else 1)
    return job.trained * (packed + exact * (model.nbytes - model.quantisable.nbytes))


def _seconds(job: PlannedJob, codec: str, round: _RoundBytes) -> float:
    """Returns a round's time. A transfer takes as long as the slowest of a site's link, the server's and the CPUs.

    NVFlare sends one way after the other. With sending ahead, the next download crosses beside the upload, and the
    site then still has to load it.
    """
    down, up = (seconds_on_link(nbytes, job.site_rate) for nbytes in round)
    saving = job.model.named_bytes / _SAVE_RATE
    if codec == PLAIN:
        work = job.sites * job.model.named_bytes / _PLAIN_RATE
        return job.training_seconds + max(down, work) + max(up, work) + _PLAIN_SLEEPS + saving
    folding = job.sites * job.trained * job.model.nbytes / _RESULT_RATE
    return job.training_seconds + max(down, up, 2 * _site_work(job), folding) + _site_work(job) + saving


def _site_work(job: PlannedJob) -> float:
    """Returns the seconds in which a site codes one transfer."""
    return job.trained * job.model.nbytes / _SITE_RATE


def _server_state(job: PlannedJob) -> float:
    """Returns the bytes of the optimiser's buffers, in fp32, and of what rounding to 16 bits has lost."""
    remainder = 2 if job.width == 2 else 0
    return job.trained * job.model.named_bytes / job.width * (4 * _BUFFERS[job.optimizer] + remainder)


def _room(job: PlannedJob, codec: str, case: int) -> tuple[float, float, float, float]:
    """Returns the server's memory and disk, and then a site's memory and disk."""
    memory = _SERVER_BYTES + _BYTES_A_SITE * job.sites + (0 if codec == RAW else _CODEC_BYTES)
    memory += _TRANSFORMERS_BYTES if job.model.of_transformers else 0
    site = _SITE_BYTES + (job.ranks * _BYTES_A_RANK if job.ranks > 1 else 0)
    return memory, _on_disk(job, _server_disk(job, codec, case)), site, _on_disk(job, _site_disk(job))


def _server_disk(job: PlannedJob, codec: str, case: int) -> float:
    """Returns the server's disk. It must not fall short, so every update is taken to be as large as it can be."""
    model, trained = job.model, job.trained * job.model.nbytes
    # The server holds the saved models and the next one, the starting checkpoint if it had to be converted, and the old
    # and the new state.
    nbytes: float = (job.saved_models(case) + job.kept_models + 1) * model.named_bytes
    nbytes += (model.nbytes if model.rewritten else 0) + 2 * _server_state(job)
    step = _update_bytes(job, FINE if job.new_adapter and TABLE[codec].lossy else codec, MOST)
    # The sites' replica is the saved model itself. With a lossy codec it is separate, and has the next one beside it.
    nbytes += (model.nbytes + trained if TABLE[codec].lossy else 0) + (0 if codec == RAW else step)
    result = job.widening * model.nbytes if job.widening > 1 else step
    return nbytes + job.sites * result


def _site_disk(job: PlannedJob) -> float:
    """Returns the bytes of a site's copy of the model, what it fetches ahead, and an external trainer's result."""
    model = job.model
    result = job.widening * model.nbytes * (job.trained if job.widening == job.ranks == 1 else 1)
    return (1 + job.trained) * model.named_bytes + (result if job.external else 0)


def _plain_room(job: PlannedJob, case: int) -> tuple[float, float, float, float]:
    nbytes = _scale(job, case) * job.model.named_bytes
    server = _SERVER_BYTES + (_STOCK_COPIES + _PLAIN_COPIES_A_SITE[case] * job.widening * job.sites) * nbytes
    server += _TRANSFORMERS_BYTES if job.model.of_transformers else 0
    disk = _on_disk(job, job.saved_models(case) * job.model.named_bytes)
    return server, disk, _SITE_BYTES + (_PLAIN_SITE_COPIES[case] + (job.ranks > 1)) * nbytes, 0  # rank 0 gathers one
