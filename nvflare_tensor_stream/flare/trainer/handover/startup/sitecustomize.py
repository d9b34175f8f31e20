"""Installs this package's hooks in a trainer that runs in a process of its own.

NVFlare has no hook in a trainer, so the site's job process puts this folder first on the trainer's path, and Python
runs this file at start-up. It waits until the trainer imports the Client API's connection, so any other program that
inherits the path pays nothing.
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
    """An import finder that wraps the Client API's own loader, to call `install` once that module has loaded."""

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
    """Runs the system's or the user's `sitecustomize`, if there is one. Python runs only the first on its path."""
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
