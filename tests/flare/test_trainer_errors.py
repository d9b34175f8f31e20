"""What a site tells the server of its trainer's error."""

import json
import logging

import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.shareable import make_reply
from nvflare.fuel.utils.config_service import ConfigService

from nvflare_tensor_stream.flare.messages.envelope import FAILURE_KEY

from .test_missing_names import Client, make, streaming  # noqa: F401

TRACEBACK = ["Traceback (most recent call last):", '  File "client.py", line 3', "    load()", "KeyError: 'patient 7'"]
TORCHRUN = [*TRACEBACK[:3], "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "]
EXITED = ("ClientAPIExecutor", logging.ERROR, "[identity=site-1]: trainer process group exited (rc=-9)")
IN_PROCESS = [("TaskScriptRunner", logging.ERROR, "\n".join(TRACEBACK))]


def printed(lines):
    return [("ExternalProcessBackend", logging.INFO, line) for line in lines]


@pytest.fixture
def told(make, caplog, tmp_path):  # noqa: F811
    def told(entries, code=ReturnCode.EXECUTION_EXCEPTION, **settings):
        site = make(Client, streaming(eager=False))
        (tmp_path / "Client/local/resources.json").write_text(json.dumps({"nvflare_tensor_stream": settings}))
        site.start()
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
        ([*printed([*(f"[rank0]: {line}" for line in TRACEBACK), *TORCHRUN]), EXITED], f"on rank 0, {TRACEBACK[-1]}"),
        ([*printed(["loss 0.5"]), EXITED], "trainer process group exited (rc=-9)"),
    ],
    ids=["in process", "external", "torchrun", "killed"],
)
def test_the_server_is_told_the_last_line_by_a_site_that_has_said_so(told, entries, cause):
    assert told(entries, send_error_text=True) == cause


def raising(source, *last):
    return [*TRACEBACK[:2], f"    {source}", *last]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (IN_PROCESS, "KeyError"),
        ([*printed(TRACEBACK), EXITED], "KeyError"),
        (printed(raising("float(row)", "ValueError: could not convert 'patient 7'", "patient 8")), "ValueError"),
        (printed(raising("raise data.BadRow(row)", "hospital.data.BadRow: patient 7")), "hospital.data.BadRow"),
        (printed(raising("read(row)", "pandas.errors.ParserError: patient 7")), "pandas.errors.ParserError"),
        (printed(raising("read(row)", "Smith: patient 7", "KeyError: 'x'")), "an error"),
        ([("TaskScriptRunner", logging.ERROR, "\n".join([*TRACEBACK, '  File "notes"', "patient 7"]))], "KeyError"),
        ([("ClientAPIExecutor", logging.ERROR, "the trainer aborted: patient 7")], "an error"),
        ([EXITED], "trainer process group exited (rc=-9)"),
    ],
    ids=["in process", "external", "two lines", "own type", "a library's", "mixed output", "a false frame", "no", "rc"],
)
def test_by_default_the_server_is_told_only_the_type(told, entries, cause):
    assert told(entries).removesuffix("; see its log") == cause


def test_our_own_refusal_of_a_trainers_set_up_is_told_whole(told):
    refusal = "nvflare_tensor_stream.errors.ConfigError: the trainer's LoRA config has lora_alpha=8"
    assert told(printed(raising("flare.receive()", refusal))) == refusal.removeprefix("nvflare_tensor_stream.errors.")


def test_an_error_that_the_trainer_outlived_stays_at_the_site(told):
    assert told(printed(TRACEBACK), ReturnCode.OK, send_error_text=True) is None


def test_no_text_leaves_a_site_that_keeps_its_logs(told, monkeypatch):
    monkeypatch.setitem(ConfigService._var_values, "allow_log_streaming", False)
    assert told(IN_PROCESS) == "KeyError; see its log"


def test_no_text_leaves_a_site_with_secure_logging(told, monkeypatch):
    monkeypatch.setenv("NVFLARE_SECURE_LOGGING", "true")
    assert told(IN_PROCESS, send_error_text=True) == "KeyError; see its log"
