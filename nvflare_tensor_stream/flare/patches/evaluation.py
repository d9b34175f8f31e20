"""Changes how cross-site evaluation saves and loads models. The subject of each check is one evaluation workflow."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval

from .feature import Feature, Part, module

# VALIDATION_TASK is checked first, since the task's name tells whether the job needs MODEL_FILES.
VALIDATION_TASK, MODEL_FILES = Feature("cross-site evaluation"), Feature("cross-site evaluation")

_MODEL_EVAL = Part("CrossSiteModelEval", lambda workflow: [] if isinstance(workflow, CrossSiteEval) else [workflow])
_EVAL = Part("CrossSiteEval", lambda workflow: [workflow] if isinstance(workflow, CrossSiteEval) else [])

SERIALISED_TENSOR = "t"


@VALIDATION_TASK.uses(_MODEL_EVAL, "_validation_task_name")
def validation_task(workflow: Any) -> str:
    return str(AppConstants.TASK_VALIDATION if isinstance(workflow, CrossSiteEval) else workflow._validation_task_name)


@MODEL_FILES.uses(_MODEL_EVAL, "_save_dxo_content", "_load_validation_content")
def replace_model_files(workflow: Any, save: Callable[[Any, str], bool], load: Callable[[str], Any]) -> None:
    """Has a CrossSiteModelEval try `save` and `load` for each DXO. Its own code runs if they return False or None."""
    stock_save, stock_load = workflow._save_dxo_content, workflow._load_validation_content

    def save_first(name: str, save_dir: str, dxo: Any, fl_ctx: FLContext) -> Any:
        path = os.path.join(save_dir, name)
        return path if save(dxo, path) else stock_save(name, save_dir, dxo, fl_ctx)

    def load_first(name: str, load_dir: str, fl_ctx: FLContext) -> Any:
        return load(os.path.join(load_dir, name)) or stock_load(name, load_dir, fl_ctx)

    workflow._save_dxo_content, workflow._load_validation_content = save_first, load_first


@MODEL_FILES.uses(_EVAL, "_receive_local_model_cb", "_cross_val_models_dir", "_client_models", "_send_validation_task")
def replace_saving_of_models(workflow: Any, save: Callable[[Any, str], bool]) -> None:
    """Has a CrossSiteEval try `save` for each site's FLModel before sending it on. Its own code runs on False."""
    stock = workflow._receive_local_model_cb

    def save_first(model: Any) -> None:
        site = model.meta["client_name"]
        if save(model, path := os.path.join(workflow._cross_val_models_dir, site)):
            workflow._client_models[site] = path
            workflow._send_validation_task(site, model)
        else:
            stock(model)

    workflow._receive_local_model_cb = save_first


@MODEL_FILES.uses(module("nvflare.app_common.decomposers.numpy_decomposers"), "NumpyArrayDecomposer")
@MODEL_FILES.uses(module("nvflare.app_opt.pt.decomposers"), "TensorDecomposer")
@MODEL_FILES.uses(module("nvflare.fuel.utils.fobs.fobs"), "FOBS_DATA", "FOBS_DECOMPOSER", "FOBS_TYPE")
@MODEL_FILES.uses(
    module("nvflare.fuel.utils.fobs.decomposers.via_downloader"), "EncKey.TYPE", "EncKey.DATA", "EncType.NATIVE"
)
def serialised(is_torch: bool, data: memoryview) -> dict[str, Any]:
    """Returns what FOBS, without a cell, makes of a tensor or an array whose file has the bytes `data`."""
    from nvflare.app_common.decomposers.numpy_decomposers import NumpyArrayDecomposer
    from nvflare.app_opt.pt.decomposers import TensorDecomposer
    from nvflare.fuel.utils.fobs.decomposers.via_downloader import EncKey, EncType
    from nvflare.fuel.utils.fobs.fobs import FOBS_DATA, FOBS_DECOMPOSER, FOBS_TYPE

    kind, decomposer = ("torch.Tensor", TensorDecomposer) if is_torch else ("numpy.ndarray", NumpyArrayDecomposer)
    path = f"{decomposer.__module__}.{decomposer.__name__}"
    return {FOBS_TYPE: kind, FOBS_DECOMPOSER: path, FOBS_DATA: {EncKey.TYPE: EncType.NATIVE, EncKey.DATA: data}}
