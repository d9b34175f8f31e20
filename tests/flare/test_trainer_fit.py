"""What is settled beside a trainer before it trains. tests/handover/ runs it under the real frameworks."""

from types import SimpleNamespace

import pytest
import torch
from nvflare.app_common.abstract.fl_model import FLModel
from safetensors.torch import load_file

from nvflare_tensor_stream.flare.trainer.fit import TrainerFit
from nvflare_tensor_stream.tensors.prefixes import renaming

from .. import tiny_gpt2

LLAMA = ["model.embed.weight", "model.norm.weight", "lm_head.weight"]


def under(prefix):
    return [prefix + name for name in LLAMA]


@pytest.mark.parametrize(("of", "to"), [("", "model."), ("model.", ""), ("", "a.b."), ("model.model.", "model.")])
def test_names_that_differ_by_a_wrapper_are_mapped_there_and_back(of, to):
    found = renaming(under(of), under(to))
    assert list(map(found.apply, under(of))) == under(to)
    assert list(map(found.back().apply, under(to))) == under(of)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (LLAMA, LLAMA),
        (LLAMA[:2], LLAMA),
        (LLAMA, []),
        (LLAMA, under("teacher.") + under("student.")),
        (LLAMA, [*under("model."), "temperature"]),
        (LLAMA, under("model.")[:2]),
        (under("encoder."), under("decoder.")),
        ([0, 1], LLAMA),
    ],
)
def test_no_other_names_are(names, wanted):
    assert renaming(names, wanted) is None


def test_a_trainer_whose_model_is_unknown_gets_and_returns_its_own_names():
    fit, task, result = TrainerFit(), FLModel(params={"w": 1}), FLModel(params={"model.w": 2})
    assert fit.received(task) is task and fit.returned(result) is result


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("prefix", [None, "model."])
def test_the_hugging_face_trainer_loads_a_task_that_has_a_tied_tensor_once(tmp_path, monkeypatch, prefix):
    from nvflare.app_opt.hf import api, utils
    from transformers import GPT2LMHeadModel

    trainer = SimpleNamespace(model=GPT2LMHeadModel.from_pretrained(tiny_gpt2.build(tmp_path / "own", 16)))
    state = SimpleNamespace(trainer=trainer, params_scope="model", server_key_prefix=prefix)
    monkeypatch.setattr(api, "_get_active_state", lambda: state)
    fit, sent = TrainerFit(), load_file(tiny_gpt2.build(tmp_path / "sent", 16, seed=1) / "model.safetensors")
    utils.load_params(trainer, fit.received(FLModel(params=sent)).params, server_key_prefix=prefix)
    assert "lm_head.weight" not in sent and torch.equal(trainer.model.lm_head.weight, sent["transformer.wte.weight"])
    result = fit.returned(FLModel(params=utils.apply_server_key_prefix(utils.extract_params(trainer), prefix)))
    torch.testing.assert_close(result.params, sent, rtol=0, atol=0)
