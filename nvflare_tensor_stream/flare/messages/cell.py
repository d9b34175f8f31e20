"""Carries this package's messages over NVFlare's connections.

They go as plain bytes on the core cell. NVFlare's stream layer is less than half as fast, and buffers without bound.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.message import Message

from ...errors import Retry
from ...transfer.client.client import Send
from ...wire.calls import DOWN, UP
from ..patches import pacing, streaming

CHANNEL = "nvflare_tensor_stream"
TOPICS = {DOWN: "task_data", UP: "task_result"}
_TASK_WAITING = "task_waiting"


def cell_link(cell: Any, target: str, topic: str) -> Send:
    """Returns a function that sends a request to `target` and returns the reply, or raises `Retry`."""

    def send(request: bytearray, timeout: float) -> Any:
        reply = streaming.call(cell, CHANNEL, topic, target, Message({}, request), timeout)
        code = reply.get_header(MessageHeaderKey.RETURN_CODE)
        if code != ReturnCode.OK or not isinstance(reply.payload, bytes | bytearray | memoryview):
            raise Retry(f"NVFlare reports {code}")
        return reply.payload

    return send


def serve(cell: Any, topic: str, answer: Callable[[str, Any], bytearray]) -> None:
    """Answers requests with `answer(origin, request)`. In a secure federation NVFlare checks the origin's token."""

    def on_request(request: Message) -> Message:
        origin = str(request.get_header(MessageHeaderKey.ORIGIN))
        return Message({MessageHeaderKey.RETURN_CODE: ReturnCode.OK}, answer(origin, request.payload))

    streaming.listen(cell, CHANNEL, topic, on_request)


def call_clients(cell: Any, targets: list[str]) -> None:
    """Tells the job cells in `targets` that a task is waiting. The message is empty, and is not answered."""
    if targets:
        pacing.notify(cell, CHANNEL, _TASK_WAITING, targets)


def listen_for_calls(cell: Any, on_call: Callable[[], None]) -> None:
    streaming.listen(cell, CHANNEL, _TASK_WAITING, lambda _: on_call())
