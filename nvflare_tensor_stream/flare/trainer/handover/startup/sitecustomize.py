"""Python runs this as a trainer starts, because the site's job process puts its folder first on the trainer's path.

NVFlare has no hook in a trainer. This one waits until the trainer imports the Client API's connection, so any other
program that inherits the path pays nothing.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_CLIENT_API = "nvflare.client.cell.api"


class _AfterImport:
    """A finder that leaves the work to the others, and then stands in for the loader that they found."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _CLIENT_API:
            return None
        sys.meta_path.remove(self)
        if spec := find_spec(name):
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from nvflare_tensor_stream.flare.trainer.handover.trainer_side import install
        except ImportError as error:
            print(f"nvflare_tensor_stream cannot be loaded in this trainer: {error}", file=sys.stderr)
        else:
            install()


def _run_the_hidden_one(this: ModuleType) -> None:
    """Python runs only the first `sitecustomize` on its path, and the system or the user may have one too."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    del sys.modules[__name__]
    try:
        if find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _AfterImport())
_run_the_hidden_one(sys.modules[__name__])
