"""Streams model tensors in NVIDIA FLARE jobs.

The public names below load on first use, so importing this package is cheap. Start with `enable_streaming`, in
`flare/building/enable.py`. A site's script uses `client.py`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import TensorStreamError
    from .flare.aggregation.aggregator import DiskAggregator
    from .flare.aggregation.persistor import SafetensorsPersistor
    from .flare.building.enable import enable_streaming
    from .flare.building.provision import AllowListBuilder
    from .flare.building.recipe import StreamingFedAvgRecipe
    from .flare.rounds.workflow import QuorumFedAvg
    from .flare.streaming.cleaner import ContextCleaner
    from .flare.streaming.mx_filter import MXUnpackFilter
    from .flare.streaming.receiver import TensorReceiver
    from .flare.streaming.sender import TensorSender
    from .flare.streaming.streamers import TensorClientStreamer, TensorServerStreamer

__version__ = "0.3.0"

PACKAGE = __name__
_HOMES = {
    "AllowListBuilder": "flare.building.provision",
    "ContextCleaner": "flare.streaming.cleaner",
    "DiskAggregator": "flare.aggregation.aggregator",
    "MXUnpackFilter": "flare.streaming.mx_filter",
    "QuorumFedAvg": "flare.rounds.workflow",
    "SafetensorsPersistor": "flare.aggregation.persistor",
    "StreamingFedAvgRecipe": "flare.building.recipe",
    "TensorClientStreamer": "flare.streaming.streamers",
    "TensorReceiver": "flare.streaming.receiver",
    "TensorSender": "flare.streaming.sender",
    "TensorServerStreamer": "flare.streaming.streamers",
    "TensorStreamError": "errors",
    "enable_streaming": "flare.building.enable",
}
# These are the classes that a job config can name.
_JOB_CLASSES = tuple(
    name
    for name, home in _HOMES.items()
    if home.startswith(("flare.aggregation.", "flare.rounds.", "flare.streaming."))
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
