"""The lossy codecs train small rows and columns as well as large ones, and a bf16 model gets all of each upload."""

import pytest
import torch

from benchmarks.convergence import UNEVEN, federate, lost
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.scratch.folder import Folder

from ..ends import Federation


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["compact", "mxfp4"])
@pytest.mark.parametrize("name", UNEVEN)
def test_every_group_of_weights_keeps_its_gain(name, codec):
    with torch.random.fork_rng():
        assert lost(federate(UNEVEN[name], "raw"), federate(UNEVEN[name], codec)) < 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_model_moves_as_far_as_its_sites_did(tmp_path, dtype):
    """Few weights move, each to the next value. The low-rank part of such an update is under half that spacing."""
    generator = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(512, 512, generator=generator) / 2).to(dtype)
    federation, sums, sites = Federation(tmp_path, codec="compact"), Folder(tmp_path / "sums"), ("a", "b")
    model, remainders, asked = Mean({"w": start}, sums).result({}), {}, 0.0
    for _ in range(12):
        mean = Mean(model, sums)
        mean.remainders = remainders
        for site in sites:
            task = federation.fetch(site, model, audience=sites, packed=True)
            update = (torch.rand(512, 512, generator=generator) < 0.4) * torch.finfo(dtype).eps
            result = task.submit({"w": task.model["w"] + update.to(dtype)})
            mean.add(mean.check(result, lambda _: True, is_difference=False, weight=1), site)
            asked += update.mean() / len(sites)
        model, remainders = mean.result({}), mean.remainders
    assert (model["w"].float() - start.float()).mean() / asked == pytest.approx(1, abs=0.03)
