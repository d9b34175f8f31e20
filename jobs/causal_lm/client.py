"""Fine-tunes a causal language model on this site's text with the Hugging Face Trainer. `job.py` sets the arguments."""

import argparse
import tempfile

import corpus
import models
import nvflare.client.hf as flare
import torch
from flags import parser
from nvflare.client.tracking import SummaryWriter
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from nvflare_tensor_stream.mx import set_seed


class LossByRound(TrainerCallback):
    """Sends two losses to the server's TensorBoard: the global model's on held-out text, and the training loss."""

    def on_log(self, args, state, control, logs, **_) -> None:
        for name, tag in (("eval_loss", "loss"), ("train_loss", "train_loss")):
            if name in logs:
                SummaryWriter().add_scalar(tag, logs[name], flare.receive().current_round)


def main(args: argparse.Namespace, output: str) -> None:
    flare.init()
    site = flare.get_site_name()
    seed = args.seed * args.clients + corpus.site_index(site, args.clients)
    set_seed(seed)

    texts = corpus.documents(args.data, site, args.clients)
    train_set, held_out = corpus.token_blocks(texts, AutoTokenizer.from_pretrained(args.model), args.length)
    model = models.load(args.model, args.lora, args.train_layers, args.result_dtype)
    model.__fl_meta__ = {"NUM_STEPS_CURRENT_ROUND": len(train_set)}  # the site's weight in the average

    settings = TrainingArguments(
        output,
        max_steps=args.steps,  # the steps in each round
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        bf16=args.dtype == "bf16" and torch.cuda.is_available(),  # most CPUs emulate bf16, many times slower
        dataloader_pin_memory=torch.cuda.is_available(),
        prediction_loss_only=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        seed=seed,
    )
    blocks = corpus.Endless(train_set)
    trainer = Trainer(model, settings, corpus.as_batch, blocks, held_out, callbacks=[LossByRound()])

    flare.patch(trainer, restore_state=False)
    while flare.is_running():
        trainer.evaluate()  # loads the global model, and measures it
        trainer.train()  # sends the result when it ends


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
