"""Jobs that start a new adapter, against PEFT's own making and loading of one."""

import pytest
import torch

from nvflare_tensor_stream import SafetensorsPersistor, TensorStreamError

from .. import tiny_gpt2
from ..command import snapshot
from ..ends import assert_same
from .jobs import EITHER, adding, first_model, result_of, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]
TOKENS = torch.arange(12).reshape(1, 12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_gpt2.build(tmp_path_factory.mktemp("base"), width=16)


@EITHER
@pytest.mark.parametrize(
    ("lora", "kind", "arguments"),
    [
        ({}, "CausalLM", {}),
        ({"task_type": "CAUSAL_LM", "target_modules": "all-linear", "use_dora": True}, "CausalLM", {}),
        ({"peft_type": "IA3", "task_type": "CAUSAL_LM"}, "CausalLM", {}),
        ({"task_type": "SEQ_CLS", "lora_alpha": 32}, "SequenceClassification", {"num_labels": 3}),
    ],
    ids=["defaults", "dora", "ia3", "a new head"],
)
def test_only_the_adapter_travels_and_peft_opens_the_result(tmp_path, base, disk, lora, kind, arguments):
    import peft
    import transformers

    def load():
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(base, **arguments)

    before, own = snapshot(base), peft.get_peft_model(load(), peft.get_peft_config({"peft_type": "LORA", **lora}))
    job = run(tmp_path, SafetensorsPersistor(base, lora=lora, model_args=arguments or None), adding(0.01), disk)
    assert result_of(job).keys() == peft.get_peft_model_state_dict(own).keys()
    assert snapshot(base) == before

    peft.set_peft_model_state_dict(own, result_of(job))
    opened = getattr(peft, "AutoPeftModel" + f"For{kind}" * bool(lora)).from_pretrained(job.app / "model", **arguments)
    assert torch.equal(opened(TOKENS).logits, own.eval()(TOKENS).logits)
    assert not torch.allclose(opened(TOKENS).logits, load()(TOKENS).logits)
    assert transformers.AutoTokenizer.from_pretrained(job.app / "model")("a").input_ids
    assert not (job.app / "model/config.json").exists()


def test_it_starts_as_peft_does_from_the_seed_0_and_takes_a_dtype(tmp_path, base):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    wanted = peft.get_peft_model_state_dict(peft.get_peft_model(model, peft.LoraConfig(r=3)))
    torch.manual_seed(1)
    for dtype in (torch.float32, torch.bfloat16):
        first = first_model(tmp_path, SafetensorsPersistor(base, lora=peft.LoraConfig(r=3), dtype=dtype))
        assert_same({name: first[name] for name in wanted}, {name: each.to(dtype) for name, each in wanted.items()})


def test_a_new_head_has_to_be_in_the_adapter(tmp_path, base):
    start = SafetensorsPersistor(base, model_class="GPT2ForSequenceClassification", lora={})
    with pytest.raises(TensorStreamError, match=r"'score\.weight' start untrained and are not in the adapter"):
        first_model(tmp_path, start)


def test_it_resumes_only_on_the_same_base_and_at_the_same_scale(tmp_path, base):
    def submit(folder, rounds, **lora):
        return run(tmp_path, SafetensorsPersistor(folder, lora=lora), adding(1), True, rounds, tmp_path / "resume")

    submit(base, 1)
    for folder, lora in ((tiny_gpt2.build(tmp_path / "other", width=16, seed=1), {}), (base, {"lora_alpha": 64})):
        refused = submit(folder, 2, **lora)
        assert not refused.rounds and "is of another model" in refused.panics[0]
    assert submit(base, 2).rounds == [1]
