"""An ordinary Hugging Face Trainer script: fine_tuner.py MODEL CLASS DTYPE STEPS [lora]"""

import random
import sys
import tempfile
from pydoc_data.topics import topics

import nvflare.client.hf as flare
import torch
import transformers

CLASSIFIER = "AutoModelForSequenceClassification"


def lora_config(kind: str) -> dict:
    if kind == CLASSIFIER:
        return {"task_type": "SEQ_CLS", "r": 8, "target_modules": ["q_lin", "v_lin"]}
    return {"task_type": "CAUSAL_LM", "r": 8}


def rows_of(name: str, kind: str, site: str) -> list[dict]:
    """Blocks of Python's language reference. A classifier learns which of two topics a block is from."""
    tokenizer, first = transformers.AutoTokenizer.from_pretrained(name), 0 if site == "site-1" else 64
    texts = (torch.tensor(tokenizer(topics[topic], verbose=False).input_ids) for topic in ("types", "string-methods"))
    blocks = [tokens[: 128 * 32].view(128, 32)[first : first + 64] for tokens in texts]
    order = random.Random(site).sample(range(64), 64)  # so that the first, which are held out, are like the rest
    pairs = ((blocks[label][at], label) for at in order for label in (0, 1))
    return [
        {"input_ids": block, "labels": torch.tensor(label) if kind == CLASSIFIER else block} for block, label in pairs
    ]


def load(name: str, kind: str, dtype: str) -> torch.nn.Module:
    return getattr(transformers, kind).from_pretrained(name).to(getattr(torch, dtype))


class Model(torch.nn.Module):
    """The server's in plain NVFlare, under the trainer's names."""

    def __init__(self, source: str, kind: str, dtype: str):
        super().__init__()
        for name, part in load(source, kind, dtype).named_children():
            self.add_module(name, part)


def main(name: str, kind: str, dtype: str, steps: str, lora: str = "") -> None:
    torch.set_num_threads(1)  # the sites share the cores
    flare.init()
    rows, model = rows_of(name, kind, flare.get_site_name()), load(name, kind, dtype)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**lora_config(kind)))
    with tempfile.TemporaryDirectory() as output:
        sizes = {"per_device_train_batch_size": 4, "learning_rate": 1e-3 if lora else 1e-4, "max_steps": int(steps)}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "label_names": ["labels"]}
        settings = transformers.TrainingArguments(output, use_cpu=True, lr_scheduler_type="constant", **sizes, **quiet)
        trainer = transformers.Trainer(model, settings, train_dataset=rows[8:], eval_dataset=rows[:8])
        settings.seed = random.Random(flare.get_site_name()).randrange(1 << 16)  # or both would draw the same labels
        flare.patch(trainer, restore_state=False)
        while flare.is_running():
            trainer.evaluate()
            trainer.args.seed += 1  # other batches in each round
            trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
