"""The processes of one trainer, and how they agree. With a single process nothing is sent."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import ConfigError, RankError

T = TypeVar("T")

# A rank waits for its next task for as long as the other sites train. A rank that has gone is noticed at once.
_PATIENCE = timedelta(days=365)
_FIRST_FAILURE = "nvflare_tensor_stream/first_failure"  # a key in the store that all ranks share


class Ranks:
    """The group of a trainer's processes. Every rank has to make the same calls in the same order.

    The ranks talk in a gloo group of their own, since the script's group may be one for GPUs, with a short timeout.
    """

    def __init__(self) -> None:
        self.rank, self.size, self._group = 0, 1, None
        self.call = ""  # the function of `client` that this rank is in

    def join(self) -> None:
        """Finds the other ranks. Under torchrun it starts the default process group, unless the script has."""
        if self._group is not None or not dist.is_available():
            return
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if "RANK" not in os.environ:
                raise ConfigError("this process is one of several, and has no RANK; start the trainer with torchrun")
            dist.init_process_group()
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
            sys.excepthook = partial(self._report, sys.excepthook, dist.distributed_c10d._get_default_store())  # noqa: SLF001

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and returns all their results. If `work` raises on one rank, all ranks raise."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            # The text of any other error may quote the site's data, and the next rank's message may leave the site.
            text = f": {error}" if isinstance(error, ConfigError) else ""
            with contextlib.suppress(RankError):
                self._share((f"rank {self.rank} failed with {type(error).__name__}{text}", self.call, None))
            raise
        failures, calls, results = zip(*self._share((None, self.call, result)), strict=True)
        for failure in filter(None, failures):
            raise RankError(failure)
        for rank in (rank for rank, call in enumerate(calls) if call != calls[0]):
            raise ConfigError(
                f"rank 0 called client.{calls[0]} while rank {rank} called client.{calls[rank]}. Every rank has to "
                "make the same calls"
            )
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on every rank."""
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        return results[0]

    def send(self, tensor: Any, peer: int) -> None:
        with _naming(peer):
            dist.send(tensor.cpu().contiguous().view(-1).view(torch.uint8), peer, self._group)

    def receive(self, shape: tuple[int, ...], dtype: Any, peer: int) -> Any:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        with _naming(peer):
            dist.recv(tensor.view(-1).view(torch.uint8), peer, self._group)
        return tensor

    def _report(self, stock: Callable[..., Any], store: Any, kind: type, error: BaseException, trace: Any) -> None:
        """Prints an uncaught error, or the rank that caused it. The job process sees only its own node's output."""
        own, cause = f"rank {self.rank} failed with {kind.__name__}", None
        with contextlib.suppress(RuntimeError):  # the store has gone with node 0
            if kind is RuntimeError and not store.check([_FIRST_FAILURE]):
                own = next((f"rank {peer} has gone" for peer in range(self.size) if self._has_gone(peer)), own)
            cause = store.compare_set(_FIRST_FAILURE, "", own).decode()
        if issubclass(kind, RuntimeError) and cause and not cause.startswith(f"rank {self.rank} "):
            kind, error = RankError, RankError(cause).with_traceback(trace)
        stock(kind, error, trace)

    def _has_gone(self, peer: int) -> bool:
        try:
            return peer != self.rank and dist.irecv(torch.empty(1, device="cpu"), peer, self._group, tag=1) is None
        except RuntimeError:  # gloo refuses at once to receive on a connection that has closed
            return True

    def _share(self, own: Any) -> list[Any]:
        """Returns every rank's value. All values go through rank 0, so that it can tell which rank has gone."""
        if self.rank:
            self._send_value(own, 0)
            return list(self._receive_value(0))
        values = [own]
        for peer in range(1, self.size):
            try:
                values.append(self._receive_value(peer))
            except RankError as error:
                values.append((str(error), "", None))
        for peer in range(1, self.size):
            with contextlib.suppress(RankError):  # the next call finds that the peer has gone
                self._send_value(values, peer)
        return values

    def _send_value(self, value: Any, peer: int) -> None:
        with _naming(peer):
            dist.send_object_list([value], peer, self._group, torch.device("cpu"))

    def _receive_value(self, peer: int) -> Any:
        values = [None]
        with _naming(peer):
            dist.recv_object_list(values, peer, self._group, torch.device("cpu"))
        return values[0]


@contextlib.contextmanager
def _naming(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError:  # gloo's error for a connection that has closed
        raise RankError(f"rank {peer} has gone") from None
