import gc
import os

import pytest

# The tests' processes outnumber the cores, and torch's idle threads would spin. It is set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# transformers would ask the Hub for kernels.
os.environ["USE_HUB_KERNELS"] = "0"


@pytest.fixture(autouse=True, scope="module")
def _spare_imports_the_collector():
    """With transformers imported, a full collection takes a second, and many tests make one a round."""
    gc.collect()
    gc.freeze()
