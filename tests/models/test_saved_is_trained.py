"""The saved result, opened as the docs say, has the loss that the sites measured."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from nvflare_tensor_stream import SafetensorsPersistor, client
from nvflare_tensor_stream.checkpoint.contents import point_at_base

from .jobs import Job
from .kinds import loss_of, saved, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]
LM, CLASSES = {"task_type": "CAUSAL_LM"}, {"task_type": "SEQ_CLS"}
PROMPT = {**LM, "num_virtual_tokens": 3}
ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}
KINDS = {
    "a language model": ("GPT2LMHeadModel", {}),
    "new tokens": ("GPT2LMHeadModel", {"model_args": {"vocab_size": 53}}),
    "an untied head": ("LlamaForCausalLM", {"model_args": {"tie_word_embeddings": False}}),
    "experts": ("MixtralForCausalLM", {}),
    "translation": ("T5ForConditionalGeneration", {}),
    "a new head": ("BertForMaskedLM", {"model_class": "BertForSequenceClassification"}),
    "a vision transformer": ("ViTForImageClassification", {"model_args": {"num_labels": 5}}),
    "a ResNet": ("ResNetForImageClassification", {}),
    "speech to text": ("WhisperForConditionalGeneration", {}),
    "speech with CTC": ("Wav2Vec2ForCTC", {}),
    "LoRA": ("GPT2LMHeadModel", {"lora": {**LM, "lora_alpha": 32}}),
    "DoRA": ("LlamaForCausalLM", {"lora": {**LM, "use_dora": True, "target_modules": "all-linear"}}),
    "LoRA with biases": ("GPT2LMHeadModel", {"lora": {**LM, "bias": "all"}}),
    "LoRA on the embedding": ("GPT2LMHeadModel", {"lora": {**LM, "target_modules": ["wte", "c_attn"]}}),
    "LoRA with other rope": ("LlamaForCausalLM", {"lora": LM, "model_args": ROPE}),
    "LoRA with new tokens": ("LlamaForCausalLM", {"lora": LM, "model_args": {"vocab_size": 56}}),
    "LoRA with more labels": ("BertForSequenceClassification", {"lora": CLASSES, "model_args": {"num_labels": 4}}),
    "LoRA on convolutions": ("ResNetForImageClassification", {"lora": {"target_modules": ["convolution"]}}),
    "LoRA on speech": ("WhisperForConditionalGeneration", {"lora": {"target_modules": ["q_proj", "v_proj"]}}),
    "LoHa": (
        "ViTForImageClassification",
        {"lora": {"peft_type": "LOHA", "target_modules": ["projection"], "alpha": 4}},
    ),
    "IA3": ("T5ForConditionalGeneration", {"lora": {"peft_type": "IA3", "task_type": "SEQ_2_SEQ_LM"}}),
    "AdaLoRA": ("LlamaForCausalLM", {"lora": {**LM, "peft_type": "ADALORA", "total_step": 10, "lora_alpha": 512}}),
    "SHiRA": ("LlamaForCausalLM", {"lora": {**LM, "peft_type": "SHIRA", "r": 2}}),
    "prompt tuning": ("GPT2LMHeadModel", {"lora": {**PROMPT, "peft_type": "PROMPT_TUNING"}}),
    "prefix tuning": ("LlamaForCausalLM", {"lora": {**PROMPT, "peft_type": "PREFIX_TUNING"}}),
    "a projected prefix": (
        "LlamaForCausalLM",
        {"lora": {**PROMPT, "peft_type": "PREFIX_TUNING", "prefix_projection": True, "encoder_hidden_size": 8}},
    ),
    "P-tuning": ("GPT2LMHeadModel", {"lora": {**PROMPT, "peft_type": "P_TUNING", "encoder_hidden_size": 8}}),
}


def opened(folder):
    import peft
    import transformers

    if not (folder / "adapter_config.json").exists():
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        return model
    task = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    kind = {
        "CAUSAL_LM": "ForCausalLM",
        "SEQ_CLS": "ForSequenceClassification",
        "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
        None: "",
    }
    return getattr(peft, f"AutoPeftModel{kind[task]}").from_pretrained(folder)


def measuring(losses):
    """Returns a script that notes the loss of each model that it gets, by site and round."""

    def script():
        model, site = client.load_model(), int(client.site_name()[-1])
        as_loaded = loss_of(model, site)
        while task := client.receive(model):
            losses[site, task.current_round] = loss_of(model, site)
            assert losses[site, task.current_round] == as_loaded
            train(model, site)
            client.send(model, num_examples=site, metrics={"loss": -task.current_round})

    return script


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_has_the_loss_that_the_sites_measured(tmp_path, kind):
    name, arguments = KINDS[kind]
    start, losses = SafetensorsPersistor(saved(tmp_path / "start", name), **arguments), {}
    start.check()
    job = Job(tmp_path, start, sites=2).run(measuring(losses))
    assert job.failure is None and "could not be checked" not in job.verdict()

    result = shutil.move(job.app, tmp_path / "downloaded") / "best_model"  # the model that round 1 began with
    point_at_base(result)
    for site in (1, 2):
        assert loss_of(opened(result), site) == pytest.approx(losses[site, 1], rel=1e-5)
        assert losses[site, 1] != pytest.approx(losses[site, 0], rel=1e-4)


@pytest.mark.parametrize("kind", ["experts", "LoRA with new tokens"])
def test_a_kept_rounds_model_opens_as_the_last_one_does(tmp_path, kind):
    (name, arguments), losses = KINDS[kind], {}
    start = SafetensorsPersistor(saved(tmp_path / "start", name), **arguments)
    app = Job(tmp_path, start, sites=2, rounds=3, keep_every=2).run(measuring(losses)).app
    assert {*os.listdir(app / "round_1_model")} == {*os.listdir(app / "model")}
    assert all(
        load_file(file).keys() == load_file(app / "model" / file.name).keys() for file in app.glob("round*/*.saf*")
    )
    assert loss_of(opened(app / "round_1_model"), 1) == pytest.approx(losses[1, 2], rel=1e-5)


def test_a_job_goes_on_from_a_saved_adapter_with_its_statistics(tmp_path):
    lora, losses = {"target_modules": ["convolution"], "modules_to_save": ["classifier"]}, {}
    start = SafetensorsPersistor(saved(tmp_path / "start", "ResNetForImageClassification"), lora=lora)
    first = Job(tmp_path, start, sites=2, rounds=1).run(measuring({}))
    second = Job(tmp_path, first.app / "model", sites=2).run(measuring(losses))
    assert loss_of(opened(first.app / "model")) == pytest.approx(losses[1, 0], rel=1e-5)
    assert loss_of(opened(second.app / "best_model")) == pytest.approx(losses[1, 1], rel=1e-5)


def test_the_labels_of_an_adapters_job_are_the_results(tmp_path):
    labels = {"id2label": {0: "yes", 1: "no"}, "label2id": {"yes": 0, "no": 1}}
    start = SafetensorsPersistor(
        saved(tmp_path / "s", "BertForSequenceClassification"), lora=CLASSES, model_args=labels
    )
    assert opened(Job(tmp_path, start, sites=2, rounds=1).run(measuring({})).app / "model").config.id2label[0] == "yes"


def test_a_site_chooses_its_dtype_and_its_dropout(tmp_path):
    def script():
        model = client.load_model(dtype=torch.bfloat16, attn_pdrop=0.5)
        assert (model.dtype, model.config.attn_pdrop) == (torch.bfloat16, 0.5)
        while client.receive(model):
            client.send(model, num_examples=1)

    for lora in (None, LM):
        job = Job(tmp_path, SafetensorsPersistor(saved(tmp_path / "start", "GPT2LMHeadModel"), lora=lora)).run(script)
        assert len(job.results) == 2 and "could not be checked" not in job.verdict()
