"""The model that a site trains, for each of the job's flags."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def lora_config(rank: int) -> dict:
    """Returns the LoRA settings. The server makes the first adapter from the same settings."""
    return {"task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}


def load(name: str, lora: int | None, train_layers: int | None, result_dtype: str | None) -> torch.nn.Module:
    """Returns the model to train. It is float32 even in a bf16 job, where small steps would round to nothing."""
    if lora:
        import peft

        base = AutoModelForCausalLM.from_pretrained(name).float()
        model = peft.get_peft_model(base, peft.LoraConfig(**lora_config(lora)))
    else:  # the weights come from the server
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).float()
    if train_layers:
        freeze_all_but_last(model, train_layers)
    if result_dtype == "bf16":
        model.register_state_dict_post_hook(_round_adapter if lora else _round_all)
    return model


def layers_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    depth = model.config.num_hidden_layers
    return next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == depth)


def freeze_all_but_last(model: torch.nn.Module, layers: int) -> None:
    """Leaves the last transformer layers to train, with what follows them: the final norm and an untied head.

    Frozen tensors are returned like the rest: the stream sees that they have not changed, and skips them.
    """
    first = next(layers_of(model)[-layers:].parameters())
    reached = False
    for parameter in model.parameters():
        reached = reached or parameter is first
        parameter.requires_grad_(reached)


def _round_all(model: torch.nn.Module, state: dict, *_) -> None:
    state.update({name: tensor.bfloat16() for name, tensor in state.items() if tensor.is_floating_point()})


def _round_adapter(model: torch.nn.Module, state: dict, *_) -> None:
    state.update({name: tensor.bfloat16() for name, tensor in state.items() if "lora_" in name})
