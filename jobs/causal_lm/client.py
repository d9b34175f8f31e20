"""Fine-tunes a causal language model on this site's text. `job.py` sets the arguments."""

import argparse
from urllib.parse import unquote

import corpus
import nvflare.client as flare
import torch
from nvflare.client.tracking import SummaryWriter
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nvflare_tensor_stream.data import InfiniteDataLoader
from nvflare_tensor_stream.mx import get_logger, set_seed


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    # Paths come percent-encoded, because NVFlare splits a script's arguments at every space.
    parser.add_argument("--model", type=unquote, required=True)
    parser.add_argument("--data", type=unquote)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--train-layers", type=int)
    parser.add_argument("--lora", type=int)
    for name in ("--clients", "--steps", "--batch-size", "--length", "--seed"):
        parser.add_argument(name, type=int, required=True)
    return parser.parse_args()


def freeze_all_but_last(model: torch.nn.Module, layers: int) -> None:
    """Leaves the last transformer layers to train, with what follows them: the final norm and an untied head."""
    depth = model.config.num_hidden_layers
    stack = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == depth)
    first = next(stack[max(depth - layers, 0)].parameters())
    reached = False
    for parameter in model.parameters():
        reached = reached or parameter is first
        parameter.requires_grad_(reached)


def with_adapter(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def exchanged(model: torch.nn.Module, lora: int | None) -> dict:
    """The tensors that the server has too. They share the model's memory."""
    if not lora:
        return model.state_dict()
    import peft

    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


@torch.no_grad()
def load_weights(state: dict, weights: dict) -> None:
    """Strictly, except that a checkpoint may hold a tied tensor under only one of its names."""
    loaded = {state[name].data_ptr() for name in weights if name in state}
    wrong = [name for name in weights if name not in state or state[name].shape != weights[name].shape]
    if wrong := wrong + [name for name in state if state[name].data_ptr() not in loaded]:
        raise ValueError(f"the server's checkpoint does not fit --model; they differ in {', '.join(wrong[:5])}")
    for name, tensor in weights.items():
        state[name].copy_(tensor)


def weights_as(state: dict, dtypes: dict) -> dict:
    """A tied tensor is converted once, so that it stays one tensor."""
    distinct = {(state[name].data_ptr(), state[name].shape, dtype): state[name] for name, dtype in dtypes.items()}
    converted = {key: tensor.to(key[-1]) for key, tensor in distinct.items()}
    return {name: converted[state[name].data_ptr(), state[name].shape, dtype] for name, dtype in dtypes.items()}


def batch_loss(model: torch.nn.Module, tokens: torch.Tensor, bf16: bool) -> torch.Tensor:
    tokens = tokens.to(model.device)
    # Most CPUs emulate bf16, many times slower than they compute in fp32.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16 and model.device.type == "cuda"):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, held_out, batch_size: int, bf16: bool) -> float:
    model.eval()
    total = sum(batch_loss(model, tokens, bf16).item() * len(tokens) for tokens in DataLoader(held_out, batch_size))
    return total / len(held_out)


def train(model: torch.nn.Module, batches: InfiniteDataLoader, args: argparse.Namespace) -> float:
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, total = torch.optim.AdamW(trained, lr=args.learning_rate, fused=True), 0.0
    for _ in range(args.steps):
        loss = batch_loss(model, next(batches), args.dtype == "bf16")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    return total / args.steps


def main() -> None:
    args = parse_args()
    flare.init()
    site = flare.get_site_name()
    logger, writer = get_logger("causal_lm", console_output=False), SummaryWriter()
    set_seed(args.seed * args.clients + corpus.site_index(site, args.clients))

    texts = corpus.documents(args.data, site, args.clients)
    train_set, held_out = corpus.token_blocks(texts, AutoTokenizer.from_pretrained(args.model), args.length)
    batches = InfiniteDataLoader(DataLoader(train_set, args.batch_size, shuffle=True))
    # The weights are float32 here even with bf16, where small steps would round to nothing.
    if args.lora:
        model = with_adapter(AutoModelForCausalLM.from_pretrained(args.model).float(), args.lora)
    else:  # they come from the server
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model)).float()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    if args.train_layers:
        freeze_all_but_last(model, args.train_layers)
    logger.info("%s trains on %d blocks of %d tokens", site, len(train_set), args.length)

    while flare.is_running():
        task = flare.receive()
        load_weights(exchanged(model, args.lora), task.params)
        dtypes = {name: tensor.dtype for name, tensor in task.params.items()}
        task.params = None

        loss = held_out_loss(model, held_out, args.batch_size, args.dtype == "bf16")
        logger.info("%s, round %d: the global model's held-out loss is %.4f", site, task.current_round, loss)
        writer.add_scalar("loss", loss, task.current_round)
        writer.add_scalar("train_loss", train(model, batches, args), task.current_round)

        # Frozen tensors are returned like the rest: the stream sees that they have not changed, and skips them.
        params = weights_as(exchanged(model, args.lora), dtypes)
        flare.send(
            flare.FLModel(params=params, metrics={"loss": loss}, meta={"NUM_STEPS_CURRENT_ROUND": len(train_set)})
        )
        del params


if __name__ == "__main__":
    main()
