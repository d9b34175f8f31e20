"""Jobs that start from a Hugging Face folder, against transformers' own loading of it."""

import json
import shutil
import sys

import pytest
import torch
from nvflare.job_config.api import FedJob
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, TensorStreamError
from nvflare_tensor_stream.system import collector, memory

from .. import tiny_gpt2
from ..ends import assert_same
from ..flare.fedavg import Crash
from .jobs import EITHER, adding, first_model, result_of, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]  # one process imports it
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2},
    "BertForMaskedLM": SIZES,
    "LlamaForCausalLM": {**SIZES, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**SIZES, "num_key_value_heads": 1, "num_local_experts": 3},
}
EXPERTS = {**SIZES, "num_key_value_heads": 2, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
OTHERS = {
    "Qwen3MoeForCausalLM": {**EXPERTS, "num_experts": 4},
    "DeepseekV3ForCausalLM": {
        **EXPERTS,
        "n_routed_experts": 4,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    }
    | {"q_lora_rank": 8, "kv_lora_rank": 8},
}
TOKENS = torch.arange(12).reshape(2, 6)


def kind(name):
    import transformers

    return getattr(transformers, name)


def as_on_the_hub(name, weights):
    """The oldest and most used folders were written by releases with other names."""
    if name == "GPT2LMHeadModel":
        masks = {key.replace("c_attn.bias", "bias"): torch.ones(1, 1, 8, 8) for key in weights if "c_attn.bias" in key}
        return {key.removeprefix("transformer."): value for key, value in {**weights, **masks}.items()}
    if name == "BertForMaskedLM":
        renamed = (key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for key in weights)
        return {**dict(zip(renamed, weights.values(), strict=True)), "bert.pooler.dense.bias": torch.ones(16)}
    return weights


def saved(folder, name, sharded=False, **settings):
    torch.manual_seed(1)
    config = kind(name).config_class(**{**(MODELS | OTHERS)[name], "decoder_start_token_id": 0, **settings})
    kind(name)(config).save_pretrained(folder, max_shard_size="8KB" if sharded else "9GB")
    files = sorted(folder.glob("*.safetensors"))
    assert (len(files) > 1) == sharded
    for file in files:
        save_file(as_on_the_hub(name, load_file(file)), file, {"format": "pt"})
    if sharded:
        index = {"metadata": {}, "weight_map": {key: file.name for file in files for key in load_file(file)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "vocab.txt").write_text("a\nb\n")
    return folder


def step(model, site):
    model.eval().zero_grad()
    labels = {"labels": torch.tensor([0, 2]) if "Classification" in type(model).__name__ else TOKENS + site}
    model(TOKENS + site, **labels).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def training(model, sent):
    def train(params, site, round):
        sent.append(dict(params))
        model.load_state_dict(params, strict=True)
        return step(model, site)

    return train


def ties(state):
    return {frozenset(name for name in state if state[name].data_ptr() == it.data_ptr()) for it in state.values()}


@EITHER
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("name", MODELS)
def test_it_loads_strictly_trains_and_reloads(tmp_path, name, sharded, disk):
    folder, sent = saved(tmp_path / "hub", name, sharded), []
    model, reference = kind(name).from_pretrained(folder), kind(name).from_pretrained(folder)
    job = run(tmp_path, folder, training(model, sent), disk, losses=[2, 1])
    assert_same(sent[0], dict(reference.state_dict()))
    assert ties(first_model(tmp_path, folder)) == ties(reference.state_dict())

    state = {key: tensor.clone() for key, tensor in reference.state_dict().items()}
    for result, file in (("best_model", "best_FL_global_model"), ("model", "FL_global_model")):
        first, second = (training(reference, [])(state, site, 0) for site in (1, 2))
        state = {key: (first[key] + 2 * second[key]) / 3 for key in state}
        loaded, report = kind(name).from_pretrained(job.app / result, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(dict(loaded.state_dict()), state)
        assert ties(loaded.state_dict()) == ties(reference.state_dict())
        is_linked = (job.app / result / "model.safetensors").samefile(job.app / f"{file}.safetensors")
        assert is_linked == (load_file(job.app / result / "model.safetensors").keys() == state.keys())
        assert {path.name for path in (job.app / result).iterdir()} - {"generation_config.json"} == {
            *("config.json", "model.safetensors", "vocab.txt")
        }


@pytest.mark.parametrize("named", ["BertForSequenceClassification", "transformers.AutoModelForSequenceClassification"])
def test_a_new_head_trains_is_the_same_in_each_job_and_gets_its_config(tmp_path, named, caplog):
    from transformers import AutoModelForSequenceClassification as Auto

    folder, sent = saved(tmp_path / "hub", "BertForMaskedLM"), []
    model = Auto.from_pretrained(folder, num_labels=3)
    starts = [SafetensorsPersistor(folder, model_class=named, model_args={"num_labels": 3}) for _ in range(2)]
    job, _ = (run(tmp_path, start, training(model, sent), num_rounds=1) for start in starts)
    assert_same(sent[0], sent[2])
    assert "these start untrained: 'bert.pooler.dense.weight', 'classifier.bias'" in caplog.text
    assert_same(dict(sorted(Auto.from_pretrained(job.app / "model").state_dict().items())), result_of(job))
    assert not torch.equal(result_of(job)["classifier.weight"], sent[0]["classifier.weight"])

    again = SafetensorsPersistor(job.app / "model", model_args={"num_labels": 5})
    assert result_of(run(tmp_path, again, adding(1)))["classifier.bias"].tolist() == [2] * 5


def test_a_base_model_is_named_by_its_class(tmp_path):
    folder = saved(tmp_path / "hub", "LlamaForCausalLM")
    job = run(tmp_path, SafetensorsPersistor(folder, model_class=kind("LlamaModel")), adding(0))
    assert_same(result_of(job), dict(sorted(kind("LlamaModel").from_pretrained(folder).state_dict().items())))


@EITHER
def test_a_head_that_was_not_named_stops_the_job_at_the_first_result(tmp_path, disk):
    folder = saved(tmp_path / "hub", "BertForMaskedLM")
    state = kind("BertForSequenceClassification").from_pretrained(folder).state_dict()
    job = run(tmp_path, folder, lambda *_: state, disk)
    assert "site-1: 'bert.pooler.dense.weight'" in job.panics[0] and "lacks 'cls.predictions.bias'" in job.panics[0]
    assert "model_class=" in job.panics[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_class": "BertForNothing"}, "transformers has no model 'BertForNothing'"),
        ({"model_class": "pipeline"}, "transformers has no model 'pipeline'"),
        ({"model_class": "MixtralModel"}, "would start untrained, and the folder has .* Correct model_class"),
        ({"model_class": "os.system"}, "must be one of transformers' models"),
        ({"model_class": "AutoModelForImageClassification"}, "cannot load .* as AutoModelForImageClassification"),
        ({"model_args": {"num_lables": 3}}, "model_args has 'num_lables'"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, message):
    folder = saved(tmp_path / "hub", "BertForMaskedLM", num_key_value_heads=1)
    with pytest.raises(TensorStreamError, match=message):
        first_model(tmp_path, SafetensorsPersistor(folder, **arguments))


def test_no_code_from_the_folder_is_run(tmp_path):
    folder = saved(tmp_path / "hub", "LlamaForCausalLM")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(own))
    (folder / "train.py").write_text("print('mine')")
    job = run(tmp_path, folder, adding(1))
    assert result_of(job).keys() == load_file(folder / "model.safetensors").keys()
    assert [path.name for path in (job.app / "model").glob("*.py")] == ["own.py"]
    with pytest.raises(TensorStreamError, match="as AutoModel"):
        first_model(tmp_path, SafetensorsPersistor(folder, model_class="AutoModel"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GPT2LMHeadModel"])
def test_without_transformers_its_folder_is_refused_before_any_round(tmp_path, monkeypatch, name):
    folder = saved(tmp_path / "hub", name, sharded=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    job = run(tmp_path, folder, adding(1))
    assert not job.rounds
    assert "pip install 'nvflare-tensor-stream[transformers]'" in job.panics[0]
    index = folder / "model.safetensors.index.json"
    assert job.panics[0].endswith(f"that they are saved with, give {index}")
    assert first_model(tmp_path, index).keys() == json.loads(index.read_text())["weight_map"].keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": None}, "its config names no architecture; give model_class"),
        ({"quantization_config": {"quant_method": "gptq"}}, "it is quantised"),
        ({"architectures": ["Subclass"]}, "transformers has no model 'Subclass'"),
        ({"architectures": ["New"], "model_type": "new", "transformers_version": "99.0"}, "upgrade transformers"),
        ({"num_hidden_layers": 3}, "'model.layers.2.* would start untrained"),
    ],
)
def test_a_folder_whose_model_would_be_a_guess_is_refused(tmp_path, changes, message):
    config = saved(tmp_path / "hub", "LlamaForCausalLM") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **changes}))
    with pytest.raises(TensorStreamError, match=message):
        first_model(tmp_path, config.parent)


@pytest.mark.parametrize("winner", ["model.safetensors", "named.safetensors"])
def test_of_several_files_of_weights_it_takes_the_one_that_transformers_would(tmp_path, winner):
    folder = saved(tmp_path / "hub", "LlamaForCausalLM", sharded=True)
    old = {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
    for number, name in enumerate({"model.safetensors", winner}, 1):
        save_file({key: value + number for key, value in old.items()}, folder / name, {"format": "pt"})
    if winner != "model.safetensors":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "transformers_weights": winner}))
    assert_same(
        dict(first_model(tmp_path, folder)), dict(kind("LlamaForCausalLM").from_pretrained(folder).state_dict())
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLM", "MixtralForCausalLM", "T5ForConditionalGeneration"])
def test_what_transformers_keeps_in_fp32_is_not_rounded(tmp_path, name, dtype):
    folder = saved(tmp_path / "hub", name)
    wanted = kind(name).from_pretrained(folder, torch_dtype=getattr(torch, dtype)).state_dict()
    assert_same(dict(first_model(tmp_path, SafetensorsPersistor(folder, dtype=dtype))), dict(wanted))


def test_an_optimizer_steps_the_classes_parameters_and_not_its_buffers(tmp_path):
    folder, aggregator = (
        saved(tmp_path / "hub", "DeepseekV3ForCausalLM"),
        DiskAggregator(optimizer="sgd", optimizer_args={"lr": 2}),
    )
    model, got = (
        kind("DeepseekV3ForCausalLM").from_pretrained(folder),
        result_of(run(tmp_path, folder, adding(1), aggregator, 1)),
    )
    moves = {name: round(float((got[name] - tensor).mean())) for name, tensor in model.state_dict().items()}
    assert {name for name, move in moves.items() if move == 2} == dict(model.named_parameters()).keys() != moves.keys()


OWN_FILES = {
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]),
    "tokenizer_config.json": json.dumps({"tokenizer_class": "LukeTokenizer"}),
    **dict.fromkeys(("sentence_bert_config.json", "entity_vocab.json", "1_Pooling/config.json"), "{}"),
    **dict.fromkeys(("2_Dense/config.json", "2_Dense/model.safetensors", "qformer_tokenizer/tokenizer.json"), "{}"),
    **dict.fromkeys(("chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"), "text"),
}
USERS_FILES = ("train.json", "notes.txt", "train.py", "README.md", "data/config.json", "checkpoint-5/tokenizer.json")


@pytest.mark.parametrize("packed", [False, True])
def test_all_of_the_models_own_files_and_no_others_leave_its_folder(tmp_path, monkeypatch, packed):
    folder = saved(tmp_path / "hub", "BertForMaskedLM")
    wanted = {path.name: path.read_bytes() for path in folder.iterdir()} | {k: v.encode() for k, v in OWN_FILES.items()}
    for name, text in (OWN_FILES | dict.fromkeys(USERS_FILES, "mine")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

    def train(params, *_):
        shutil.rmtree(folder, ignore_errors=True)
        return params

    if packed:
        monkeypatch.chdir(tmp_path)
        (job := FedJob("job")).to_server(SafetensorsPersistor("hub"))
        job.to_clients(DiskAggregator())
        job.export_job("out")
    made = tmp_path / "out/job/app/config/hub" if packed else run(tmp_path, folder, train).app / "model"
    got = {str(path.relative_to(made)): path.read_bytes() for path in made.rglob("*") if path.is_file()}
    assert got.keys() == wanted.keys()
    assert all(got[name] == wanted[name] for name in OWN_FILES)


def test_a_hub_name_works_like_its_folder(tmp_path, monkeypatch):
    from huggingface_hub import constants

    cached = tmp_path / "cache/models--someone--tiny"
    folder = saved(cached / "snapshots" / ("a" * 40), "GPT2LMHeadModel")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(result_of(run(tmp_path, "someone/tiny", adding(1))), result_of(run(tmp_path, folder, adding(1))))
    with pytest.raises(TensorStreamError, match="someone/else does not exist on this machine, and cannot be fetched"):
        first_model(tmp_path, "someone/else")


def test_dtypes_are_the_files_unless_one_is_given_and_the_config_follows(tmp_path):
    folder = saved(tmp_path / "hub", "LlamaForCausalLM")
    weights = {k: v + 1e-4 if "norm" in k else v.bfloat16() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    for dtype in (None, torch.float16):
        job = run(tmp_path, SafetensorsPersistor(folder, dtype=dtype), lambda params, *_: params)
        assert_same({k: result_of(job)[k] for k in weights}, {k: v.to(dtype or v.dtype) for k, v in weights.items()})
        assert kind("AutoModel").from_pretrained(job.app / "model").dtype == (dtype or torch.bfloat16)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_the_model_is_not_in_memory_while_it_is_converted_or_after(tmp_path, name):
    sizes = {"hidden_size": 256, "intermediate_size": 4096 if "Mixtral" in name else 12288, "num_hidden_layers": 4}
    folder, peaks = saved(tmp_path / "hub", name, **sizes), []
    nbytes, register = (folder / "model.safetensors").stat().st_size, torch.nn.modules.module

    def measure(*_):
        collector.trim()
        peaks.append(memory.anonymous_bytes())

    with register.register_module_parameter_registration_hook(measure):
        weights = first_model(tmp_path, folder)
    assert all(tensor.view(-1)[:: 1 << 10].any() for tensor in weights.values())
    measure()
    assert max(peaks) - peaks[0] < nbytes / 2


@EITHER
def test_an_adapters_folder_goes_round(tmp_path, disk):
    import peft

    base = tiny_gpt2.build(tmp_path / "base", width=16)
    model = peft.get_peft_model(
        kind("GPT2LMHeadModel").from_pretrained(base), peft.LoraConfig(r=2, fan_in_fan_out=True)
    )
    model.save_pretrained(tmp_path / "adapter")

    def train(params, site, round):
        assert not peft.set_peft_model_state_dict(model, params).unexpected_keys
        step(model, site)
        return {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(model).items()}

    job = run(tmp_path, tmp_path / "adapter", train, disk, losses=[2, 1])
    for folder, name in (("model", "FL_global_model"), ("best_model", "best_FL_global_model")):
        loaded = peft.PeftModel.from_pretrained(kind("GPT2LMHeadModel").from_pretrained(base), job.app / folder)
        state = dict(sorted(peft.get_peft_model_state_dict(loaded).items()))
        assert_same(state, result_of(job, f"{name}.safetensors"))
        assert all(tensor.any() for tensor in state.values())
    wrong = run(tmp_path, tmp_path / "adapter", lambda *_: model.state_dict(), disk)
    assert "return get_peft_model_state_dict(model)" in wrong.panics[0]


def test_a_job_that_resumes_with_no_round_left_still_hands_over_the_folders(tmp_path):
    folder, same = saved(tmp_path / "hub", "GPT2LMHeadModel"), {"resume": tmp_path / "run", "losses": [2, 1, 3]}

    def train(params, site, round):
        if round == 2:
            raise Crash
        return adding(1)(params)

    first = run(tmp_path, folder, train, num_rounds=3, **same)
    second = run(tmp_path, folder, train, num_rounds=2, **same)
    assert second.rounds == []
    for name in ("model/model.safetensors", "best_model/model.safetensors"):
        assert_same(result_of(second, name), result_of(first, name))


def test_a_jobs_own_folder_named_model_is_not_written_over(tmp_path):
    folder = saved(tmp_path / "hub", "GPT2LMHeadModel")
    job = run(tmp_path, "model", adding(1), prepare=lambda job: shutil.copytree(folder, job.app / "model"))
    assert (job.app / "model/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    assert "lm_head.weight" in result_of(job)
