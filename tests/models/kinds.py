"""Tiny models of many kinds, each with a batch of inputs."""

import torch

TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SPEECH = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SPEECH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 5}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
CONFIGS = {
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, **TOKEN_IDS},
    "LlamaForCausalLM": {**TEXT, "initializer_range": 0.3, "tie_word_embeddings": True, **TOKEN_IDS},
    "MixtralForCausalLM": {**TEXT, "num_key_value_heads": 1, "num_local_experts": 3},
    "T5ForConditionalGeneration": {
        "vocab_size": 50,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        **TOKEN_IDS,
    },
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": {**TEXT, "id2label": {0: "no", 1: "yes"}},
    "ViTForImageClassification": {**TEXT, "image_size": 8, "patch_size": 4},
    "ResNetForImageClassification": {
        "embedding_size": 4,
        "hidden_sizes": [4, 8],
        "depths": [1, 1],
        "layer_type": "basic",
    },
    "WhisperForConditionalGeneration": {**SPEECH, "vocab_size": 50, "begin_suppress_tokens": None, **TOKEN_IDS},
    "Wav2Vec2ForCTC": {
        **TEXT,
        "conv_dim": [4],
        "conv_stride": [4],
        "conv_kernel": [8],
        "num_conv_pos_embedding_groups": 2,
    },
    "HubertForCTC": {
        **TEXT,
        "conv_dim": [4],
        "conv_stride": [4],
        "conv_kernel": [8],
        "num_conv_pos_embedding_groups": 2,
    },
}


def saved(folder, name, seed=0, **settings):
    """Saves an untrained model of one of transformers' classes, and returns its folder."""
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    kind(kind.config_class(**CONFIGS[name] | settings)).save_pretrained(folder)
    return folder


def batch(model, site=1):
    name, draw = type(getattr(model, "get_base_model", lambda: model)()).__name__, torch.Generator().manual_seed(site)
    tokens = torch.randint(2, 50, (4, 6), generator=draw)
    if "Image" in name:
        return {"pixel_values": 2 + torch.randn(4, 3, 8, 8, generator=draw)}
    if "Whisper" in name:
        return {"input_features": torch.randn(4, 4, 10, generator=draw), "decoder_input_ids": tokens}
    if "CTC" in name:
        return {"input_values": torch.randn(4, 160, generator=draw)}
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "T5" in name else {})


def loss_of(model, site=1):
    with torch.no_grad():
        inputs = batch(model, site)
        return torch.nn.functional.mse_loss(logits := model.eval()(**inputs).logits.float(), logits * 0 + 1).item()


def train(model, site=1):
    """Takes two steps towards a lower `loss_of`."""
    optimizer = torch.optim.Adam([each for each in model.train().parameters() if each.requires_grad], 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        (model(**batch(model, site)).logits.float() - 1).square().mean().backward()
        optimizer.step()
