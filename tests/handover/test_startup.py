"""What the folder that a trainer finds first on its path does to a Python process."""

import os
import subprocess
import sys

import pytest

from nvflare_tensor_stream.flare.trainer.handover.job_side import _STARTUP
from nvflare_tensor_stream.system.memory import tree_bytes


def run(code, *folders):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [_STARTUP, *folders]))}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout.split()


def test_another_sitecustomize_still_runs_and_nothing_of_ours_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')\nmark = 7")
    code = "import sys, sitecustomize; print(sitecustomize.mark, any('nvflare' in name for name in sys.modules))"
    assert run(code, tmp_path) == ["theirs", "7", "False"]


@pytest.mark.slow
def test_the_client_api_is_given_our_side_without_torch():
    code = "import sys, nvflare.client.cell.api as api; print(type(api.FLModelUtils).__name__, 'torch' in sys.modules)"
    assert run(code) == ["TrainerSide", "False"]


def test_memory_that_forked_workers_share_counts_once():
    code = "import os; data = b'x' * (64 << 20); os.fork(); os.fork(); print(flush=True); os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.read(4) == b"\n" * 4
        assert 64 << 20 < tree_bytes(trainer.pid) < 100 << 20
