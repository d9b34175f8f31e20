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
def test_the_part_of_an_upload_that_is_under_a_narrow_weights_spacing_adds_up(tmp_path, dtype):
    """Every weight is pushed alike, but a site's rounding hides that in the large ones. The low-rank part has it."""
    generator = torch.Generator().manual_seed(0)
    large = torch.rand(512, 512, generator=generator) < 0.1
    signs = torch.randn(512, 512, generator=generator).sign()
    start = (signs * (1.2 + torch.rand(512, 512, generator=generator) / 2) * torch.where(large, 1, 1 / 16)).to(dtype)
    push, rounds = torch.finfo(dtype).eps / 4, 8
    federation, sums = Federation(tmp_path, codec="compact"), Folder(tmp_path / "sums")
    model, remainders = Mean({"w": start}, sums).result({}), {}
    for _ in range(rounds):
        (mean := Mean(model, sums)).remainders = remainders
        task = federation.fetch("a", model, audience=("a",), packed=True)
        result = task.submit({"w": (task.model["w"].float() + push).to(dtype)})
        mean.add(mean.check(result, lambda _: True, is_difference=False, weight=1), "a")
        model, remainders = mean.result({}), mean.remainders
    assert (model["w"].float() - start.float())[large].mean() > 0.1 * rounds * push
