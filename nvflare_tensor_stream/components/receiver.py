"""`TensorReceiver`."""

from ..recipe import PACKAGE
from .base import StreamComponent


class TensorReceiver(StreamComponent):
    """Rebuilds incoming tensors, all or nothing, before this site's filters run."""

    __module__ = PACKAGE
    roles = ("receiver",)
