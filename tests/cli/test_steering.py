"""`submit --follow` and `--stop`, and `report` on a running job, against a scripted server."""

import contextlib
import json
import shutil
import uuid
from dataclasses import asdict

import pytest
from nvflare.fuel.flare_api.api_spec import AuthorizationError

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.cli.staging.workspace import Workspace
from nvflare_tensor_stream.journal import Ended, Kept, Resumed, Round, Started, Stopped, StopRequest
from nvflare_tensor_stream.submission import NAME, STOP

from ..command import snapshot
from .test_submit import BEGUN, FAILED, FAILS, FINISHES, RAISED, RUNS_ON, Server, interrupt, server, submit  # noqa: F401

STOPS = "FINISHED:COMPLETED", [*BEGUN, StopRequest(3.2), Kept(4.0, 0), Stopped(5.0, 0), Ended(6.0, "finished")]


def text_of(records):
    return "".join(json.dumps({"version": 1, "kind": type(it).__name__.lower(), **asdict(it)}) + "\n" for it in records)


@pytest.fixture
def live(server, submit, monkeypatch):  # noqa: F811
    """A server on which job-0 runs, and answers commands. The command that submitted it has been interrupted."""
    server.endings, server.on_pause = [RUNS_ON], interrupt
    assert submit()[0] == 130
    server.history, server.stops, server.can_stop, server.stats = [], 0, True, {"ServerRunner": {}, NAME: {"round": 0}}

    def app_command(id, topic, request):
        if topic == NAME:
            return {
                "text": text_of(server.history if request["history"] else server.jobs[id]["records"])[
                    request["offset"] :
                ]
            }
        assert topic == STOP
        server.stops += 1
        return {"will_stop": server.can_stop}

    def download(id):
        (server.folder / id).mkdir(parents=True)
        (server.folder / id / "meta.json").write_text(json.dumps({"job_id": id}))
        server.downloads += 1
        return Server.download_job_result(server, id)

    server.do_app_command, server.show_stats = app_command, lambda *_: server.stats
    server.download_job_result, server.downloads = download, 0
    server.get_client_job_status = lambda _: [
        {"client_name": "site-1", "job_id": id, "status": "started"} for id in server.jobs
    ]
    server.on_pause = lambda: server.end(STOPS) if server.stops else None
    monkeypatch.setattr("nvflare_tensor_stream.cli.federation.remote._HEAD_START_SECONDS", -1)
    return server


@pytest.mark.parametrize("flag", ["--follow", "--stop"])
def test_neither_submits_a_job(server, submit, flag):  # noqa: F811
    server.endings = [FINISHES]
    status, output = submit(flag)
    assert (status, server.jobs) == (1, {}) and "no job named 'job' is running" in output


@pytest.mark.parametrize(("ending", "status"), [(FINISHES, 0), (FAILS, 1)])
def test_a_follower_shares_the_workspace_and_leaves_it_and_the_job_alone(live, submit, tmp_path, ending, status):  # noqa: F811
    def go_on():
        live.jobs["job-0"].update(records=ending[1], status=ending[0] if live.pauses > 6 else "RUNNING")

    live.endings, live.on_pause, before = [FINISHES], go_on, snapshot(tmp_path / "w")
    with Workspace(tmp_path / "w").try_locking() as is_locked:
        result = submit("--follow")
    assert is_locked and result[0] == status and ("site-2: bad" if status else "round 0") in result[1]
    assert (list(live.jobs), live.stops, live.downloads) == (["job-0"], 0, 0)
    assert {path: data for path, data in snapshot(tmp_path / "w").items() if path.name != "running"} == before


def test_report_reads_the_whole_run_of_a_job_that_is_under_way_and_not_the_last_result(live, submit, tmp_path, capsys):  # noqa: F811
    def look():
        if live.pauses > 4:
            capsys.readouterr()
            assert main(["report", str(tmp_path / "w"), "--json"]) == 0
            reports.append(json.loads(capsys.readouterr().out))
            raise KeyboardInterrupt

    assert main(["report", str(tmp_path / "w")]) == 1 and "no journal here yet" in capsys.readouterr().err
    live.history, reports = FAILS[1], []
    live.jobs["job-0"]["records"] = [Started(10.0, "raw"), Resumed(11.0, 1, ""), Round(12.0, 1), BEGUN[2]]
    live.jobs["earlier"] = {"job_id": "earlier", "status": FAILED, "records": FAILS[1]}
    shutil.move(live.download_job_result("earlier"), tmp_path / "earlier")
    live.on_pause = lambda: (shutil.copytree(tmp_path / "earlier", tmp_path / "w/result", dirs_exist_ok=True), look())
    submit()
    (report,) = reports
    assert (report["status"], report["total"]["raw_bytes"], report["resumes"][0]["why"]) == (
        "running",
        16,
        "site-2: bad",
    )


@pytest.mark.parametrize("workspace", ["w", "another"])
def test_stop_asks_once_and_fetches_the_result(live, submit, workspace):  # noqa: F811
    status, output = submit("--stop", workspace=workspace)
    assert (status, live.stops, live.downloads) == (0, 1, 1)
    assert "stopped the job after round 0" in output and "It will start with round 1" in output


def test_after_a_stop_the_same_command_submits_the_job_again(live, submit):  # noqa: F811
    submit("--stop")
    live.endings = [FINISHES]
    assert "Submitted as job job-1" in submit()[1]


def test_stop_waits_for_the_command_that_has_the_workspace_and_uses_its_download(live, submit, tmp_path):  # noqa: F811
    def go_on():
        if live.stops:
            live.end(STOPS)
        if live.pauses == 20:
            shutil.move(live.download_job_result("job-0"), tmp_path / "w/result")
            (tmp_path / "w/submission.json").unlink()
            lock.__exit__(None, None, None)

    live.on_pause, lock = go_on, Workspace(tmp_path / "w").try_locking()
    assert lock.__enter__()
    status, output = submit("--stop")
    assert (status, live.downloads) == (0, 1) and "Waiting for the command that is using" in output


def test_stop_between_two_attempts_stops_the_next_one(live, submit, tmp_path):  # noqa: F811
    def go_on():
        if "job-1" not in live.jobs:
            live.jobs["job-1"], live.tokens["next"] = {**live.jobs["job-0"], "job_id": "job-1"}, "job-1"
            live.jobs["job-1"].update(status="RUNNING", records=BEGUN)
            (tmp_path / "w/submission.json").write_text('{"version": 1, "token": "next"}')
        elif live.stops:
            live.jobs["job-1"].update(status=STOPS[0], records=STOPS[1])
            lock.close()

    live.end(FAILS)
    with contextlib.ExitStack() as lock:
        live.on_pause = go_on
        lock.enter_context(Workspace(tmp_path / "w").try_locking())
        status, output = submit("--stop")
    assert (status, live.stops, live.downloads) == (0, 1, 1) and "submitted again, as job-1" in output


def test_stop_does_not_replace_a_result_that_another_job_has_just_left(live, submit, tmp_path):  # noqa: F811
    def go_on():
        if live.stops:
            live.end(STOPS)
        if live.pauses == 20:
            (tmp_path / "w/result").mkdir()
            (tmp_path / "w/result/meta.json").write_text('{"job_id": "other"}')
            lock.close()

    with contextlib.ExitStack() as lock:
        live.on_pause = go_on
        lock.enter_context(Workspace(tmp_path / "w").try_locking())
        status, output = submit("--stop")
    assert (status, live.downloads) == (1, 0) and "has left the result of job other" in output


@pytest.mark.parametrize(("records", "status"), [(FINISHES[1], 0), (FAILS[1], 1)])
def test_a_follower_judges_an_abnormal_job_by_the_end_that_it_missed(live, submit, records, status):  # noqa: F811
    live.on_pause = lambda: live.pauses > 4 and live.end(("FINISHED:ABNORMAL", records))
    assert submit("--follow")[0] == status


def test_a_job_that_fails_after_it_was_asked_to_stop_is_not_submitted_again(server, submit):  # noqa: F811
    server.endings = [(FAILED, [*BEGUN, StopRequest(3.2), *RAISED, Ended(6.0, "failed")]), FINISHES]
    assert (submit()[0], len(server.jobs)) == (1, 1)


@pytest.mark.parametrize("job", ["of another workflow", "without streaming"])
def test_a_job_that_cannot_stop_says_what_it_needs(live, submit, job):  # noqa: F811
    live.can_stop, live.stats = False, {"ServerRunner": {}} if job == "without streaming" else live.stats
    status, output = submit("--stop")
    assert status == 1 and "cannot stop after a round" in output and "nvflare job abort job-0" in output


def test_a_role_that_may_not_stop_the_job_is_told_which_right_it_lacks(live, submit):  # noqa: F811
    def refuse(*_):
        raise AuthorizationError("user not authorized for the action 'app_command'")

    live.do_app_command = refuse
    status, output = submit("--stop")
    assert status == 1 and "may not stop job job-0" in output and "authorization.json" in output


def test_a_job_of_the_same_name_and_other_files_is_followed_but_stopped_only_by_its_id(live, submit, tmp_path):  # noqa: F811
    id = str(uuid.uuid4())
    live.jobs[id] = {**live.jobs.pop("job-0"), "job_id": id}
    status, output = submit("--stop", "--rounds", "9", workspace="another")
    assert (status, live.stops) == (1, 0) and id in output
    live.on_pause = interrupt
    assert f"Following job {id}" in submit("--follow", "--rounds", "9", workspace="another")[1]
    live.on_pause = lambda: live.stops and live.jobs[id].update(status=STOPS[0], records=STOPS[1])
    assert (
        main(["submit", id, "--stop", "--startup-kit", str(tmp_path / "kit"), "--workspace", str(tmp_path / "i")]) == 0
    )
