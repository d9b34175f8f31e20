"""A job starts from the weights that the user meant, or not at all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import SafetensorsPersistor, StreamingFedAvgRecipe, TensorStreamError

from ..ends import assert_same
from ..hub import revision
from ..models.kinds import saved
from ..simulation import SITE
from .jobs import adding, first_model, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]
EMBEDDING = "transformer.wte.weight"


def edit(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "tokens"), [("GPT2LMHeadModel", 51), ("MixtralForCausalLM", 64), ("BertForMaskedLM", 40)]
)
def test_another_vocabulary_keeps_the_old_rows(tmp_path, name, tokens):
    import transformers

    folder = saved(tmp_path / "start", name)
    first = first_model(tmp_path, SafetensorsPersistor(folder, model_args={"vocab_size": tokens}))
    (wanted := getattr(transformers, name).from_pretrained(folder)).resize_token_embeddings(tokens)
    torch.testing.assert_close(dict(first), dict(wanted.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("setting", [{"n_positions": 64}, {"n_inner": 8}])
def test_no_other_trained_tensor_is_thrown_away_for_its_shape(tmp_path, setting):
    with pytest.raises(TensorStreamError, match=r"model_args change the shape of .* trained values would be lost"):
        first_model(tmp_path, SafetensorsPersistor(saved(tmp_path / "start", "GPT2LMHeadModel"), model_args=setting))


def test_an_untied_head_starts_as_the_embedding_and_a_new_layer_was_asked_for(tmp_path):
    settings = {"tie_word_embeddings": False, "n_layer": 3}
    first = first_model(tmp_path, SafetensorsPersistor(saved(tmp_path / "s", "GPT2LMHeadModel"), model_args=settings))
    assert torch.equal(first["lm_head.weight"], first[EMBEDDING]) and "transformer.h.2.ln_1.bias" in first


@pytest.mark.parametrize(
    "arguments", [{}, {"model_args": {"attn_pdrop": 0.0}}, {"model_class": "AutoModelForCausalLM"}, {"lora": {}}]
)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: {k: torch.empty(0) if "c_fc.weight" in k else v for k, v in weights.items()}, "ZeRO-3"),
        (lambda weights: {k: v for k, v in weights.items() if "h.1.ln_1" not in k}, "would start untrained"),
    ],
    ids=["emptied", "missing"],
)
def test_a_damaged_folder_is_refused_whatever_the_job_changes(tmp_path, arguments, damage, message):
    with pytest.raises(TensorStreamError, match=message):
        first_model(tmp_path, SafetensorsPersistor(edit(saved(tmp_path / "s", "GPT2LMHeadModel"), damage), **arguments))


@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "HubertForCTC"])
def test_a_tensor_that_only_training_uses_may_be_missing(tmp_path, name):
    folder = edit(saved(tmp_path / "s", name), lambda weights: {k: v for k, v in weights.items() if "masked" not in k})
    first, again = (first_model(tmp_path, folder) for _ in range(2))
    (new,) = (key for key in first if "masked_spec_embed" in key)
    assert first[new].abs().max() <= 1 and torch.equal(first[new], again[new])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A model whose tag v1, whose main branch and whose subfolder have other weights. Returns their folders."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tag, main = (saved(revision(tmp_path / "hub", "lab/m", c), "GPT2LMHeadModel", ord(c)) for c in "ab")
    (main.parents[1] / "refs/v1").write_text(tag.name)
    return {"revision": tag, "main": main, "subfolder": saved(main / "inner", "GPT2LMHeadModel")}


@pytest.mark.parametrize("where", ["alone", "model_args", "lora"])
@pytest.mark.parametrize("chosen", [{"revision": "v1"}, {"subfolder": "inner"}], ids=["revision", "subfolder"])
def test_a_revision_or_a_subfolder_gives_those_weights(tmp_path, hub, where, chosen):
    from peft import AutoPeftModel
    from transformers import AutoModelForCausalLM

    job = run(tmp_path, SafetensorsPersistor("lab/m", **chosen if where == "alone" else {where: chosen}), adding(0))
    if where == "lora" and "revision" in chosen:  # a tag can be moved
        assert json.loads((job.app / "model/adapter_config.json").read_text())["revision"] == hub["revision"].name
    model = (AutoPeftModel if where == "lora" else AutoModelForCausalLM).from_pretrained(job.app / "model")
    assert torch.equal(
        model.get_input_embeddings().weight, load_file(hub[min(chosen)] / "model.safetensors")[EMBEDDING]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"revision": "v9"}, "at the revision 'v9' does not exist"),
        ({"model_args": {"revision": "v9"}}, "at the revision 'v9' does not exist"),
        ({"lora": {"revision": "v9"}}, "at the revision 'v9' does not exist"),
        ({"subfolder": "absent"}, "no model in the subfolder 'absent'"),
        ({"subfolder": "../other"}, "must be a folder inside the model's"),
        ({"revision": "v1", "model_args": {"revision": "main"}}, "revision is given twice"),
        ({"model_args": {"cache_dir": "/somewhere"}}, "model_args has 'cache_dir'"),
    ],
)
def test_one_that_does_not_exist_is_an_error_as_the_job_is_built(hub, arguments, message):
    with pytest.raises(TensorStreamError, match=message):
        SafetensorsPersistor("lab/m", **arguments).check()


def test_a_folder_has_subfolders_and_no_revisions(tmp_path, hub):
    first = first_model(tmp_path, SafetensorsPersistor(hub["main"], subfolder="inner"))
    assert torch.equal(first[EMBEDDING], load_file(hub["subfolder"] / "model.safetensors")[EMBEDDING])
    with pytest.raises(TensorStreamError, match="revision is for a model on the Hub"):
        SafetensorsPersistor(hub["main"], revision="v1").check()


@pytest.mark.parametrize("old", [{}, {"revision": "of the old base"}])
def test_an_adapter_names_the_jobs_base_and_its_commit(tmp_path, hub, old):
    import peft

    lora = peft.LoraConfig(base_model_name_or_path="lab/old", **old)
    job = run(tmp_path, SafetensorsPersistor("lab/m", lora=lora), adding(0))
    config = json.loads((job.app / "model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("lab/m", hub["main"].name)


@pytest.mark.parametrize("pattern", ["model.safetensors-{}-of-00002.safetensors", "parts/[{}].safetensors"])
def test_the_shards_that_the_index_names_are_fetched(tmp_path, monkeypatch, pattern):
    import huggingface_hub

    remote, local = saved(tmp_path / "remote", "GPT2LMHeadModel"), tmp_path / ("c" * 40)
    weights = load_file(remote / "model.safetensors")
    (remote / "model.safetensors").rename(remote / "unlisted.safetensors")
    files = {name: pattern.format(f"0000{1 + at % 2}") for at, name in enumerate(weights)}
    (remote / "parts").mkdir()
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, remote / file, {"format": "pt"})
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def snapshot_download(name, allow_patterns, revision=None):
        names = (str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file())
        for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (local / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, local / file)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert torch.equal(first_model(tmp_path, "lab/m")[EMBEDDING], weights[EMBEDDING])
    assert not (local / "unlisted.safetensors").exists()


def changed_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def of_diffusers(folder):
    (folder / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"}))
    (folder / "model.safetensors").rename(folder / "diffusion_pytorch_model.safetensors")


def as_pointer(folder, name):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@pytest.mark.parametrize(
    ("change", "lora", "message"),
    [
        (lambda at: changed_config(at, quantization_config={"load_in_4bit": True}), {}, r"load_model\(quantization_co"),
        (of_diffusers, {}, "a model of diffusers.* give that module"),
        (of_diffusers, None, "a model of diffusers.* give that module"),
        (lambda at: as_pointer(at, "model.safetensors"), {}, "Git LFS pointer.*git lfs pull"),
        (lambda at: as_pointer(at, "pytorch_model.bin"), None, "Git LFS pointer.*git lfs pull"),
        (lambda at: (at / "model.safetensors").rename(at / "model.fp16.safetensors"), None, "has model.fp16.safet"),
    ],
)
def test_a_folder_that_cannot_start_says_why_and_how_to_go_on(tmp_path, change, lora, message):
    change(folder := saved(tmp_path / "start", "GPT2LMHeadModel"))
    with pytest.raises(TensorStreamError, match=message):
        StreamingFedAvgRecipe(model=folder, lora=lora, min_clients=2, train_script=SITE / "trainer.py")


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "ViTForImageClassification"])
def test_the_result_has_the_names_that_save_pretrained_writes(tmp_path, name):
    folder = saved(tmp_path / "start", name)
    job, first = run(tmp_path, folder, adding(1), losses=[2, 1]), load_file(folder / "model.safetensors")
    for result, rounds in (("best_model", 1), ("model", 2)):
        wanted = {key: tensor + rounds for key, tensor in first.items()}
        torch.testing.assert_close(load_file(job.app / result / "model.safetensors"), wanted)


def test_a_loaded_transformers_model_keeps_its_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    (model := AutoModelForCausalLM.from_pretrained(saved(tmp_path / "s", "GPT2LMHeadModel"))).lm_head.weight.data += 1
    job = run(tmp_path, SafetensorsPersistor(model), lambda params, *_: params)
    assert_same(AutoModelForCausalLM.from_pretrained(job.app / "model").state_dict(), model.state_dict())
