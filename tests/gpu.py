"""`pytest -m cuda` runs the tests that need a GPU. Without one they are skipped."""

import pytest
import torch

_MARKS = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")]
CUDA = pytest.param("cuda", marks=_MARKS)


def on_a_gpu(test):
    for mark in _MARKS:
        test = mark(test)
    return test
