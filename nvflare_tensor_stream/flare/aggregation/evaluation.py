"""Cross-site evaluation without a model in the server's memory.

NVFlare's workflows serialise each model in memory to save it, and load it again for each site. Here the same files are
written from the disk, and the sites are sent views of the files that the models are in already.
"""

from __future__ import annotations

import copy
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nvflare.apis.dxo import DXO
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.global_model_eval import GlobalModelEval
from nvflare.fuel.utils import fobs

from ...checkpoint.files import ModelFile, header_of
from ...checkpoint.weights import MappedWeights, places_of
from ...codecs.base import spans
from ...scratch.folder import Folder
from ...scratch.snapshots import MappedFile
from ...tensors.spec import TORCH, TensorBytes, is_tensor
from ..patches import evaluation, running
from ..streaming.base import server_site
from ..streaming.sender import is_streamed

_EVALUATIONS = (CrossSiteModelEval, GlobalModelEval, CrossSiteEval)
_COPIED_BYTES = 1 << 20
# NVFlare writes a value straight from where it lies once it reaches a threshold. This is the lowest that it allows.
_SEPARATE_BYTES = 1024


def missing(fl_ctx: FLContext) -> str | None:
    """Returns what NVFlare lacks for any of the job's evaluations, so that a job does not train and then fail."""
    for workflow in running.workflows(fl_ctx) if server_site(fl_ctx) else ():
        if type(workflow) in _EVALUATIONS:
            if problem := evaluation.VALIDATION_TASK.missing(workflow):
                return problem
            if sends_views(workflow, fl_ctx) and (problem := evaluation.MODEL_FILES.missing(workflow)):
                return problem
    return None


def keep_models_on_disk(fl_ctx: FLContext) -> None:
    """Has the workflow that is starting keep its models on disk, if it is an evaluation whose models are streamed."""
    if not ((site := server_site(fl_ctx)) and sends_views(workflow := running.starting(fl_ctx), fl_ctx)):
        return
    if isinstance(workflow, CrossSiteModelEval):
        models = _Models(site.folder)
        evaluation.replace_model_files(workflow, models.save, models.load)
    else:
        evaluation.replace_saving_of_models(workflow, partial(_save_model, site.folder))


def sends_views(workflow: Any, fl_ctx: FLContext) -> bool:
    """Tells whether the workflow is one of NVFlare's evaluations, and its models are streamed."""
    site = server_site(fl_ctx)
    if not (site and type(workflow) in _EVALUATIONS):
        return False
    return is_streamed(fl_ctx) and site.options.streams(evaluation.validation_task(workflow))


class _Models:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._kept: dict[str, DXO] = {}

    def save(self, dxo: DXO, path: str) -> bool:
        """Writes NVFlare's file for a model, and keeps views. Returns False for all but a flat dict of tensors."""
        self._kept.pop(path, None)
        if not _is_model(dxo.data):
            return False
        self._kept[path] = DXO(dxo.data_kind, _on_disk(dxo.data, self._folder), dxo.meta)
        _dump(dxo, "data", path, self._folder)
        return True

    def load(self, path: str) -> DXO | None:
        kept = self._kept.get(path)
        return kept and DXO(kept.data_kind, MappedWeights(copy.deepcopy(kept.data)), copy.deepcopy(kept.meta))


def _save_model(folder: Folder, model: FLModel, path: str) -> bool:
    if not _is_model(model.params):
        return False
    model.params = _on_disk(model.params, folder)
    _dump(model, "params", path, folder)
    return True


def _is_model(params: Any) -> bool:
    return isinstance(params, dict) and bool(params) and all(map(is_tensor, params.values()))


def _on_disk(params: dict[str, Any], folder: Folder) -> MappedWeights:
    """Returns the tensors as views of files. Any that are in memory, as a filter's may be, are written to a file."""
    places = dict(zip(params, places_of(params.values()), strict=True))
    loose = {name: TensorBytes(str(name), params[name]) for name, place in places.items() if not place}
    with folder.needing(sum(tensor.nbytes for tensor in loose.values())):
        file = ModelFile(folder, {name: tensor.spec for name, tensor in loose.items()}, None)
        for name, tensor in loose.items():
            file.write((name, at, tensor.read(at, length)) for at, length in spans(tensor.nbytes, _COPIED_BYTES))
    written = file.places()
    return MappedWeights.of({name: place or written[name] for name, place in places.items()})


def _dump(holder: Any, attribute: str, path: str, folder: Folder) -> None:
    """Writes what `fobs.dumpf` would. Each large tensor is first serialised into a file, for NVFlare to copy from."""
    params = dict(getattr(holder, attribute))
    tensors = {name: TensorBytes(str(name), value) for name, value in params.items()}
    heads = {name: _head(tensor) for name, tensor in tensors.items() if tensor.nbytes >= _SEPARATE_BYTES}
    nbytes = sum(len(head) + tensors[name].nbytes for name, head in heads.items())
    with folder.needing(nbytes):
        file, end, starts = folder.create(nbytes), 0, {}
        for name, head in heads.items():
            file.write(end, head)
            starts[name], end = end, end + len(head)
            for at, length in spans(tensors[name].nbytes, _COPIED_BYTES):
                file.write(end + at, tensors[name].read(at, length))
            end += tensors[name].nbytes
    content = MappedFile(file).content
    for name, start in starts.items():
        data = content[start : start + len(heads[name]) + tensors[name].nbytes].data
        params[name] = evaluation.serialised(tensors[name].spec.kind == TORCH, data)
    holder = copy.copy(holder)
    setattr(holder, attribute, params)
    with Folder(Path(path).parent).needing(nbytes, advice="Free some space there"):
        fobs.dumpf(holder, path, max_value_size=_SEPARATE_BYTES)


def _head(tensor: TensorBytes) -> bytes:
    """Returns a tensor's file header. NVFlare serialises a tensor as a safetensors file, and an array as .npy."""
    if tensor.spec.kind == TORCH:
        return header_of({evaluation.SERIALISED_TENSOR: tensor.spec})
    stream, dtype = io.BytesIO(), np.lib.format.dtype_to_descr(tensor.tensor.dtype)
    np.lib.format.write_array_header_2_0(stream, {"descr": dtype, "fortran_order": False, "shape": tensor.spec.shape})
    return stream.getvalue()
