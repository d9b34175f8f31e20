"""What `ContextCleaner` lets go of, with real contexts and a real server end."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_event_type import AppEventType

from nvflare_tensor_stream import ContextCleaner
from nvflare_tensor_stream.flare.job.events import CLIENT, SERVER, handlers_of
from nvflare_tensor_stream.system import collector

from ..ends import Federation, moved, random_model


def fire(side, event, site, **props):
    fl_ctx = FLContext()
    for name, value in props.items():
        fl_ctx.set_prop(getattr(FLContextKey, name, None) or getattr(ReservedKey, name), value, True, False)
    fl_ctx.set_peer_context(FLContext())
    fl_ctx.get_peer_context().set_prop(FLContextKey.SHAREABLE, props.get("TASK_RESULT"), True, False)
    handlers_of(ContextCleaner)[side, event](ContextCleaner(), site, fl_ctx)
    return fl_ctx


def model():
    return DXO(DataKind.WEIGHTS, {"w": torch.ones(2), "rate": 0.1}).to_shareable()


@pytest.mark.parametrize("is_leaf", [True, False])
def test_the_message_that_brought_a_task_loses_its_tensors_unless_it_is_passed_on(is_leaf):
    message, task, pulled = model(), SimpleNamespace(data=None), SimpleNamespace(detached=False)
    props = {"TASK_DATA": message, "TASK_ID": "1", "RUNNER": SimpleNamespace(running_tasks={"1": task})}
    site = SimpleNamespace(pulled=lambda _: pulled)
    fl_ctx = fire(CLIENT, EventType.BEFORE_TASK_DATA_FILTER, site, **props, IS_LEAF=is_leaf)
    assert list(message["DXO"]["data"]) == (["rate"] if is_leaf else ["w", "rate"])
    assert list(fl_ctx.get_prop(FLContextKey.TASK_DATA)["DXO"]["data"]) == ["w", "rate"]
    assert (task.data is fl_ctx.get_prop(FLContextKey.TASK_DATA)) == is_leaf


def test_a_result_lives_only_as_long_as_the_workflow_keeps_it():
    result = model()
    tensor = weakref.ref(result["DXO"]["data"]["w"])
    fl_ctx = fire(SERVER, EventType.AFTER_PROCESS_SUBMISSION, None, TASK_RESULT=result)
    assert result["DXO"]["data"]["w"] is tensor()
    del result
    assert tensor() is None
    assert fl_ctx.get_prop(FLContextKey.TASK_RESULT)["DXO"]["data"] == {"rate": 0.1}


@pytest.mark.parametrize(
    "event", [EventType.BEFORE_PROCESS_TASK_REQUEST, AppEventType.ROUND_STARTED, EventType.END_WORKFLOW]
)
def test_an_abandoned_tasks_upload_is_deleted_and_a_standing_ones_is_not(tmp_path, event):
    federation = Federation(tmp_path, codec="raw")  # which keeps nothing but results
    tasks = {site: federation.fetch(site, random_model()) for site in "ab"}
    for seed, task in enumerate(tasks.values()):
        task.upload({"DXO": {"data": moved(task.model, seed)}})
    before, standing = federation.stored_bytes("server"), {tasks["a"].assignment.task_id: SimpleNamespace(task=1)}
    communicator = SimpleNamespace(process_task_check=lambda task_id, fl_ctx: standing.get(task_id))
    runner = SimpleNamespace(current_wf=SimpleNamespace(controller=SimpleNamespace(communicator=communicator)))
    fire(SERVER, event, federation, RUNNER=runner)
    assert [task.client for task in federation.server.assignments()] == ["a"]
    assert federation.stored_bytes("server") == before / 2 > 0


def test_what_exists_at_the_start_is_frozen_until_the_end():
    fire(SERVER, EventType.START_RUN, None)
    assert gc.get_freeze_count()
    fire(SERVER, EventType.END_RUN, None)
    assert not gc.get_freeze_count()


def test_a_request_within_a_round_frees_the_cycles_that_earlier_replies_left(tmp_path):
    cleaner, federation, handlers = ContextCleaner(), Federation(tmp_path), handlers_of(ContextCleaner)
    handlers[SERVER, AppEventType.ROUND_STARTED](cleaner, federation, FLContext())
    with collector.paused():
        reply = FLContext()
        reply.itself, freed = reply, weakref.ref(reply)
        del reply
        handlers[SERVER, EventType.BEFORE_PROCESS_TASK_REQUEST](cleaner, federation, FLContext())
        assert freed() is None
