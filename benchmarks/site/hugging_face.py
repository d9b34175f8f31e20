"""An ordinary Hugging Face Trainer script: hugging_face.py MODEL_FOLDER LOSSES_FOLDER [lora]"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import nvflare.client.hf as flare
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


class Model(torch.nn.Module):
    """The server's: the whole model, or its adapter, under the trainer's names."""

    def __init__(self, folder: str, lora: bool):
        super().__init__()
        self.model, self.lora = load(folder, lora), lora

    def state_dict(self, *_, **__) -> dict[str, torch.Tensor]:
        from peft import get_peft_model_state_dict

        return get_peft_model_state_dict(self.model) if self.lora else self.model.state_dict()


def load(folder: str, lora: bool) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)) if lora else model


def main(folder: str, losses: str, lora: str = "") -> None:
    torch.set_num_threads(1)  # the sites share the cores
    flare.init()
    site = flare.get_site_name()
    tokens = AutoTokenizer.from_pretrained(folder)(
        topics["types" if site == "site-1" else "specialnames"], verbose=False
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens.input_ids[:1024]).view(32, 32)]
    with tempfile.TemporaryDirectory() as output:
        sizes = {"per_device_train_batch_size": 2, "learning_rate": 2e-3 if lora else 1e-4}
        settings = TrainingArguments(output, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **sizes)
        trainer = Trainer(load(folder, bool(lora)), settings, train_dataset=rows[4:], eval_dataset=rows[:4])
        flare.patch(trainer, restore_state=False, local_steps=2)
        while flare.is_running():
            with Path(losses, site).open("a") as file:
                print(repr(trainer.evaluate()["eval_loss"]), file=file)
            trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
