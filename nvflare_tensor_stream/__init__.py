"""Stream model tensors in NVIDIA FLARE jobs. The names below load on first use, so importing this is cheap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import TensorStreamError
    from .flare.aggregation.aggregator import DiskAggregator
    from .flare.aggregation.persistor import SafetensorsPersistor
    from .flare.aggregation.quorum import QuorumFedAvg
    from .flare.components.cleaner import ContextCleaner
    from .flare.components.mx_filter import MXUnpackFilter
    from .flare.components.receiver import TensorReceiver
    from .flare.components.sender import TensorSender
    from .flare.components.streamers import TensorClientStreamer, TensorServerStreamer
    from .flare.fedavg_recipe import StreamingFedAvgRecipe
    from .flare.provision import AllowListBuilder
    from .flare.recipe import enable_streaming

__version__ = "0.2.0"

PACKAGE = __name__
_HOMES = {
    "AllowListBuilder": "flare.provision",
    "ContextCleaner": "flare.components.cleaner",
    "DiskAggregator": "flare.aggregation.aggregator",
    "MXUnpackFilter": "flare.components.mx_filter",
    "QuorumFedAvg": "flare.aggregation.quorum",
    "SafetensorsPersistor": "flare.aggregation.persistor",
    "StreamingFedAvgRecipe": "flare.fedavg_recipe",
    "TensorClientStreamer": "flare.components.streamers",
    "TensorReceiver": "flare.components.receiver",
    "TensorSender": "flare.components.sender",
    "TensorServerStreamer": "flare.components.streamers",
    "TensorStreamError": "errors",
    "enable_streaming": "flare.recipe",
}
# The classes that a job config can name.
_JOB_CLASSES = tuple(
    name for name, home in _HOMES.items() if home.startswith(("flare.aggregation.", "flare.components."))
)

__all__ = [
    "AllowListBuilder",
    "ContextCleaner",
    "DiskAggregator",
    "MXUnpackFilter",
    "QuorumFedAvg",
    "SafetensorsPersistor",
    "StreamingFedAvgRecipe",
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
