"""`ContextCleaner`."""

from ..recipe import PACKAGE
from .base import StreamComponent


class ContextCleaner(StreamComponent):
    """Lets go of a task's tensors as soon as it is over, and hands the memory back to the system."""

    __module__ = PACKAGE
    roles = ("cleaner",)
