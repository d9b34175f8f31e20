"""An admin's request to stop, in NVFlare's server runner with real transfers."""

import pytest
import torch
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.private.fed.server.server_commands import ServerCommands

from nvflare_tensor_stream.journal import Ended, Stopped
from nvflare_tensor_stream.submission import STOP

from ..command import records
from ..ends import assert_same, moved, random_model
from .streamed_rounds import Rounds


def ask_to_stop(job):
    return ServerCommands.get_app_command(STOP)[0](STOP, {}, job.engine.new_context())["will_stop"]


def training(job, stop_in=None):
    def train(site, round, model):
        if (site, round) == ("site-1", stop_in):
            assert ask_to_stop(job)
        return {"params": moved(model, 10 * round + int(site[-1]), 0.001), "steps": int(site[-1])}

    return train


def test_the_job_finishes_after_that_round_sends_none_of_it_ahead_and_can_go_on(tmp_path):
    options = {"resume": str(tmp_path / "run")}
    first = Rounds(tmp_path / "first", random_model(), options, num_rounds=4)
    first.play(training(first, stop_in=1), range(2))
    assert [records(first.folder, Stopped)[0].round, records(first.folder, Ended)[0].status] == [1, "finished"]
    assert {round for (_, round), nbytes in first.bytes_ahead.items() if nbytes} == {0}

    second = Rounds(tmp_path / "second", random_model(), options, num_rounds=4)
    second.play(training(second), range(2, 4))
    whole = Rounds(tmp_path / "whole", random_model(), num_rounds=4)
    assert_same(second.saved, whole.play(training(whole)).saved)
    assert all(torch.equal(first.saved[name], each) for name, each in whole.trained_on["site-1", 2].items())


@pytest.mark.parametrize("round", [0, 1])
def test_only_a_job_that_had_rounds_left_counts_as_stopped(tmp_path, round):
    job = Rounds(tmp_path, random_model(), num_rounds=2)
    job.play(training(job, stop_in=round), range(round + 1))
    assert (len(records(job.folder, Stopped)), job.failure) == (1 - round, None)


def test_nvflares_own_rounds_cannot_be_stopped(tmp_path):
    job = Rounds(tmp_path, random_model(), kind=FedAvg)
    assert not ask_to_stop(job)
    job.close()
