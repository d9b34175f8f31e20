"""The lossy codecs train small rows and columns as well as large ones, and a bf16 model gets all of each upload."""

import pytest
import torch

from benchmarks.convergence import UNEVEN, federate, lost
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.scratch.folder import Folder

from ..ends import Federation, moved, random_model


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["compact", "mxfp4"])
@pytest.mark.parametrize("name", UNEVEN)
def test_every_group_of_weights_keeps_its_gain(name, codec):
    with torch.random.fork_rng():
        assert lost(federate(UNEVEN[name], "raw"), federate(UNEVEN[name], codec)) < 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_result_is_not_rounded_to_a_narrow_dtype_before_it_is_averaged(tmp_path, dtype):
    """The mean of one rounded result would be that result, and would leave nothing for the next round."""
    federation, sums = Federation(tmp_path, codec="compact"), Folder(tmp_path / "sums")
    model = Mean(random_model(dtype=dtype, count=1), sums).result(Output({}))
    task, mean = federation.fetch("a", model, packed=True), Mean(model, sums)
    mean.add(mean.check(task.submit(moved(task.model, 0)), lambda _: True, is_difference=False, weight=1), "a")
    mean.result(Output({}))
    assert (mean.remainders["w0"] != 0).mean() > 0.05
