"""Stream model tensors in NVIDIA FLARE jobs. The names below load on first use, so importing this is cheap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .aggregation.aggregator import DiskAggregator
    from .aggregation.persistor import SafetensorsPersistor
    from .components.cleaner import ContextCleaner
    from .components.mx_filter import MXUnpackFilter
    from .components.receiver import TensorReceiver
    from .components.sender import TensorSender
    from .components.streamers import TensorClientStreamer, TensorServerStreamer
    from .errors import TensorStreamError
    from .provision import AllowListBuilder
    from .recipe import enable_streaming

PACKAGE = __name__
_HOMES = {
    "AllowListBuilder": "provision",
    "ContextCleaner": "components.cleaner",
    "DiskAggregator": "aggregation.aggregator",
    "MXUnpackFilter": "components.mx_filter",
    "SafetensorsPersistor": "aggregation.persistor",
    "TensorClientStreamer": "components.streamers",
    "TensorReceiver": "components.receiver",
    "TensorSender": "components.sender",
    "TensorServerStreamer": "components.streamers",
    "TensorStreamError": "errors",
    "enable_streaming": "recipe",
}
# The classes that a job config can name.
_JOB_CLASSES = tuple(name for name, home in _HOMES.items() if home.startswith(("aggregation.", "components.")))

__all__ = [
    "AllowListBuilder",
    "ContextCleaner",
    "DiskAggregator",
    "MXUnpackFilter",
    "SafetensorsPersistor",
    "TensorClientStreamer",
    "TensorReceiver",
    "TensorSender",
    "TensorServerStreamer",
    "TensorStreamError",
    "enable_streaming",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(__all__)}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
