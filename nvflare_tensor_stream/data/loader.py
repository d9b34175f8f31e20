"""A loader that never ends, for rounds that are counted in steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from .validation import ValidationError, count

Batch = TypeVar("Batch")


class InfiniteDataLoader(Generic[Batch]):
    """Yields a loader's batches, and starts it over whenever it ends.

    A new pass that yields nothing is tried `max_retries` more times before the loader counts as empty. An exception
    in the loader is never retried: starting over at a bad batch would silently drop all the data behind it.
    """

    def __init__(self, data_loader: Iterable[Batch], max_retries: int = 1) -> None:
        kind = type(data_loader)
        # A bare iterator cannot start over. A loader that defines `__next__` itself also has a length.
        if isinstance(data_loader, Iterator) and not hasattr(kind, "__len__"):
            raise ValidationError(f"data_loader is a {kind.__name__}, which cannot start over; pass the loader itself")
        if isinstance(data_loader, str | bytes) or not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")):
            raise ValidationError(
                f"data_loader must be a DataLoader or another iterable of batches, not {kind.__name__}"
            )
        self.data_loader = data_loader
        self.max_retries = count("max_retries", max_retries)
        self.reset()

    @property
    def iteration_count(self) -> int:
        """The number of passes that have run to their end since the last `reset` or `iter`."""
        return self._passes

    def reset(self) -> None:
        # A pass begins at its first `next`, so a reset starts no worker processes.
        self._batches: Iterator[Batch] | None = None
        self._passes = 0

    def __iter__(self) -> InfiniteDataLoader[Batch]:
        self.reset()
        return self

    def __len__(self) -> int:
        return len(self.data_loader)  # type: ignore[arg-type]

    def __next__(self) -> Batch:
        try:
            if self._batches is not None:
                try:
                    return next(self._batches)
                except StopIteration:
                    self._batches = None
                    self._passes += 1
            for _ in range(1 + self.max_retries):
                self._batches = iter(self.data_loader)
                try:
                    return next(self._batches)
                except StopIteration:
                    self._batches = None
        except Exception as error:
            raise RuntimeError(f"the data loader failed with {type(error).__name__}: {error}") from error
        raise RuntimeError("the data loader is empty; with drop_last=True it needs at least one full batch")
