import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_context import FLContext
from nvflare.client.converter_utils import convert_params

from nvflare_tensor_stream import MXUnpackFilter, TensorStreamError, mx

from .samples import seeded

PACKED = torch.zeros(34, dtype=torch.uint8)


def unpack(params):
    shareable = DXO(DataKind.WEIGHT_DIFF, params, {"steps": 3}).to_shareable()
    return from_shareable(MXUnpackFilter().process(shareable, FLContext()))


@pytest.mark.parametrize("exchange", ["pytorch", "numpy"])
def test_an_update_comes_back_in_the_servers_format(exchange):
    mx.set_seed(0)
    update = {
        "fc#1.weight": mx.quantize(torch.randn(7, 9)),
        "count": torch.tensor([3], dtype=torch.uint8),
        "half": mx.quantize(torch.randn(40).bfloat16(), "mxfp6"),
        "scalar": mx.quantize(torch.tensor(1.5).half(), "mxint8"),
        "empty": mx.quantize(torch.zeros(0, 4)),
    }
    result = unpack(convert_params(mx.to_params(update), "pytorch", exchange, {}))
    assert list(result.data) == list(update)
    assert (result.data_kind, result.get_meta_prop("steps")) == (DataKind.WEIGHT_DIFF, 3)
    for name, sent in update.items():
        expected = sent.dequantize() if isinstance(sent, mx.MXTensor) else sent
        if exchange == "numpy":
            expected = (expected.float() if expected.dtype == torch.bfloat16 else expected).numpy()
        torch.testing.assert_close(result.data[name], expected, rtol=0, atol=0)


def test_a_result_with_nothing_packed_is_left_alone():
    params = {"w": torch.ones(3), "note#1": "text", 5: None}
    result = unpack(params)
    assert result.data is params and not result.get_filter_history()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w#mxfp4:float32:65": PACKED}, "row of 51 bytes"),
        ({"w#mxfp4:float32:99999999999x999": PACKED}, "row of"),
        ({"w#mxfp4:float32:4294967296x4294967296": PACKED[:0]}, "too large"),
        ({"w#mxfp4:float32:0x999999999999999999x999": PACKED[:0]}, "too large"),
        ({"w#mxfp4:float32:-8x-8": PACKED}, "not a shape"),
        ({"w#mxfp4:float32:" + "1x" * 64 + "64": PACKED}, "not a shape"),
        ({"w#mxfp5:float32:64": PACKED}, "unknown MX format"),
        ({"w#mxfp4:load:64": PACKED}, "not 'load'"),
        ({"w#mxfp4:float32:64": PACKED.float()}, "not torch.float32"),
        ({"w#mxfp4:float32:64": np.zeros(34, object)}, "not object"),
        ({"w#mxfp4:float32:64": bytes(34)}, "not bytes"),
        ({"w#mxfp4:float32:64": PACKED + 255}, "NaN or infinity"),
        ({"w#mxfp4:float16:64": PACKED + 200}, "NaN or infinity"),
        ({"w#mxfp4:float32:64": PACKED, "w": torch.ones(64)}, "twice"),
    ],
)
def test_a_bad_result_is_rejected_by_tensor(params, message):
    with pytest.raises(TensorStreamError, match=f"tensor 'w'.*{message}"):
        unpack(params)


@seeded
@given(
    label=st.from_regex(r"mx(fp4|fp6|int8|):(float32|float16|x):[0-9x]{0,4}", fullmatch=True),
    data=st.sampled_from([0, 17, 25, 33]).flatmap(lambda size: st.binary(min_size=size, max_size=size)),
)
def test_any_result_is_rejected_or_finite_and_small(label, data):
    try:
        values = unpack({f"w#{label}": np.frombuffer(data, np.uint8)}).data["w"]
    except TensorStreamError as error:
        assert "'w'" in str(error)
    else:
        assert np.isfinite(values).all() and values.nbytes <= 8 * len(data)


def test_a_recipe_exports_the_filter_by_name(tmp_path, monkeypatch):
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

    monkeypatch.chdir(tmp_path)
    (tmp_path / "client.py").touch()
    model = {"class_path": "model.Net"}
    recipe = FedAvgRecipe(name="job", model=model, min_clients=2, train_script="client.py")
    recipe.add_server_input_filter(MXUnpackFilter(), tasks=["train"])
    recipe.export("out")
    config = json.loads((tmp_path / "out/job/app/config/config_fed_server.json").read_text())
    (chain,) = config["task_result_filters"]
    assert (chain["tasks"], chain["filters"][0]["path"]) == (["train"], "nvflare_tensor_stream.MXUnpackFilter")
    assert [path.name for path in (tmp_path / "out/job/app/custom").iterdir()] == ["client.py"]
