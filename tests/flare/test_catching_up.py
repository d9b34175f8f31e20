"""The Hugging Face Trainer and Lightning under NVFlare's integrations, in a resumed job and in an unbroken one."""

import pytest
import torch
from nvflare.app_common.abstract.fl_model import FLModel

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.trainer import fit, hooks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]

ROUNDS = 4


class Server:
    """Stands in for the Client API. It sends the rounds from `first` on, as a site does in a resumed job."""

    def __init__(self, first, module, monkeypatch):
        hooks.install(fit.frameworks.IN_PROCESS)
        self.round, self.first, self.task, self.fit = first, first, None, fit.TrainerFit()
        answers = {"init": None, "clear": None, "get_config": {}, "is_train": True, "is_evaluate": False}
        for name, answer in {**answers, "is_submit_model": False}.items():
            monkeypatch.setattr(module, name, lambda *_, answer=answer, **__: answer, raising=False)
        for name in ("receive", "send", "is_running"):
            monkeypatch.setattr(module, name, getattr(self, name), raising=False)

    def is_running(self):
        return self.round < ROUNDS and bool(self.receive())

    def receive(self):
        meta = {"nvflare_tensor_stream_trained": self.first} if self.round == self.first else {}
        params = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
        self.task = self.task or FLModel(params=params, current_round=self.round, total_rounds=ROUNDS, meta=meta)
        return self.fit.received(self.task)

    def send(self, *_, **__):
        self.round, self.task = self.round + 1, None


def assert_goes_on(steps_from, first):
    """`steps_from(first)` runs a job, and returns each step's round, rate, batch and counts."""
    whole, resumed = steps_from(0), steps_from(first)
    assert resumed and resumed == [step for step in whole if step[0] >= first]
    assert [step[1:] for step in resumed] != [step[1:] for step in whole[: len(resumed)]]


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    from nvflare.app_opt.hf import api
    from transformers import Trainer, TrainingArguments

    def run(first, budget, **settings):
        server, steps = Server(first, api.flare_api, monkeypatch), []
        monkeypatch.setattr(api, "_init_client_api_for_rank", lambda _: None)
        monkeypatch.setattr(api, "_ACTIVE_STATE", None)

        class Model(torch.nn.Linear):
            def forward(self, x):
                rate = trainer.optimizer.param_groups[0]["lr"]
                steps.append((server.round, rate, x.flatten().tolist(), trainer.state.global_step))
                return {"loss": super().forward(x).mean()}

        how = {"use_cpu": True, "report_to": [], "learning_rate": 0.01, "per_device_train_batch_size": 2, **settings}
        rows = [{"x": torch.tensor([float(row)])} for row in range(10)]
        trainer = Trainer(Model(1, 1), TrainingArguments(tmp_path / str(first), **how), None, rows, rows)
        api.patch(trainer, **budget)
        while server.is_running():
            api._get_active_state()._reset_completed_task()
            trainer.train()
        assert not list(tmp_path.glob("*/resumed-*"))
        return steps

    return run


@pytest.mark.parametrize(
    ("first", "budget", "settings"),
    [
        (3, {"local_steps": 1}, {}),
        (2, {"local_steps": 3}, {"lr_scheduler_type": "cosine", "warmup_steps": 2, "logging_steps": 1}),
        (1, {"local_epochs": 1}, {"gradient_accumulation_steps": 2}),
    ],
)
def test_the_trainer_goes_on_with_its_rate_and_its_batches(hugging_face, first, budget, settings):
    assert_goes_on(lambda first: hugging_face(first, budget, **settings), first)


def test_a_trainer_that_starts_anew_in_each_round_still_does(hugging_face):
    assert hugging_face(3, {"local_steps": 2, "restore_state": False})[0][1::2] == (0.01, 0)


def test_a_trainer_whose_rate_follows_its_metrics_is_refused(hugging_face):
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}
    with pytest.raises(TensorStreamError, match="follows its past metrics"):
        hugging_face(2, {"local_steps": 1}, **settings)


@pytest.fixture
def lightning(monkeypatch):
    import pytorch_lightning as pl
    from nvflare.app_opt.lightning import api

    def run(first, schedule, patch=None, late=False, **limits):
        server, steps = Server(first, api, monkeypatch), []
        monkeypatch.setattr("nvflare_tensor_stream.flare.trainer.catching_up._seen", set())

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.bias = torch.nn.Parameter(torch.ones(1, 1)), torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                rate = self.optimizers().param_groups[0]["lr"]
                steps.append((server.round, rate, batch.tolist(), self.global_step, self.current_epoch))
                return (self.weight * batch + self.bias).mean()

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), 0.1)
                return {"optimizer": optimizer, "lr_scheduler": schedule(optimizer, self.trainer)}

        torch.manual_seed(0)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        module, trainer = Module(), pl.Trainer(accelerator="cpu", **quiet, **limits)
        if late:
            server.receive()
        api.patch(trainer, **patch or {})
        loader = torch.utils.data.DataLoader(torch.arange(10.0), 2, shuffle=True)
        while server.is_running():
            trainer.fit(module, loader)
        return steps

    return run


def by_epoch(optimizer, trainer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def by_step(optimizer, trainer):
    return {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40), "interval": "step", "frequency": 2}


def by_the_limits(optimizer, trainer):
    total = trainer.estimated_stepping_batches
    return {
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total),
        "interval": "step",
    }


@pytest.mark.parametrize("schedule", [by_epoch, by_step, by_the_limits])
@pytest.mark.parametrize(
    "limits",
    [{"max_epochs": 1}, {"max_epochs": 2, "accumulate_grad_batches": 2}, {"max_steps": 3}, {"max_steps": 7}],
    ids=str,
)
def test_lightning_goes_on_with_its_rate_and_its_batches(lightning, schedule, limits):
    assert_goes_on(lambda first: lightning(first, schedule, **limits), 2)


def test_lightning_that_restarts_its_schedule_in_each_round_still_does(lightning):
    assert_goes_on(lambda first: lightning(first, by_step, {"restore_state": False}, max_epochs=1), 2)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"patch": {"update_fit_loop": False}}, "Leave update_fit_loop"),
        ({"late": True}, "Patch it before the loop"),
        (
            {"schedule": lambda it, _: {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(it), "monitor": "x"}},
            "follows its past metrics",
        ),
    ],
)
def test_lightning_is_refused_where_its_schedule_cannot_be_known(lightning, how, words):
    with pytest.raises(TensorStreamError, match=words):
        lightning(2, **{"schedule": by_epoch, "max_epochs": 1, **how})
