"""What a site tells the server of its trainer's error."""

import logging

import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.shareable import make_reply
from nvflare.fuel.utils.config_service import ConfigService

from nvflare_tensor_stream.flare.components.envelope import FAILURE_KEY

from .test_missing_names import Client, make, streaming  # noqa: F401

TRACEBACK = ["Traceback (most recent call last):", '  File "client.py", line 3', "    load()", "KeyError: 'patient 7'"]
TORCHRUN = [*TRACEBACK[:3], "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "]
EXITED = ("ClientAPIExecutor", logging.ERROR, "[identity=site-1]: trainer process group exited (rc=-9)")
IN_PROCESS = [("TaskScriptRunner", logging.ERROR, "\n".join(TRACEBACK))]


def printed(lines):
    return [("ExternalProcessBackend", logging.INFO, line) for line in lines]


@pytest.fixture
def told(make, caplog):  # noqa: F811
    def told(entries, code=ReturnCode.EXECUTION_EXCEPTION):
        (site := make(Client, streaming(eager=False))).start()
        fl_ctx = site.context()
        site.engine.fire_event(EventType.BEFORE_PULL_TASK, fl_ctx)
        with caplog.at_level(logging.INFO):
            for name, level, message in entries:
                logging.getLogger(f"nvflare.executors.{name}").log(level, message)
        fl_ctx.set_prop(FLContextKey.TASK_RESULT, make_reply(code), private=True, sticky=False)
        for event in (EventType.AFTER_TASK_EXECUTION, EventType.BEFORE_SEND_TASK_RESULT):
            site.engine.fire_event(event, fl_ctx)
        assert not fl_ctx.get_prop(FLContextKey.EXCEPTIONS)
        return fl_ctx.get_prop(FAILURE_KEY)

    return told


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (IN_PROCESS, TRACEBACK[-1]),
        ([*printed(["loss 0.5", *TRACEBACK, "bye"]), EXITED], TRACEBACK[-1]),
        ([*printed([*(f"[rank0]: {line}" for line in TRACEBACK), *TORCHRUN]), EXITED], TRACEBACK[-1]),
        ([*printed(["loss 0.5"]), EXITED], "trainer process group exited (rc=-9)"),
    ],
    ids=["in process", "external", "torchrun", "killed"],
)
def test_the_server_is_told_the_last_line(told, entries, cause):
    assert told(entries) == cause


def test_an_error_that_the_trainer_outlived_stays_at_the_site(told):
    assert told(printed(TRACEBACK), ReturnCode.OK) is None


def test_nothing_leaves_a_site_that_keeps_its_logs(told, monkeypatch):
    monkeypatch.setitem(ConfigService._var_values, "allow_log_streaming", False)
    assert told(IN_PROCESS) is None


def test_nothing_leaves_a_site_with_secure_logging(told, monkeypatch):
    monkeypatch.setenv("NVFLARE_SECURE_LOGGING", "true")
    assert told(IN_PROCESS) is None
