import gc
import os
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

# The tests' processes outnumber the cores, and torch's idle threads would spin. It is set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The processes that the tests start run this folder's sitecustomize.py.
_PATHS = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
# transformers would ask the Hub for kernels.
os.environ["USE_HUB_KERNELS"] = "0"
# Hypothesis also draws constants from whichever of our modules are loaded, so a seed alone would not fix its examples.
providers._get_local_constants = providers.Constants


@pytest.fixture(autouse=True, scope="module")
def _spare_imports_the_collector():
    """With transformers imported, a full collection takes a second, and many tests make one a round."""
    gc.collect()
    gc.freeze()
