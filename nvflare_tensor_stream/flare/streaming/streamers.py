"""The sender, the receiver and the cleaner in one component, with the names and arguments of NVFlare's streamers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from ... import PACKAGE
from ...errors import ConfigError
from ...options import Options, lists_options
from .cleaner import ContextCleaner
from .receiver import TensorReceiver
from .sender import TensorSender

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _OtherOptions(TypedDict, total=False):
    """A streamer's other keyword arguments, listed so that an editor can offer them."""

    codec: str | None
    bits: float | None
    exact: Sequence[str] | None
    resume: str | os.PathLike[str] | None
    keep_every: int | None
    cache: bool | str | os.PathLike[str] | None
    cache_bytes: int | None
    train_tasks: Sequence[str] | None
    timeout: float | None
    folder: str | os.PathLike[str] | None
    max_disk_bytes: int | None
    threads: int | None
    eager: bool | None
    chunk_bytes: int | None
    window: int | None
    max_bytes: int | None
    max_tensors: int | None


@lists_options
class TensorClientStreamer(TensorReceiver, TensorSender, ContextCleaner):
    """A client's sender, receiver and cleaner.

    `format` changes nothing, as tensors arrive in the form that they were sent in. `tensor_send_timeout` raises
    `timeout` if it is longer.
    """

    __module__ = PACKAGE

    # Export looks for the base class's arguments only where it sees both *args and **kwargs.
    def __init__(
        self,
        format: str | None = None,
        tasks: Sequence[str] | None = None,
        tensor_send_timeout: float | None = None,
        *args: Any,
        **kwargs: Unpack[_OtherOptions],
    ) -> None:
        super().__init__(*args, tasks=tasks, **kwargs)
        if not isinstance(format, str | None):
            raise ConfigError(f"format must be an exchange format such as 'pytorch' or 'numpy', not {format!r}")
        if tensor_send_timeout is not None and type(tensor_send_timeout) not in (int, float):
            raise ConfigError(f"tensor_send_timeout must be a number of seconds, not {tensor_send_timeout!r}")
        self.format = format
        self.tensor_send_timeout = tensor_send_timeout

    def _given(self) -> dict[str, Any]:
        given = super()._given()
        if self.timeout is None and (self.tensor_send_timeout or 0) > Options.timeout:
            given["timeout"] = self.tensor_send_timeout
        return given


@lists_options
class TensorServerStreamer(TensorClientStreamer):
    """The server's sender, receiver and cleaner. A client has the same three classes, which act for either end.

    No client waits for another, so `wait_send_task_data_all_clients_timeout` changes nothing.
    """

    __module__ = PACKAGE

    def __init__(
        self,
        format: str | None = None,
        tasks: Sequence[str] | None = None,
        tensor_send_timeout: float | None = None,
        wait_send_task_data_all_clients_timeout: float | None = None,
        *args: Any,
        **kwargs: Unpack[_OtherOptions],
    ) -> None:
        super().__init__(format, tasks, tensor_send_timeout, *args, **kwargs)
        self.wait_send_task_data_all_clients_timeout = wait_send_task_data_all_clients_timeout
