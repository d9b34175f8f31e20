"""`enable_streaming`, which adds the streaming components to an existing recipe or job."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from ...errors import ConfigError
from ...options import LOOP_OPTIONS, OPTION_NAMES, Options, lasting_path, lists_options
from ...policy.fedavg import check_settings

T = TypeVar("T")
COMPONENT_ID = "tensor_stream"
ALREADY_STREAMED = (
    "streaming is already enabled for this job; call enable_streaming once, and not on StreamingFedAvgRecipe"
)


@lists_options
def enable_streaming(
    recipe: T,
    codec: str = "lossless",
    *,
    bits: float | None = None,
    exact: Sequence[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    keep_every: int | None = None,
    cache: bool | str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    tasks: Sequence[str] | None = None,
    train_tasks: Sequence[str] | None = None,
    timeout: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    max_disk_bytes: int | None = None,
    threads: int | None = None,
    eager: bool | None = None,
    chunk_bytes: int | None = None,
    window: int | None = None,
    max_bytes: int | None = None,
    max_tensors: int | None = None,
    **unknown: Any,
) -> T:
    """Streams the tensors of a Recipe or FedJob, and returns it.

    Call it once the job has its clients: after `set_per_site_config` on a recipe, or after the last `to(..., site)`
    on a FedJob.
    """
    options = {name: value for name, value in locals().items() if name in OPTION_NAMES and value is not None}
    from nvflare.apis.job_def import ALL_SITES, SERVER_SITE_NAME
    from nvflare.job_config.api import FedJob
    from nvflare.recipe.spec import Recipe

    from ..patches import building

    given: Any = recipe
    job = building.job_of(given) if isinstance(given, Recipe) else given
    if not isinstance(job, FedJob):
        raise TypeError(f"enable_streaming takes an NVFlare Recipe or FedJob, not {type(recipe).__name__}")
    server, client = streamers_for(given, job, options | unknown)
    if given is job:
        for site in [site for site in building.components_by_site(job) if site != SERVER_SITE_NAME] or [ALL_SITES]:
            job.to(client, site, id=COMPONENT_ID)
    else:
        building.add_to_clients(given, client, id=COMPONENT_ID)
    job.to_server(server, id=COMPONENT_ID)
    return recipe


def streamers_for(recipe: Any, job: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the server's streamer and a client's, or raises `ConfigError` if the job cannot take them.

    It also tells the job's persistor the recipe's exchange format.
    """
    from ..aggregation.persistor import SafetensorsPersistor
    from ..patches import building, resume
    from ..rounds.supported import unsupported
    from ..streaming.base import StreamComponent, is_stock_streamer
    from ..streaming.reach import out_of_reach
    from ..streaming.streamers import TensorClientStreamer, TensorServerStreamer

    options = options | {name: lasting_path(options[name]) for name in ("resume", "cache") if name in options}
    if isinstance(options.get("folder"), os.PathLike):
        options["folder"] = os.fspath(options["folder"])
    needs = Options.merge([options]).for_the_loop
    present = [component for each in building.components_by_site(job).values() for component in each.values()]
    if any(is_stock_streamer(component) for component in present):
        raise ConfigError("the job also has NVFlare's own tensor streamers; remove enable_tensor_streaming()")
    if any(isinstance(component, StreamComponent) for component in present):
        raise ConfigError(ALREADY_STREAMED)
    on_server = building.server_components(job)
    if needs:
        workflows = building.workflows_of(job)
        if problem := unsupported(needs[0], workflows, lambda fedavg: on_server.get(resume.persistor_id(fedavg))):
            raise ConfigError(problem)
        check_settings(vars(workflows[0]))
    if warning := out_of_reach([recipe, *building.workflows_of(job)]):
        warnings.warn(warning, stacklevel=3)

    exchange = getattr(recipe, "server_expected_format", None)
    for component in present:
        if isinstance(component, SafetensorsPersistor) and component.exchange_format is None and exchange == "numpy":
            component.exchange_format = "numpy"
    return TensorServerStreamer(**options), TensorClientStreamer(**options | dict.fromkeys(LOOP_OPTIONS))
