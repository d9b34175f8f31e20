"""Reads and changes a job that is being built.

Recipes have no public way to add a component, and a FedJob has none to list its own. No start-up step could check the
private names first, so each function checks them itself, and raises `ConfigError`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nvflare.apis.job_def import SERVER_SITE_NAME

from ... import PACKAGE
from .feature import Feature, Part

_RECIPES, _LISTING, _EXPORT = Feature("enable_streaming"), Feature("building a job"), Feature("exporting a job")
_WORKFLOW = Feature("StreamingFedAvgRecipe")

_RECIPE = Part("recipe", lambda recipe: [recipe])
_JOB = Part("FedJob", lambda job: [job])
_APP = Part("FedApp", lambda job: job._deploy_map.values())
_SERVER_APP = Part("server's FedApp", lambda job: filter(None, [job._deploy_map.get(SERVER_SITE_NAME)]))
_FLOW = Part("workflow", lambda job: [flow for app in _SERVER_APP.find(job) for flow in app.app_config.workflows])


@_RECIPES.uses(_RECIPE, "_job")
def job_of(recipe: Any) -> Any:
    _RECIPES.require(recipe)
    return recipe._job


@_RECIPES.uses(_RECIPE, "_add_to_client_apps")
def add_to_clients(recipe: Any, component: Any, id: str) -> None:
    _RECIPES.require(recipe)
    recipe._add_to_client_apps(component, id=id)


@_WORKFLOW.uses(_RECIPE, "_create_controller")
@contextlib.contextmanager
def making_the_workflow(recipe: Any, make: Callable[..., Any]) -> Iterator[None]:
    """Has a FedAvg recipe that is built within this context get its workflow from `make`."""
    _WORKFLOW.require(recipe)
    recipe._create_controller = make
    yield
    del recipe._create_controller


@_LISTING.uses(_APP, "app_config.components")
@_LISTING.uses(_JOB, "_deploy_map")
def components_by_site(job: Any) -> dict[str, dict[str, Any]]:
    _LISTING.require(job)
    return {site: dict(app.app_config.components) for site, app in job._deploy_map.items()}


def server_components(job: Any) -> dict[str, Any]:
    return components_by_site(job).get(SERVER_SITE_NAME, {})


@_LISTING.uses(_FLOW, "controller")
@_LISTING.uses(_SERVER_APP, "app_config.workflows")
@_LISTING.uses(_JOB, "_deploy_map")
def workflows_of(job: Any) -> list[Any]:
    _LISTING.require(job)
    server = job._deploy_map.get(SERVER_SITE_NAME)
    return [flow.controller for flow in server.app_config.workflows] if server else []


@_EXPORT.uses(_JOB, "job.app_packages")
def keep_out_of_custom(job: Any) -> None:
    """Stops a job's export from copying this package into custom/, where it would shadow the installed one."""
    _EXPORT.require(job)
    if PACKAGE not in job.job.app_packages:
        job.set_app_packages([*job.job.app_packages, PACKAGE])
