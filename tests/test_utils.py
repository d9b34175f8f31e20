"""The chunk, merge and DXO functions, against NVFlare's own wherever those accept the input."""

import copy
from collections import UserDict
from types import MappingProxyType
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_opt.tensor_stream import utils as original

from nvflare_tensor_stream import utils
from nvflare_tensor_stream.flare.messages.cell import TOPICS
from nvflare_tensor_stream.wire.calls import DOWN, UP

from .ends import assert_same

KEYS = st.sampled_from(["a", "b", "c.d", 0])
TENSORS = st.integers(0, 4).map(lambda count: torch.arange(float(count)))
LEAVES = TENSORS | TENSORS.map(torch.Tensor.numpy) | st.sampled_from([None, 1, "text", [2], ()])
DATA, RESULT = FLContextKey.TASK_DATA, FLContextKey.TASK_RESULT
quick = settings(derandomize=True, max_examples=150, deadline=None)


def trees(leaves):
    return st.dictionaries(KEYS, st.recursive(leaves, lambda inner: st.dictionaries(KEYS, inner), max_leaves=8))


def assert_agree(name, *arguments, use=lambda result, arguments: result):
    """The same result, or a ValueError that starts with the original's words."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    try:
        expected = use(getattr(original, name)(*theirs), theirs)
    except ValueError as error:
        with pytest.raises(ValueError) as raised:
            use(getattr(utils, name)(*ours), ours)
        assert str(raised.value).startswith(str(error))
    else:
        assert_same(use(getattr(utils, name)(*ours), ours), expected)


@quick
@given(trees(LEAVES), st.none() | st.lists(KEYS, max_size=2), st.none() | st.integers(-1, 4))
def test_chunks(params, parents, size):
    assert_agree("chunk_tensors_from_params", params, parents, size, use=lambda chunks, _: list(chunks))


@quick
@given(trees(LEAVES), st.lists(KEYS, max_size=3), st.dictionaries(KEYS, TENSORS), st.booleans())
def test_update(params, parents, tensors, to_ndarray):
    assert_agree("update_params_with_tensors", params, parents, tensors, to_ndarray, use=lambda _, given: given[0])


@quick
@given(trees(LEAVES), trees(LEAVES), st.booleans())
def test_merge(base, new, to_ndarray):
    assert_agree("merge_params_dicts", base, new, to_ndarray, use=lambda result, given: (result, result is given[0]))


@quick
@given(trees(LEAVES))
def test_copy_without_tensors(params):
    assert_agree("copy_non_tensor_params", params, use=lambda result, given: (result, given[0]))


@quick
@given(trees(TENSORS | st.just("text")) | TENSORS)
def test_to_numpy(params):
    assert_agree("to_numpy_recursive", params)


def test_to_numpy_shares_memory_and_takes_parameters_and_arrays():
    weight, array = torch.nn.Parameter(torch.zeros(3)), np.ones(2)
    converted = utils.to_numpy_recursive({"weight": weight, "array": array})
    converted["weight"][0] = 5
    assert weight[0] == 5
    assert converted["array"] is array


@pytest.mark.parametrize(
    "convert",
    [
        lambda params, _: utils.to_numpy_recursive(params),
        lambda params, base: utils.merge_params_dicts(base, params, to_ndarray=True),
        lambda params, base: utils.update_params_with_tensors(base, ["layer"], params["layer"], to_ndarray=True),
    ],
)
def test_bf16_is_named_and_changes_nothing(convert):
    base = {}
    with pytest.raises(ValueError, match=r"bfloat16 tensor at 'layer/bias'"):
        convert({"layer": {"weight": torch.ones(1), "bias": torch.ones(1, dtype=torch.bfloat16)}}, base)
    assert base == {}


def context(**props):
    fl_ctx, peer = FLContext(), FLContext()
    peer.set_prop(ReservedKey.IDENTITY_NAME, "site-7", private=False, sticky=False)
    fl_ctx.set_peer_context(peer)
    for key, value in props.items():
        fl_ctx.set_prop(getattr(FLContextKey, key), value, private=True, sticky=False)
    return fl_ctx


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        (None, DataKind.WEIGHTS, "No task name found in FLContext."),
        ("validate", DataKind.WEIGHTS, "Task name 'validate' not part of configured tasks"),
        ("train", None, "No task found in FLContext."),
        ("train", DataKind.METRICS, "Skipping task, data kind is not WEIGHTS or WEIGHT_DIFF"),
    ],
)
@pytest.mark.parametrize("module", [utils, original])
def test_get_dxo_refuses_in_the_originals_words(module, name, kind, words):
    fl_ctx = context(TASK_NAME=name, TASK_DATA=kind and DXO(kind, {"w": 1}).to_shareable())
    with pytest.raises(ValueError, match=f"^{words}"):
        module.get_dxo_from_ctx(fl_ctx, DATA, ["train"])


@pytest.mark.parametrize("kind", [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF])
def test_get_dxo(kind):
    fl_ctx = context(TASK_NAME="train", TASK_RESULT=DXO(kind, {"w": 1}, {"steps": 2}).to_shareable())
    assert utils.get_dxo_from_ctx(fl_ctx, RESULT, ["train"]).to_dict() == DXO(kind, {"w": 1}, {"steps": 2}).to_dict()


def test_topics_and_targets():
    for key in (DATA, RESULT, "other"):
        assert_agree("get_topic_for_ctx_prop_key", key)
    assert [utils.get_topic_for_ctx_prop_key(key) for key in (DATA, RESULT)] == [TOPICS[DOWN], TOPICS[UP]]
    assert utils.get_targets_from_ctx_and_prop_key(context(), DATA) == ["site-7"]
    assert utils.get_targets_from_ctx_and_prop_key(context(), RESULT) == ["server"]
    with pytest.raises(ValueError, match=r"^Unsupported context property key: other"):
        utils.get_targets_from_ctx_and_prop_key(context(), "other")


@pytest.mark.parametrize(
    ("clean", "key"), [(utils.clean_task_data, "TASK_DATA"), (utils.clean_task_result, "TASK_RESULT")]
)
def test_cleaning_spares_the_dxo_that_other_clients_share(clean, key):
    shared = DXO(DataKind.WEIGHTS, {"w": torch.ones(2), "inner": {"a": np.ones(2), "rate": 0.1}}).to_shareable()
    fl_ctx = context(**{key: copy.copy(shared)})
    clean(fl_ctx)
    detail = fl_ctx.get_prop_detail(getattr(FLContextKey, key))
    assert detail["value"]["DXO"]["data"] == {"inner": {"rate": 0.1}}
    assert (detail["private"], detail["sticky"]) == (True, False)
    assert list(shared["DXO"]["data"]) == ["w", "inner"]
    with pytest.raises(ValueError, match="No DXO found"):
        clean(context())


def test_the_keywords_take_apart_and_rebuild_any_container_with_its_order_and_its_arrays():
    payload = {
        "list": [1, torch.ones(2), (np.arange(3, dtype=">i2"), "text")],
        "empty": {},
        "scalar": np.float32(2),
        "inner": {"z": torch.zeros(1), "note": None, "a": np.ones(2)},
    }
    skeleton, tensors = utils.copy_non_tensor_params(payload, placeholder=len), {}
    assert_same(
        skeleton, {"list": [1, 2, (3, "text")], "empty": {}, "scalar": 1, "inner": {"z": 2, "note": None, "a": 2}}
    )
    for parents, chunk in utils.chunk_tensors_from_params(payload, any_container=True, keep_arrays=True):
        utils.update_params_with_tensors(tensors, parents, chunk)
    assert_same(utils.merge_params_dicts(skeleton, tensors, any_container=True), payload)


@pytest.mark.parametrize("kind", [MappingProxyType, UserDict, torch.nn.ParameterDict])
def test_chunking_takes_any_mapping(kind):
    chunks = utils.chunk_tensors_from_params(kind({"a": torch.ones(2)}))
    assert [(parents, list(chunk)) for parents, chunk in chunks] == [((), ["a"])]


@pytest.mark.parametrize(
    ("clean", "key"),
    [(utils.clean_task_data, FLContextKey.TASK_DATA), (utils.clean_task_result, FLContextKey.TASK_RESULT)],
)
def test_cleaning_sets_the_property_as_callers_mocks_expect(clean, key):
    fl_ctx, shareable = MagicMock(), DXO(DataKind.WEIGHTS, {"w": torch.ones(2)}).to_shareable()
    fl_ctx.get_prop.return_value = shareable
    clean(fl_ctx)
    fl_ctx.set_prop.assert_called_once_with(key, value=shareable, private=True, sticky=False)
