"""Whom the server calls, and how a client waits, with NVFlare's own communicator and no network."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from nvflare.apis.client import Client
from nvflare.apis.controller_spec import Task
from nvflare.apis.fl_constant import FLContextKey, ReservedKey, SystemConfigs
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.fuel.utils.config_service import ConfigService

from nvflare_tensor_stream.flare.patches import pacing
from nvflare_tensor_stream.flare.streaming.pacing import ClientPacing


def context(runner, **props):
    fl_ctx = FLContext()
    for key, value in {FLContextKey.RUNNER: runner, ReservedKey.ENGINE: MagicMock(), **props}.items():
        fl_ctx.set_prop(key, value, private=True, sticky=False)
    return fl_ctx


class Workflow:
    def __init__(self):
        self.communicator = WFCommServer()
        self.communicator._engine, self.communicator.fire_event = MagicMock(), MagicMock()
        self.fl_ctx, self.task = (
            context(SimpleNamespace(current_wf=SimpleNamespace(controller=self))),
            Task("t", Shareable()),
        )

    def called(self):
        return [name for name, _ in pacing.waiting_tasks(self.fl_ctx)]

    def serve(self, name, *, answered=True):
        task_name, task_id, _ = self.communicator.process_task_request(Client(name, name), self.fl_ctx)
        assert task_name
        if answered:
            self.communicator.process_submission(Client(name, name), task_name, task_id, Shareable(), self.fl_ctx)


def test_a_broadcast_calls_those_who_do_not_have_it_yet():
    flow = Workflow()
    flow.communicator.broadcast(flow.task, flow.fl_ctx, ["a", "b", "c"])
    flow.serve("b", answered=False)
    assert flow.called() == ["a", "c"]


@pytest.mark.parametrize("mishap", ["never asks", "never answers"])
def test_a_relay_calls_whoever_is_next_also_after_a_site_was_passed_over(mishap):
    flow, timeouts = Workflow(), {"task_assignment_timeout": 1000, "task_result_timeout": 1000}
    flow.communicator.relay(flow.task, flow.fl_ctx, ["a", "b", "c", "d"], dynamic_targets=False, **timeouts)
    assert flow.called() == ["a"]
    if mishap == "never asks":
        flow.task.schedule_time -= 1001
    else:
        flow.serve("a", answered=False)
        assert flow.called() == []
        flow.task.client_tasks[0].task_sent_time -= 1001
    for name, following in (("b", ["c"]), ("c", ["d"]), ("d", [])):
        flow.serve(name)
        assert flow.called() == following


def test_a_period_that_the_job_gives_is_kept_even_if_it_is_the_default_and_the_workflow_has_no_id(monkeypatch):
    workflow = ScatterAndGather(task_check_period=0.5)
    workflow.set_communicator(WFCommServer())
    config = {SystemConfigs.APPLICATION_CONF: {"workflows": [{"args": {"task_check_period": 0.5}}]}}
    monkeypatch.setattr(ConfigService, "get_section", config.get)
    flows = [SimpleNamespace(id="ScatterAndGather", controller=workflow)]
    pacing.shorten_task_checks(context(SimpleNamespace(config=SimpleNamespace(workflows=flows))), 0.01)
    assert workflow._task_check_period == 0.5


def test_a_client_waits_before_nvflare_starts_on_its_request_and_makes_none_after_an_abort(monkeypatch):
    monkeypatch.setattr(pacing, "shorten_trainer_checks", MagicMock())
    fetch, signal = MagicMock(return_value=(1000, False)), Signal()
    runner = SimpleNamespace(parent_target="server", fetch_and_run_one_task=fetch)
    first, second, third = (context(runner, **{ReservedKey.RUN_ABORT_SIGNAL: signal}) for _ in range(3))
    ClientPacing(first)
    assert runner.fetch_and_run_one_task(first) == (0, False)
    first.get_engine().get_cell().core_cell.register_request_cb.call_args.kwargs["cb"](None)  # the server calls
    runner.fetch_and_run_one_task(second)
    signal.trigger(True)
    runner.fetch_and_run_one_task(third)
    assert [call.args for call in fetch.call_args_list] == [(first,), (second,)]
