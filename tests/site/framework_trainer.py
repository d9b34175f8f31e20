"""A tiny GPT-2 under the Hugging Face Trainer or Lightning, as NVFlare documents them. Each rank saves its weights.

Both have a prefix on their names, which the server's model lacks.
"""

import os
import sys
from pathlib import Path

import torch
from transformers import GPT2LMHeadModel

framework, folder = sys.argv[1], Path(sys.argv[2])
model, rank, history = GPT2LMHeadModel.from_pretrained(folder / "start"), os.environ.get("RANK", "0"), []
rows = [{"input_ids": row, "labels": row} for row in torch.arange(128).view(8, 16)]


def save(*_, **__):
    history.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    torch.save(history, folder / f"{framework}-{rank}.pt")


def note_place(optimizer, step):
    torch.save((optimizer.param_groups[0]["lr"], step), folder / f"{framework}-{rank}-place.pt")


def note_mapped():
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "tensor_stream_store" in line]
    (folder / f"mapped-{rank}.txt").write_text(str(len(mapped)))


def hugging_face():
    import nvflare.client.hf as flare
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Saving(TrainerCallback):
        on_step_begin = on_step_end = staticmethod(save)

        def on_train_begin(self, *_, **__):
            note_mapped()
            (folder / "wrapper.txt").write_text(type(trainer.model_wrapped).__name__)

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            note_place(optimizer, state.global_step)

    torch.distributed.init_process_group("gloo")
    settings = TrainingArguments(folder / "output", use_cpu=True, report_to=[], ddp_backend="gloo", learning_rate=0.01)
    trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=rows, callbacks=[Saving()])
    flare.patch(trainer, local_steps=1, server_key_prefix="model.")
    while flare.is_running():
        trainer.evaluate()
        trainer.train()


def lightning():
    import nvflare.client.lightning as flare
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.language_model = model

        def training_step(self, batch):
            note_place(self.optimizers(), self.global_step)
            return model(**batch).loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        on_train_batch_start = on_train_batch_end = staticmethod(save)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module, trainer = Module(), pl.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    flare.patch(trainer)
    while flare.is_running():
        trainer.fit(module, torch.utils.data.DataLoader(rows, len(rows)))


globals()[framework]()
