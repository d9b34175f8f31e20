"""`enable_streaming`. Recipes have no public way to add a component, so their private API is used here alone."""

from __future__ import annotations

from typing import Any, TypeVar

from .errors import ConfigError
from .options import Options

PACKAGE = "nvflare_tensor_stream"

T = TypeVar("T")


def enable_streaming(recipe: T, codec: str = "raw", **options: Any) -> T:
    """Streams the tensors of a Recipe or FedJob, and returns it.

    Call it once the job has its clients: after `set_per_site_config` on a recipe, or after the last `to(..., site)`
    on a FedJob. docs/reference.md lists the options.
    """
    from nvflare.apis.job_def import ALL_SITES, SERVER_SITE_NAME
    from nvflare.job_config.api import FedJob

    from .aggregation.persistor import SafetensorsPersistor
    from .components.base import StreamComponent, is_stock_streamer
    from .components.streamers import TensorClientStreamer, TensorServerStreamer

    given: Any = recipe
    job = given if isinstance(given, FedJob) else getattr(given, "_job", None) or getattr(given, "job", None)
    if not isinstance(job, FedJob):
        raise TypeError(f"enable_streaming takes an NVFlare Recipe or FedJob, not {type(recipe).__name__}")
    Options.parse({"codec": codec, **options})
    present = [component for app in job._deploy_map.values() for component in app.app_config.components.values()]
    if any(is_stock_streamer(component) for component in present):
        raise ConfigError("the job also has NVFlare's own tensor streamers; remove enable_tensor_streaming()")
    if any(isinstance(component, StreamComponent) for component in present):
        raise ConfigError("streaming is already enabled for this job; call enable_streaming once")

    client = TensorClientStreamer(codec=codec, **options)
    if given is job:
        for site in [site for site in job._deploy_map if site != SERVER_SITE_NAME] or [ALL_SITES]:
            job.to(client, site, id="tensor_stream")
    else:
        given._add_to_client_apps(client, id="tensor_stream")
    job.to_server(TensorServerStreamer(codec=codec, **options), id="tensor_stream")

    exchange = getattr(recipe, "server_expected_format", None)
    for component in present:
        if isinstance(component, SafetensorsPersistor) and component.exchange_format is None and exchange == "numpy":
            component.exchange_format = "numpy"
    return recipe


def keep_out_of_custom(job: Any) -> None:
    """Export copies into custom/ the source of any package not named here, where it would shadow the installed one."""
    if PACKAGE not in job.job.app_packages:
        job.set_app_packages([*job.job.app_packages, PACKAGE])
