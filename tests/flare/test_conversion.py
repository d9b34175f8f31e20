import pytest
import torch
from nvflare.client import converter_utils
from nvflare.client.converter_utils import convert_params

from nvflare_tensor_stream.flare.patches import conversion


@pytest.mark.parametrize("trained", [torch.bfloat16, torch.float32])
def test_in_the_numpy_format_each_tensor_goes_back_as_the_kind_that_it_came(monkeypatch, trained):
    for name in ("_numpy_to_pytorch", "_pytorch_to_numpy"):
        monkeypatch.setattr(converter_utils, name, getattr(converter_utils, name))
    conversion.keep_kinds()
    sent, state = {"tensor": torch.ones(2).bfloat16(), "array": torch.ones(2).numpy()}, {}
    got = convert_params(sent, "numpy", "pytorch", state)
    result = {name: 3 * tensor.to(trained) for name, tensor in {**got, "new": torch.ones(2)}.items()}
    back = convert_params(result, "pytorch", "numpy", state)
    assert {name: str(each.dtype) for name, each in back.items()} == {
        "tensor": str(trained),
        "array": "float32",
        "new": "float32",
    }
    assert [each.tolist() for each in back.values()] == [[3, 3]] * 3
