"""`TensorSender`."""

from ..recipe import PACKAGE
from .base import StreamComponent


class TensorSender(StreamComponent):
    """Streams this site's outgoing tensors once its filters have run: task data on the server, results on a client."""

    __module__ = PACKAGE
    roles = ("sender",)
