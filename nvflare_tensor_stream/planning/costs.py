"""The formulas for a job's bytes, time, memory and disk. `python -m benchmarks.plan` holds them to real runs.

Where the data decide, a constant has three values: the least that was seen, a likely one and the most.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from ..codecs import COMPACT, FINE, RAW
from ..system.units import seconds_on_link
from ..transfer.link.window import SLOW_RATE
from .sizes import WIDTHS, Model

PLAIN = "nvflare"
CODECS = (RAW, FINE, "mxfp4", COMPACT)
LEAST, LIKELY, MOST = range(3)
_MIB = 1 << 20

# Bits for each value of an update. Few values of a 16-bit model change in a round, so that can take far fewer.
_BITS = {FINE: (7.0, 7.9, 8.4), "mxfp4": (3.5, 4.1, 4.7), COMPACT: (0.4, 1.0, 1.8)}
_LEAST_BITS_IF_NARROW = {FINE: 1.0, "mxfp4": 0.8, COMPACT: 0.3}
_COMPACT_BITS_WITH = {"sgd": (1.4, 2.4, 4.5), "adam": (2.2, 3.0, 5.0), "adagrad": (2.2, 3.0, 5.0)}
# A new adapter's steps are large at first, and travel in mxint8.
_LARGE_ROUNDS = 2
# What compression leaves of an exact update on a slow link, and of a whole model, by the bytes of a value.
_OF_AN_UPDATE = {2: (0.05, 0.3, 0.85), 4: (0.5, 0.72, 0.9), 8: (0.5, 0.85, 1.0)}
_OF_A_MODEL = {2: (0.65, 0.8, 1.0), 4: (0.8, 0.9, 1.0), 8: (0.5, 0.95, 1.0)}
_JUDGED_SECONDS = 0.5
# A guessed adapter's size, over the guess.
_GUESS = (0.4, 1.0, 2.0)
_BYTES_A_TENSOR, _BYTES_A_TRANSFER = 100, 1000

# Bytes of the model a second, on two cores: a site's coding, the server's handling of results, and its saving.
_SITE_RATE, _RESULT_RATE, _SAVE_RATE = 0.5e9, 1.5e9, 0.5e9
_PLAIN_RATE, _PLAIN_SLEEPS = 0.3e9, 2.5

_PROCESS_BYTES, _BYTES_A_SITE, _TRANSFORMERS_BYTES = 280 * _MIB, 15 * _MIB, 150 * _MIB
# Copies of the model in the server's memory with NVFlare's own aggregator: in all, and for each site.
_STOCK_COPIES, _PLAIN_COPIES_A_SITE = 4, (0.5, 2.0, 3.2)
_PLAIN_SITE_COPIES = (0.6, 1.2, 2.4)
_BUFFERS = {None: 0, "sgd": 1, "adagrad": 1, "adam": 2}
# Indexes, the journal, and files that are kept in whole blocks.
_DISK_MARGIN, _DISK_BYTES = 1.03, 64 << 10


@dataclass(frozen=True)
class Job:
    model: Model
    sites: int
    rounds: int
    link: float  # each site's, in bits a second each way
    server_link: float = math.inf  # shared by all the sites
    trained: float = 1.0  # the share of the model that changes
    training_seconds: float = 0.0
    new_adapter: bool = False
    cached: bool = False  # the sites have the first model
    external: bool = False  # each trainer is a process of its own
    optimizer: str | None = None  # the server's
    best_model: bool = True  # the server keeps one

    @property
    def site_rate(self) -> float:
        return min(self.link, self.server_link / self.sites)

    @property
    def is_slow(self) -> bool:
        """Whether exact transfers are compressed. A short one ends before its link has been judged."""
        return self.site_rate < 8 * SLOW_RATE and seconds_on_link(self.model.nbytes, self.site_rate) > _JUDGED_SECONDS


class Costs(NamedTuple):
    """Bytes are those of all sites, in both directions. A site's memory is what it needs beside its trainer's."""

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


class _Round(NamedTuple):
    """One site's bytes."""

    down: float
    up: float


def costs(job: Job, codec: str, case: int = LIKELY) -> Costs:
    if codec == PLAIN:
        whole = _scale(job, case) * job.model.named_bytes
        first = early = later = _Round(whole, whole)
    else:
        step = _update_bytes(job, codec, case)
        large = _update_bytes(job, FINE, case) if job.new_adapter and codec != RAW else step
        first, early, later = _Round(_first_download(job, case), large), _Round(large, large), _Round(step, step)
    earlies = min(job.rounds, _LARGE_ROUNDS) - 1
    counts = (1, earlies, job.rounds - 1 - earlies)
    sent = [job.sites * sum(each) for each in (first, early, later)]
    seconds = [_seconds(job, codec, each) for each in (first, early, later)]
    job_bytes, job_seconds = (sum(map(operator.mul, counts, figures)) for figures in (sent, seconds))
    room = _plain_room(job, case) if codec == PLAIN else _room(job, codec, case)
    return Costs(sent[0], seconds[0], sent[2], seconds[2], job_bytes, job_seconds, *room)


def recommended(job: Job) -> str:
    """The most exact codec whose job takes little longer than the fastest's: 15%, or 2 s a round."""
    seconds = {codec: costs(job, codec).job_seconds for codec in CODECS}
    fastest = min(seconds.values())
    return next(codec for codec in CODECS if seconds[codec] <= max(1.15 * fastest, fastest + 2 * job.rounds))


def stock_server_bytes(job: Job) -> float:
    """The memory of a server that streams, but has NVFlare's own aggregator and persistor."""
    return _PROCESS_BYTES + _STOCK_COPIES * job.model.named_bytes


def resume_folder_bytes(job: Job) -> float:
    """It holds two rounds while one replaces the other."""
    a_round = (1 + job.best_model) * job.model.named_bytes + _server_state(job)
    return _on_disk(job, 2 * a_round)


def _on_disk(job: Job, nbytes: float) -> float:
    return _DISK_MARGIN * _scale(job, MOST) * nbytes + _DISK_BYTES


def _scale(job: Job, case: int) -> float:
    return _GUESS[case] if job.model.guessed else 1.0


def _width(job: Job) -> int:
    return WIDTHS.get(job.model.dtype, 4)


def _overhead(job: Job) -> float:
    return _BYTES_A_TRANSFER + _BYTES_A_TENSOR * len(job.model.tensors)


def _first_download(job: Job, case: int) -> float:
    share = 0 if job.cached else _OF_A_MODEL[_width(job)][case] if job.is_slow else 1
    return _scale(job, case) * share * job.model.nbytes + _overhead(job)


def _update_bytes(job: Job, codec: str, case: int) -> float:
    model, exact = job.model, _OF_AN_UPDATE[_width(job)][case] if job.is_slow else 1
    nbytes = exact * model.nbytes
    if codec != RAW:
        bits = (_COMPACT_BITS_WITH[job.optimizer] if codec == COMPACT and job.optimizer else _BITS[codec])[case]
        if case == LEAST and _width(job) == 2:
            bits = _LEAST_BITS_IF_NARROW[codec]
        nbytes += model.quantisable.values * bits / 8 - exact * model.quantisable.nbytes
    return _scale(job, case) * job.trained * nbytes + _overhead(job)


def _seconds(job: Job, codec: str, round: _Round) -> float:
    """Each way takes as long as the slowest of a site's link, the server's link and the CPUs."""
    model = job.model
    if codec == PLAIN:
        work, rest = job.sites * model.named_bytes / _PLAIN_RATE, _PLAIN_SLEEPS + model.named_bytes / _SAVE_RATE
    else:
        changed = job.trained * model.nbytes
        work, rest = changed / _SITE_RATE, max(model.named_bytes / _SAVE_RATE, job.sites * changed / _RESULT_RATE)
    return job.training_seconds + sum(max(seconds_on_link(nbytes, job.site_rate), work) for nbytes in round) + rest


def _server_state(job: Job) -> float:
    """The optimiser's buffers, in fp32, and what rounding to 16 bits has lost."""
    return job.trained * job.model.values * (4 * _BUFFERS[job.optimizer] + 2 * (_width(job) == 2))


def _room(job: Job, codec: str, case: int) -> tuple[float, float, float, float]:
    """Disk is never to fall short, so it always takes the most that the data can ask."""
    model, trained, scale = job.model, job.trained * job.model.nbytes, _scale(job, MOST)
    # The old and the new global model, the best one, and the start if it had to be converted.
    server = (2 + job.best_model) * model.named_bytes + model.rewritten * model.nbytes + 2 * _server_state(job)
    if codec == RAW:
        # The sites' results. The copy that the sites hold is kept of what is frozen, and on a slow link of all.
        server += job.sites * trained + model.nbytes - trained
        server += trained + _update_bytes(job, RAW, MOST) / scale if job.is_slow else 0
    else:
        # The copy that the sites hold, the step to it, and the sites' results, which stay packed.
        packed = _update_bytes(job, FINE if job.new_adapter else codec, MOST) / scale
        server += model.nbytes + (job.sites + 1) * packed
    # A site has its copy, and then either the result or one tensor that is being replaced.
    replaced = model.largest_bytes if codec != RAW or job.is_slow else 0
    site = model.nbytes + max(trained if job.external else 0, replaced)
    memory = _PROCESS_BYTES + _BYTES_A_SITE * job.sites + _TRANSFORMERS_BYTES * model.of_transformers
    return memory, _on_disk(job, server), _PROCESS_BYTES, _on_disk(job, site)


def _plain_room(job: Job, case: int) -> tuple[float, float, float, float]:
    nbytes = _scale(job, case) * job.model.named_bytes
    server = _PROCESS_BYTES + (_STOCK_COPIES + _PLAIN_COPIES_A_SITE[case] * job.sites) * nbytes
    disk = _on_disk(job, (1 + job.best_model) * job.model.named_bytes)
    return server, disk, _PROCESS_BYTES + _PLAIN_SITE_COPIES[case] * nbytes, 0
