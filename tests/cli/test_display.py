"""What is shown, and the verdict, for given journals and logs."""

import io
import re
from dataclasses import replace
from datetime import datetime

import pytest
from rich.console import Console

from nvflare_tensor_stream.cli.following.display import Display
from nvflare_tensor_stream.cli.following.logs import Tail
from nvflare_tensor_stream.cli.following.watch import JobWatch
from nvflare_tensor_stream.journal import Ended, Failure, Journal, Metrics, Progress, Round, Started, Transfer
from nvflare_tensor_stream.system.tracebacks import TRACEBACK

MIB = 1 << 20
START = 1_700_000_000.0
DOWN = Transfer(START, "site-1", "train", 0, "down", 8 * MIB, MIB, 0, 1.0, 0, 0.0, 0, 0)


class Scene:
    def __init__(self, folder, terminal=False):
        self.folder, self.output = folder, io.StringIO()
        console = Console(file=self.output, force_terminal=terminal, force_interactive=terminal, width=80, _environ={})
        self.display = Display(console, "job")
        self.journal = Journal(folder / "journal")
        (folder / "output").touch()
        logs = [(site, folder / site) for site in ("server", "site-1", "site-2")]
        self.watch = JobWatch(self.display, logs, Tail(self.journal.path), folder / "output")

    def log(self, message, second, site="server", logger="ServerRunner", level="INFO", context=""):
        when = datetime.fromtimestamp(START + second).strftime("%Y-%m-%d %H:%M:%S,000")
        with (self.folder / site).open("a") as file:
            file.write(f"{when} - {logger} - {level} - [identity={site}{context}] - {message}\n")

    def finish(self):
        self.watch.poll()
        self.watch.close()
        return self.output.getvalue()


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_a_line_a_round_with_bytes_summed_and_metrics_averaged(scene):
    scene.journal.add(Round(START + 1, 0))
    for site, accuracy in (("site-1", 0.5), ("site-2", 0.7)):
        scene.journal.add(replace(DOWN, time=START + 2, site=site))
        scene.journal.add(Metrics(START + 3, site, "train", 0, {"[bold]acc\n\x1b": accuracy}))
    # This workflow does not announce round 1, and a result of round 0 comes late.
    scene.journal.add(replace(DOWN, time=START + 5, round=1))
    scene.journal.add(replace(DOWN, time=START + 6, direction="up"))
    scene.journal.add(Ended(START + 9, "finished"))
    assert scene.finish().splitlines() == [
        r"round 0  3.00 s  sent 2.0 MiB for 16.0 MiB  [bold]acc\n\x1b 0.6000",
        "round 1  5.00 s  sent 1.0 MiB for 8.0 MiB",
    ]
    assert not scene.watch.failed()


def test_long_transfer_gets_an_occasional_plain_line(scene):
    for second in range(1, 23):
        scene.journal.add(Progress(START + second, "site-1", "up", second * MIB, 100 * MIB, second))
    assert scene.finish().splitlines() == [
        "  site-1 sending 10% of 100.0 MiB, 1.0 MiB/s, 90 s left",
        "  site-1 sending 20% of 100.0 MiB, 1.0 MiB/s, 80 s left",
    ]


def test_terminal_shows_what_each_site_is_doing(tmp_path):
    scene = Scene(tmp_path, terminal=True)
    scene.display.rounds = 3
    scene.journal.add(DOWN)
    scene.journal.add(Progress(START + 1, "[red]b", "down", 25 * MIB, 100 * MIB, 5))
    with scene.display:
        scene.watch.poll()
        scene.display.refresh()
    screen = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", scene.finish())
    assert re.search(r"job +round 0 .* 0 of 3 rounds done", screen)
    assert re.search(r"site-1 +training", screen)
    assert re.search(r"\[red\]b +receiving .* 25% of 100.0 MiB, 5.0 MiB/s, 15 s left", screen)


@pytest.mark.parametrize("record", [Ended(START + 5, "failed"), Failure(START + 5, "site-1", "train", 0, "no", True)])
def test_journal_can_fail_a_job_whose_logs_are_clean(scene, record):
    scene.journal.add(DOWN)
    scene.journal.add(record)
    assert "round 0" not in scene.finish()
    assert scene.watch.failed()


@pytest.mark.parametrize(
    ("last", "failed"),
    [
        ([Ended(START + 8, "finished")], False),
        ([Ended(START + 8, "aborted")], True),
        ([], True),
        ([Failure(START + 7, "site-1", "train", 0, "no", False), Ended(START + 8, "finished")], False),
    ],
)
@pytest.mark.parametrize("logged", [True, False])
def test_a_job_is_judged_by_its_journal_whatever_its_logs_say(scene, last, failed, logged):
    for record in (Started(START - 1, "raw"), Round(START + 1, 0), replace(DOWN, time=START + 2), *last):
        scene.journal.add(record)
    if logged:
        scene.log("Workflow: controller finalizing ...", 9)
        scene.log("asked to abort - triggered abort_signal to stop the RUN", 9)
    scene.finish()
    assert scene.watch.failed() == failed
    assert ("round 0  7.00 s" in scene.output.getvalue()) != failed


def test_traceback_of_a_trainer_in_its_own_process_is_shown_once(scene):
    lines = ["Traceback (most recent call last):", '  File "/train.py", line 3, in <module>', "KeyError: 'x'"]
    for site in ("site-1", "site-2"):
        for line in lines:
            scene.log(line, 2, site, "ExternalProcessBackend")
    assert scene.finish().splitlines() == ["site-1 raised an error:", *lines, "site-2 raised the same error"]
    assert scene.watch.cause() == "site-1: KeyError: 'x'"


def test_failed_import_is_found_among_other_sites_output(scene):
    frame = '  File "/w/app_site-2/custom/train.py", line 1, in <module>'
    noise = "\x1b[38m2025-01-01 00:00:00,000 - ClientRunner - INFO - started\x1b[0m"
    (scene.folder / "output").write_text(f"{frame}\n{noise}\n    import x\nModuleNotFoundError: No module named 'x'\n")
    scene.log("in-process trainer is no longer available", 2, "site-2", level="ERROR")
    scene.finish()
    assert scene.watch.cause() == "site-2: ModuleNotFoundError: No module named 'x'"
    assert f"{frame}\n    import x\n" in scene.output.getvalue()


def test_a_site_whose_process_died_is_blamed_and_not_the_trainers_that_were_stopped_for_it(scene):
    stopped = f'{TRACEBACK}\n  File "a.py", line 1\nRuntimeError: request to abort the job for reason x'
    scene.log("a message was lost", 1, level="ERROR")
    scene.log("Failing job 1-2 due to reported failure from site-2: exception", 2, logger="FederatedServer")
    scene.log(stopped, 3, site="site-1", logger="TaskScriptRunner", level="ERROR")
    assert "raised" not in scene.finish()
    assert scene.watch.cause().startswith("site-2: its process died")


def test_tail_follows_a_log_through_half_lines_rotation_and_deletion(tmp_path):
    path = tmp_path / "log.txt"
    tail = Tail(path)
    assert tail.lines() == []
    with path.open("wb", buffering=0) as first:
        first.write(b"one\ntw")
        assert tail.lines() == ["one"]
        first.write(b"o \xff\n")
    path.rename(tmp_path / "log.txt.1")
    with path.open("wb", buffering=0) as second:
        second.write(b"three\n")
        assert tail.lines() == ["two \ufffd", "three"]
        path.unlink()
        second.write(b"four\n")
    assert tail.lines() == ["four"]
    tail.close()
