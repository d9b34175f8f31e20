"""Scripts that build their own model, as NVFlare documents them, against the job's."""

import copy
import json
import shutil
from types import SimpleNamespace

import nvflare.client as flare
import pytest
import torch

from nvflare_tensor_stream import SafetensorsPersistor, TensorStreamError, client

from ..aggregation.jobs import first_model
from .jobs import Job
from .kinds import loss_of, saved, train
from .test_saved_is_trained import LM, opened

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]
LOHA = {"peft_type": "LOHA", "target_modules": ["q_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), "LlamaForCausalLM")


def load(folder, lora=None, kind="AutoModelForCausalLM", **settings):
    import peft
    import transformers

    model = getattr(transformers, kind).from_pretrained(folder, **settings)
    return peft.get_peft_model(model, peft.get_peft_config({"peft_type": "LORA", **lora})) if lora else model


def plain(model, trained=None, after=lambda: None):
    """Returns a script that knows nothing of this package. It notes its loss after each round's training."""
    import peft

    def script():
        flare.init()
        is_adapter = isinstance(model, peft.PeftModel)
        while flare.is_running():
            params = flare.receive().params
            peft.set_peft_model_state_dict(model, params) if is_adapter else model.load_state_dict(params)
            train(model)
            after()
            (trained if trained is not None else []).append(loss_of(model))
            flare.send(
                flare.FLModel(params=peft.get_peft_model_state_dict(model) if is_adapter else model.state_dict())
            )

    return script


def refusal(tmp_path, start, model):
    trained = []
    with pytest.raises(TensorStreamError) as error:
        Job(tmp_path, start).run(plain(model, trained))
    assert not trained
    return str(error.value)


def test_another_base_of_the_same_shapes_is_stopped(tmp_path, base):
    other = load(saved(tmp_path / "other", "LlamaForCausalLM", seed=1), LM)
    assert f"base is not the job's, {base}: the values of" in refusal(
        tmp_path, SafetensorsPersistor(base, lora=LM), other
    )


def test_so_is_one_with_a_single_layer_fine_tuned_a_little(tmp_path, base):
    load(base, LM).save_pretrained(tmp_path / "adapter")
    (model := load(base, LM)).get_base_model().model.layers[1].mlp.up_proj.weight.data *= 1.0005
    assert "'model.layers.1.mlp.up_proj.weight' differ" in refusal(tmp_path, tmp_path / "adapter", model)


@pytest.mark.parametrize(
    ("jobs", "sites", "message"),
    [
        (LM, {**LM, "init_lora_weights": "pissa"}, "has init_lora_weights='pissa', which changes the base"),
        (LM, {**LM, "init_lora_weights": "olora"}, "has init_lora_weights='olora'"),
        ({**LM, "lora_alpha": 16}, LM, "has lora_alpha=8, and the job's has 16"),
        (LM, {**LM, "use_rslora": True}, "has use_rslora=True"),
        (LM, {**LM, "alpha_pattern": {"q_proj": 1}}, "has alpha_pattern="),
        ({**LOHA, "alpha": 16}, LOHA, "has alpha=8, and the job's has 16"),
        (LM, LOHA, "has peft_type='LOHA', and the job's has 'LORA'"),
    ],
)
def test_another_adapter_is_stopped_whatever_configs_are_alive(tmp_path, base, jobs, sites, message):
    unused = load(base, jobs)
    assert message in refusal(tmp_path, SafetensorsPersistor(base, lora=jobs), load(base, sites)) and unused


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_job_does_not_start_from_an_adapter_that_changed_its_base(tmp_path, base, start):
    load(base, {**LM, "init_lora_weights": start}).save_pretrained(tmp_path / "adapter")
    with pytest.raises(TensorStreamError, match=f"init_lora_weights='{start}'.*Save it as a plain LoRA adapter"):
        SafetensorsPersistor(tmp_path / "adapter").check()
    job = Job(tmp_path, tmp_path / "adapter").run(plain(load(base, LM)))
    assert not job.results and "Save it as a plain LoRA adapter" in job.failure


@pytest.mark.parametrize("lora", [None, LM], ids=["whole", "adapter"])
@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"rms_norm_eps": 0.1}, "has rms_norm_eps=0.1, and the job's has 1e-06"),
        ({"hidden_act": "relu"}, "has hidden_act='relu'"),
        ({"kind": "MistralForCausalLM"}, "is a MistralForCausalLM, and the job's is a LlamaForCausalLM"),
    ],
)
def test_another_class_or_setting_is_stopped(tmp_path, base, lora, own, message):
    assert message in refusal(tmp_path, SafetensorsPersistor(base, lora=lora), load(base, lora, **own))


def test_labels_differ_only_where_both_have_names(tmp_path):
    folder, kind = saved(tmp_path / "start", "BertForSequenceClassification"), "BertForSequenceClassification"
    start = SafetensorsPersistor(folder, model_args={"id2label": {0: "yes", 1: "no"}})
    assert "has id2label={'0': 'no'" in refusal(tmp_path, start, load(folder, kind=kind))
    unnamed = load(folder, kind=kind, id2label={0: "LABEL_0", 1: "LABEL_1"})
    assert len(Job(tmp_path, folder).run(plain(unnamed)).results) == 2


def quantised(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name.endswith("mlp.down_proj"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.bfloat16(),
        lambda model: model.half().float(),
        lambda model: model.double(),
        lambda model: model.config.update({"use_cache": False, "attention_dropout": 0.2, "pad_token_id": 7}),
        lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
        quantised,
    ],
    ids=["bf16", "through fp16", "fp64", "settings of training", "checkpointing", "quantised"],
)
def test_what_is_the_sites_own_choice_passes(tmp_path, base, change):
    pytest.importorskip("torchao") if change is quantised else None
    change(model := load(base, {**LM, "lora_dropout": 0.1, "init_lora_weights": "gaussian"}))
    job = Job(tmp_path, SafetensorsPersistor(base, lora=LM)).run(plain(model))
    assert len(job.results) == 2 and "could not be checked" not in job.verdict()


def test_merging_the_adapter_to_measure_it_is_no_change(tmp_path, base):
    model = load(base, LM)
    script = plain(model, after=lambda: (model.merge_adapter(), model.unmerge_adapter()))
    assert len(Job(tmp_path, SafetensorsPersistor(base, lora=LM)).run(script).results) == 2


@pytest.mark.parametrize("transfer", ["FULL", "DIFF"])
@pytest.mark.parametrize("head", [None, ["classifier"]])
def test_a_resnets_statistics_go_with_a_plain_scripts_adapter(tmp_path, transfer, head):
    folder, lora, trained = saved(tmp_path / "start", "ResNetForImageClassification"), {"modules_to_save": head}, []
    model = load(folder, lora := lora | {"target_modules": ["convolution"]}, "ResNetForImageClassification")
    job = Job(tmp_path, SafetensorsPersistor(folder, lora=lora), transfer=transfer).run(plain(model, trained))
    assert loss_of(opened(job.app / "model")) == pytest.approx(trained[-1], rel=1e-5)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_trained_part_of_the_base_stops_the_job_unless_it_is_local(tmp_path, base, name):
    def model():
        (made := load(base, LM)).get_base_model().get_parameter(name).requires_grad_()
        return made

    with pytest.raises(TensorStreamError, match=f"training changed 'base_model.model.{name}', which the adapter"):
        Job(tmp_path, SafetensorsPersistor(base, lora=LM)).run(plain(model()))
    job = Job(tmp_path, SafetensorsPersistor(base, lora=LM, local=f"*{name}")).run(plain(own := model()))
    assert torch.equal(job.own_model("site-1")[f"base_model.model.{name}"], own.get_base_model().get_parameter(name))
    assert all("lora_" in key for result in job.results for key in result["data"])
    assert not (job.app / "model/adapter_model.safetensors").exists() and "is not whole" in job.verdict()


def test_a_plain_script_cannot_train_p_tuning(tmp_path, base):
    lora = {**LM, "peft_type": "P_TUNING", "num_virtual_tokens": 2, "encoder_hidden_size": 4}
    assert "Use client.receive" in refusal(tmp_path, SafetensorsPersistor(base, lora=lora), load(base, lora))


def test_the_trainers_own_loading_checks_the_model_and_takes_the_statistics(tmp_path):
    from nvflare.app_opt.hf import api

    folder, lora = saved(tmp_path / "start", "ResNetForImageClassification"), {"target_modules": ["convolution"]}
    losses = []

    def script(own):
        trainer = SimpleNamespace(model=load(folder, own, "ResNetForImageClassification"))
        flare.init()
        while flare.is_running():
            api.utils.load_params(trainer, flare.receive().params, params_scope="adapter")
            losses.append(loss_of(trainer.model))
            train(trainer.model)
            losses.append(loss_of(trainer.model))
            params = api.utils.extract_params(trainer, "adapter")
            flare.send(flare.FLModel(params=params))

    job = Job(tmp_path, SafetensorsPersistor(folder, lora=lora), sites=2).run(lambda: script(lora))
    assert [losses[1], loss_of(opened(job.app / "model"))] == pytest.approx([losses[4], losses[-1]], rel=1e-5)
    with pytest.raises(TensorStreamError, match="has lora_alpha=1"):
        Job(tmp_path, SafetensorsPersistor(folder, lora=lora)).run(lambda: script(lora | {"lora_alpha": 1}))


def test_the_report_says_when_a_site_could_not_be_checked(tmp_path, base):
    def script():
        flare.init()
        while flare.is_running():
            flare.send(flare.FLModel(params=flare.receive().params))

    assert (
        "The model at site-1 could not be checked against the job's: its script"
        in Job(tmp_path, base).run(script).verdict()
    )

    load(base, LM).save_pretrained(adapter := tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": "/elsewhere"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    assert "the server does not have the adapter's base" in Job(tmp_path, adapter).run(plain(load(base, LM))).verdict()

    def loading(**folder):
        model = client.load_model(**folder)
        while client.receive(model):
            client.send(model, num_examples=1)

    with pytest.raises(TensorStreamError, match="in /elsewhere, which this site does not have"):
        Job(tmp_path, adapter).run(loading)
    assert Job(tmp_path, adapter).run(lambda: loading(folder=base)).results


def test_load_model_runs_a_models_own_code_only_if_the_site_says_so(tmp_path, base, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = shutil.copytree(base, tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Settings(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Settings\n"
    )
    classes = {"AutoConfig": "own.Settings", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))

    def script(**options):
        model = client.load_model(**options)
        while client.receive(model):
            client.send(model, num_examples=1)

    with pytest.raises(TensorStreamError, match=r"call load_model\(trust_remote_code=True\)"):
        Job(tmp_path, folder).run(script)
    assert not ran.exists()
    assert len(Job(tmp_path, folder).run(lambda: script(trust_remote_code=True)).results) == 2 and ran.exists()


def test_load_model_takes_no_kernel_from_the_jobs_config(tmp_path, base):
    folder = shutil.copytree(base, tmp_path / "own")
    config = json.loads((folder / "config.json").read_text()) | {"_attn_implementation": "someone/kernel"}
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    used = []
    Job(tmp_path, folder).run(
        lambda: (used.append(client.load_model().config._attn_implementation), plain(load(base))())
    )
    assert used == ["sdpa"]


def other_head(model):
    model.lm_head = torch.nn.Linear(16, 7, bias=False)


def fewer_layers(model):
    del model.model.layers[1].mlp


@pytest.mark.parametrize(("change", "message"), [(other_head, "'lm_head.weight'"), (fewer_layers, "layers.1.mlp")])
def test_a_base_with_a_reshaped_or_missing_tensor_is_stopped(tmp_path, base, change, message):
    change((model := load(base, LM)).get_base_model())
    assert message in refusal(tmp_path, SafetensorsPersistor(base, lora=LM), model)


def test_so_is_a_second_active_adapter(tmp_path, base):
    (model := load(base, LM)).add_adapter("earlier", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "earlier"])
    assert "also has the adapter 'earlier' active" in refusal(tmp_path, SafetensorsPersistor(base, lora=LM), model)


def sending(make):
    def script():
        model = make()
        while client.receive(model):
            train(model)
            client.send(model, num_examples=1)

    return script


def test_the_adapter_inside_a_module_is_compared_too(tmp_path, base):
    with pytest.raises(TensorStreamError, match="has lora_alpha=64, and the job's has 8"):
        Job(tmp_path, SafetensorsPersistor(load(base, LM))).run(sending(lambda: load(base, {**LM, "lora_alpha": 64})))


def test_an_adapter_may_have_a_compiled_block(tmp_path, base):
    layers = (model := load(base, LM)).get_base_model().model.layers
    layers[0] = torch.compile(layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        job = Job(tmp_path, SafetensorsPersistor(base, lora=LM)).run(sending(lambda: model))
        assert loss_of(opened(job.app / "model")) == pytest.approx(loss_of(model), rel=1e-5)


def test_each_site_may_have_a_local_head_with_its_own_labels(tmp_path):
    start = SafetensorsPersistor(saved(tmp_path / "start", "BertForSequenceClassification"), local="classifier.*")
    job = Job(tmp_path, start).run(sending(lambda: client.load_model(num_labels=5)))
    assert job.own_model("site-1")["classifier.bias"].shape == (5,) and "classifier.bias" not in job.saved()


def test_a_model_that_came_without_its_tokenizer_gives_none(tmp_path):
    model = load(saved(tmp_path / "start", "GPT2LMHeadModel"))
    with pytest.raises(TensorStreamError, match="has no tokenizer"):
        Job(tmp_path, SafetensorsPersistor(model)).run(client.load_processor)


@pytest.mark.parametrize("change", ["a head with a bias", "an untied head", "an added adapter"])
def test_a_transformers_model_that_is_not_as_its_config_says_keeps_every_tensor(tmp_path, base, change):
    import peft

    model = load(base)
    if "head" in change:
        model.lm_head = torch.nn.Linear(16, 50, bias="bias" in change)
    else:
        model.add_adapter(peft.LoraConfig())
    first = first_model(tmp_path, persistor := SafetensorsPersistor(model))
    torch.testing.assert_close(dict(first), dict(model.state_dict()))
    assert persistor.global_model_file_name == "FL_global_model.pt"


def test_a_tie_that_only_one_side_has_is_stopped(tmp_path, base):
    apart = load(base)
    apart.lm_head.weight = torch.nn.Parameter(apart.lm_head.weight.detach() + 1)
    assert "and the trainer's has them apart" in refusal(tmp_path, base, apart)
    assert "and the job's values differ" in refusal(tmp_path, SafetensorsPersistor(apart), load(base))


@pytest.mark.parametrize("server_has_it", [True, False])
def test_an_adapter_on_the_meta_device_gets_its_bases_buffers(tmp_path, server_has_it):
    kind, lora = "ResNetForImageClassification", {"target_modules": ["convolution"]}
    train(trained := load(saved(tmp_path / "first", kind), kind=kind))
    trained.save_pretrained(folder := tmp_path / "base")
    load(folder, lora, kind).save_pretrained(tmp_path / "adapter")
    own, losses = (
        shutil.copytree(folder, tmp_path / "own") if server_has_it else shutil.move(folder, tmp_path / "own"),
        [],
    )

    def script():
        model = client.load_model(own, device_map="meta")
        assert all(parameter.is_meta for parameter in model.get_base_model().classifier.parameters())
        while client.receive(model):
            losses.append(loss_of(model))
            client.send(model, num_examples=1)

    Job(tmp_path, tmp_path / "adapter").run(script)
    assert losses == pytest.approx([loss_of(trained)] * 2)
