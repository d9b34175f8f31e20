"""Our messages on NVFlare's connections.

They go as plain bytes on the core cell. Its stream layer is less than half as fast, and buffers without bound.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.message import Message

from ..errors import Retry
from ..wire import message
from .channel import Link

log = logging.getLogger(__name__)

CHANNEL = "nvflare_tensor_stream"


def cell_link(cell: Any, target: str, topic: str) -> Link:
    def send(request: bytearray, timeout: float) -> Any:
        reply = cell.core_cell.send_request(
            channel=CHANNEL, topic=topic, target=target, request=Message({}, request), timeout=timeout, optional=True
        )
        code = reply.get_header(MessageHeaderKey.RETURN_CODE)
        if code != ReturnCode.OK or not isinstance(reply.payload, bytes | bytearray | memoryview):
            raise Retry(f"NVFlare reports {code}")
        return reply.payload

    return send


def serve(cell: Any, topic: str, answer: Callable[[str, Any], bytearray]) -> None:
    """Calls `answer(origin, request)`. In a secure federation NVFlare has checked the origin against its token."""

    def on_request(request: Message) -> Message:
        origin = str(request.get_header(MessageHeaderKey.ORIGIN))
        try:
            reply = answer(origin, request.payload)
        except Exception as error:  # left to NVFlare, it would look like a lost message, and be retried for minutes
            log.exception("failed to answer %s", origin)
            reply = message.Message({"error": f"{type(error).__name__}; see the server's log"}).pack()
        return Message({MessageHeaderKey.RETURN_CODE: ReturnCode.OK}, reply)

    cell.core_cell.register_request_cb(channel=CHANNEL, topic=topic, cb=on_request)
