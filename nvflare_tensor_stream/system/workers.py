"""The pool of threads that encodes, decodes and folds.

Whoever needs the result of a job that no thread has started runs it. So a job may wait for jobs of its own without
deadlock, and a pool of one needs no thread at all. Work is always cut in the same way, and results are used in order,
so the number of threads never changes a bit of the results.
"""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

from . import cgroups, pulse

T = TypeVar("T")
R = TypeVar("R")

# One transfer or fold works on at most this many bytes of tensors at once, unless a single job has more.
BUDGET_BYTES = 64 << 20
# A smaller job is mostly Python, and threads would only take turns at the GIL.
LEAST_JOB_BYTES = 256 << 10
# The budget has work for no more threads than this, and each thread takes a few MiB.
_MOST_DEFAULT_THREADS = 16
_MOST_WAITING_JOBS = 64
_IDLE_SECONDS = 1.0


def usable_cpus(root: Path = Path("/")) -> int:
    """Counts the CPUs that this process may run on, or fewer if its container has a quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in cgroups.folders("cpu", root):
        share = cgroups.numbers(folder, "cpu.max") or cgroups.numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2 and min(share) > 0:
            counts.append(math.ceil(share[0] / share[1]))
    return min(counts)


class PoolJob(Generic[T]):
    """A call that runs at most once, on whichever thread takes it first. `nbytes` is the size of its data."""

    __slots__ = ("_error", "_finished", "_unstarted", "_value", "nbytes")

    def __init__(self, work: Callable[[], T], nbytes: int) -> None:
        self.nbytes = nbytes
        self._unstarted = [work]  # the thread that pops the work owns the job
        self._value: T | None = None
        self._error: BaseException | None = None
        self._finished = threading.Lock()
        self._finished.acquire()

    @property
    def done(self) -> bool:
        return not self._finished.locked()

    def run(self, *, cancelled: bool = False) -> None:
        """Runs the job, or with `cancelled` only marks it done. Does nothing if a thread has already started it."""
        try:
            work = self._unstarted.pop()
        except IndexError:
            return
        try:
            self._value = None if cancelled else work()
        except BaseException as error:
            self._error = error
        del work
        pulse.beat()
        self._finished.release()

    def wait(self) -> None:
        with self._finished:
            pass

    def result(self) -> T:
        """Returns the job's value or raises its error, running the job if no thread has. Call this only once."""
        self.run()
        self.wait()
        value, self._value = self._value, None
        if self._error:
            raise self._error
        return cast(T, value)


class Workers:
    """A pool whose threads start when there is work and end when idle. As daemons, they never delay an exit."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Callers that may be many, such as one for each site, take turns. More at once would only take more memory.
        self.turns = threading.Semaphore(threads)
        self._jobs: SimpleQueue[PoolJob[Any]] = SimpleQueue()
        self._running = 0
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], T], nbytes: int) -> PoolJob[T]:
        """Returns a job for `work`, and queues it if it is worth a thread. A smaller job runs in its `result`."""
        job = PoolJob(work, nbytes)
        if self.takes(nbytes):
            with self._lock:
                self._jobs.put(job)
                if self._running < self.threads:
                    self._running += 1
                    threading.Thread(target=self._serve, name="tensor_stream", daemon=True).start()
        return job

    def takes(self, nbytes: int) -> bool:
        return self.threads > 1 and nbytes >= LEAST_JOB_BYTES

    def is_full(self, jobs: Iterable[PoolJob[Any]]) -> bool:
        """Tells whether the jobs are enough to keep every thread busy, or use up the budget."""
        sizes = [job.nbytes for job in jobs if job.nbytes >= LEAST_JOB_BYTES]
        return len(sizes) >= 2 * self.threads or sum(sizes) >= BUDGET_BYTES

    def map(self, work: Callable[[T], R], items: Iterable[T], size: Callable[[T], int]) -> Generator[R, None, None]:
        """Yields `work(item)` in order, working a little ahead. An error is raised once no other item is running."""
        waiting: deque[PoolJob[R]] = deque()
        try:
            for item in items:
                if not (self.takes(nbytes := size(item)) or waiting):
                    yield work(item)
                    pulse.beat()
                    continue
                waiting.append(self.submit(partial(work, item), nbytes))
                while waiting and (
                    not self.takes(waiting[0].nbytes) or len(waiting) > _MOST_WAITING_JOBS or self.is_full(waiting)
                ):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except Exception:
            stop(waiting)
            raise
        finally:
            for job in waiting:
                job.run(cancelled=True)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS).run()
            except Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._running -= 1
                        return


def stop(jobs: Iterable[PoolJob[Any]]) -> None:
    """Cancels the jobs that have not started, and waits for the others."""
    jobs = list(jobs)
    for job in jobs:
        job.run(cancelled=True)
    for job in jobs:
        job.wait()


@cache
def workers(threads: int | None = None) -> Workers:
    """Returns the pool that all of a process's transfers and folds share."""
    return Workers(threads or min(usable_cpus(), _MOST_DEFAULT_THREADS))
