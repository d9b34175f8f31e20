"""`submit`: its decisions against a scripted server, and then one run on a real federation."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from nvflare.fuel.flare_api.api_spec import AuthorizationError, NoConnection, SubmitTokenJobDeleted

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.cli.federation.admin import Admin
from nvflare_tensor_stream.cli.federation.follower import Follower
from nvflare_tensor_stream.cli.federation.supervisor import read_record
from nvflare_tensor_stream.journal import JOURNAL_NAME, Ended, Failure, Journal, Kept, Round, Started, Transfer
from nvflare_tensor_stream.submission import Note

from ..command import edit_json, write_job

BEGUN = [Started(1.0, "raw"), Round(2.0, 0), Transfer(3.0, "site-1", "train", 0, "up", 8, 8, 0, 0.1, 0, 0.0, 0, 0)]
RAISED = [
    Failure(4.0, "site-2", "train", 0, "ValueError: bad", False),
    Failure(5.0, "server", "", None, "site-2: bad", True),
]
FAILED = "FINISHED:EXECUTION_EXCEPTION"
# How a submission ends: its status, and its journal.
FINISHES = "FINISHED:COMPLETED", [*BEGUN, Kept(4.0, 0), Ended(6.0, "finished")]
FAILS = FAILED, [*BEGUN, *RAISED, Ended(6.0, "failed")]
ADVANCES = FAILED, [*BEGUN, Kept(3.5, 0), *RAISED, Ended(6.0, "failed")]
ADVANCES_AGAIN = FAILED, [BEGUN[0], Round(2.0, 1), Kept(3.5, 1), *RAISED, Ended(6.0, "failed")]
STARTS_OVER = FAILED, [*BEGUN, Kept(3.5, 0), Kept(3.6, 1), *RAISED, Ended(6.0, "failed")]
IS_ABORTED = "FINISHED:ABORTED", [*BEGUN, Ended(6.0, "aborted")]
IS_REFUSED = FAILED, [Started(1.0, "raw"), Failure(2.0, "server", "", None, "the disk is full", True)]
RUNS_OUT_OF_DISK = FAILED, [*BEGUN, RAISED[0], Failure(5.0, "server", "", None, "site-2: no room", True, False)]
RUNS_ON = "RUNNING", BEGUN


class Server:
    """An admin session. Each submission gets the next of `endings`."""

    def __init__(self, folder):
        self.folder, self.endings, self.jobs, self.tokens = folder, [], {}, {}
        self.start_time, self.sites, self.pauses = 0.0, ["site-1", "site-2"], 0
        self.on_pause = lambda: None
        self.loses_replies, self.frozen, self.main_log, self.deleted = 0, set(), [], set()
        self.on_submit = lambda: None

    def submit_job(self, path, token):
        meanwhile, self.on_submit = self.on_submit, lambda: None
        meanwhile()
        if self.tokens.get(token) in self.deleted:
            raise SubmitTokenJobDeleted("it was deleted")
        if token not in self.tokens:
            assert not self.get_system_info().job_info, "two of the job would be running"
            id, (status, records) = f"job-{len(self.tokens)}", self.endings.pop(0)
            meta = json.loads(Path(path, "meta.json").read_text())
            meta |= {"start_time": "now" if status != "SUBMITTED" else ""}
            meta |= {"job_id": id, "status": status, "submit_time": self.start_time + 1, "records": records}
            self.tokens[token], self.jobs[id] = (
                id,
                {**meta, "job_deploy_detail": [f"{each}: OK" for each in self.sites]},
            )
        if self.loses_replies:
            self.loses_replies -= 1
            raise NoConnection("the link is down")
        return self.tokens[token]

    def get_system_info(self):
        running = [job for job in self.jobs.values() if job["status"] == "RUNNING"]
        jobs = [SimpleNamespace(job_id=job["job_id"]) for job in running if job["submit_time"] > self.start_time]
        return SimpleNamespace(
            server_info=self, job_info=jobs, client_info=[SimpleNamespace(name=s) for s in self.sites]
        )

    def get_client_job_status(self, sites=None):
        if self.frozen.intersection(sites or self.sites):
            raise NoConnection("the server is still waiting for a site")
        return [{"client_name": site, "status": "no_jobs"} for site in sites or self.sites]

    def grep_target(self, *_):
        return "".join(f"2026-01-02 03:04:05,000 - JobRunner - INFO - {line}\n" for line in self.main_log)

    def list_jobs(self, submit_token=None):
        return [job for id, job in self.jobs.items() if not submit_token or self.tokens.get(submit_token) == id]

    def get_job_meta(self, id):
        return self.jobs[id]

    def download_job_result(self, id):
        (self.folder / id / "workspace").mkdir(parents=True)
        journal = Journal(self.folder / id / "workspace" / JOURNAL_NAME)
        for record in self.jobs[id]["records"]:
            journal.add(record)
        return str(self.folder / id)

    def pause(self):
        self.pauses += 1
        assert self.pauses < 200, "the command would wait for ever"
        self.on_pause()

    def end(self, ending):
        self.jobs["job-0"].update(zip(("status", "records"), ending, strict=True))


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "downloads")
    monkeypatch.setattr(Admin, "_connect", lambda _: server)
    monkeypatch.setattr(Follower, "_pause", lambda *_: server.pause())
    return server


@pytest.fixture
def submit(tmp_path, capsys):
    (tmp_path / "kit/startup").mkdir(parents=True)
    (tmp_path / "kit/startup/fed_admin.json").write_text("{}")
    job = write_job(tmp_path / "job")

    def submit(*flags, resume=True, workspace="w"):
        flags += ("--resume", "/runs/7") if resume else ()
        status = main(
            [
                "submit",
                str(job),
                "--startup-kit",
                str(tmp_path / "kit"),
                "--workspace",
                str(tmp_path / workspace),
                *flags,
            ]
        )
        return status, "".join(capsys.readouterr())

    return submit


def interrupt():
    raise KeyboardInterrupt


def test_it_submits_again_until_the_job_finishes_and_puts_nothing_of_a_sites_in_the_meta(server, submit):
    server.endings = [FAILS, ADVANCES, FAILS, ADVANCES_AGAIN, FAILS, FINISHES]
    status, output = submit("--attempts", "2")
    assert (status, server.endings) == (0, []) and "finished after" in output
    assert [Note.of(job).why for job in server.jobs.values()] == [""] * 6


@pytest.mark.parametrize(
    ("endings", "resume", "cause"),
    [
        ([ADVANCES, *[FAILS] * 5], True, "site-2: bad"),
        ([FAILS], False, "site-2: bad"),
        ([IS_ABORTED], True, "it was aborted"),
        ([ADVANCES, IS_ABORTED], True, "it was aborted"),
        ([IS_REFUSED], True, "the disk is full"),
        ([RUNS_OUT_OF_DISK], True, "site-2: no room"),
        ([ADVANCES] * 6, True, "site-2: bad"),
        ([ADVANCES, STARTS_OVER, *[ADVANCES] * 4], True, "site-2: bad"),
    ],
    ids=[
        "five",
        "no resume",
        "abort",
        "later abort",
        "lasting",
        "in an upload",
        "from round 0",
        "further from round 0",
    ],
)
def test_it_gives_up_with_the_cause(server, submit, endings, resume, cause):
    server.endings = [*endings, FINISHES]
    status, output = submit(resume=resume)
    assert (status, server.endings) == (1, [FINISHES]) and f"error: job failed: {cause}" in output


def test_a_job_that_finished_without_a_site_has_finished_whatever_nvflare_calls_it(server, submit):
    server.endings = [("FINISHED:ABNORMAL", FINISHES[1])]
    assert submit()[0] == 0


def test_after_a_restart_of_the_server_it_waits_for_the_sites(server, submit):
    def restart():
        server.start_time, server.sites = 100.0, [[], ["site-1"], ["site-1", "site-2"]][min(server.pauses // 5, 2)]

    server.endings, server.on_pause = [RUNS_ON, FINISHES], restart
    status, output = submit()
    assert status == 0 and "Waiting for site-2" in output
    assert server.jobs["job-1"]["job_deploy_detail"] == ["site-1: OK", "site-2: OK"]
    assert Note.of(server.jobs["job-1"]).why == "the server was restarted"


SITES_POD = "Failing job job-0 due to reported failure from site-2: aborted"
SERVERS_POD, BY_AN_ADMIN = "Job: job-0 child process exit with return code 9", "Stop the job run: job-0"


@pytest.mark.parametrize(
    ("journal", "main_log", "why"),
    [
        (IS_ABORTED[1], [SITES_POD], "a site's job process died"),
        (BEGUN, [SERVERS_POD], ""),
        ([], [SERVERS_POD], ""),
        (IS_ABORTED[1], [SERVERS_POD], ""),
        (BEGUN, [], "the server's job process was killed"),
        (BEGUN, [BY_AN_ADMIN, SERVERS_POD], None),
        (IS_ABORTED[1], [BY_AN_ADMIN, SITES_POD], None),
    ],
    ids=["a site's", "the server's", "no journal", "evicted", "no right to the log", "a person", "a person, too"],
)
def test_a_job_whose_container_was_killed_is_submitted_again(server, submit, journal, main_log, why):
    server.endings, server.main_log = [("FINISHED:ABORTED", journal), FINISHES], main_log
    status, output = submit()
    if why is None:
        assert (status, len(server.jobs)) == (1, 1) and "it was aborted" in output
    else:
        assert (status, Note.of(server.jobs["job-1"]).why) == (0, why)


def test_a_job_that_was_aborted_in_the_queue_is_not(server, submit):
    server.endings, server.on_pause = [("SUBMITTED", []), FINISHES], lambda: server.end(("FINISHED:ABORTED", []))
    assert submit()[0] == 1 and len(server.jobs) == 1


def test_of_two_commands_that_start_one_job_at_once_the_second_follows_the_first(server, submit):
    def the_other_is_faster():
        server.on_pause = interrupt
        assert submit(workspace="other")[0] == 130
        server.on_pause = lambda: server.end(FINISHES)

    server.endings, server.on_submit = [RUNS_ON, FINISHES], the_other_is_faster
    assert (submit()[0], len(server.jobs)) == (0, 1)


def test_it_follows_another_admins_job_that_took_the_resume_folder(server, submit):
    def start_twin():
        if "twin" in server.jobs:
            server.jobs["twin"].update(status=FINISHES[0], records=FINISHES[1])
        else:
            server.jobs["twin"] = {**server.jobs["job-0"], "job_id": "twin"}
            server.end(IS_REFUSED)

    server.endings, server.on_pause = [RUNS_ON], start_twin
    status, output = submit()
    assert status == 0 and "Picking up job twin" in output


@pytest.mark.parametrize("deleted", [False, True])
def test_the_same_command_after_a_job_has_ended_starts_a_new_one(server, submit, deleted):
    server.endings = [FINISHES, FINISHES]
    submit(resume=False)
    if deleted:
        server.deleted.add(server.jobs.pop("job-0")["job_id"])
    assert "Submitted as job job-1" in submit(resume=False)[1]


@pytest.mark.parametrize("trouble", ["logged out", "frozen"])
def test_a_job_with_a_quorum_is_submitted_again_without_a_site_that_stays_away(
    server, submit, tmp_path, monkeypatch, trouble
):
    def use_quorum(config):
        config["workflows"][0]["path"] = "nvflare_tensor_stream.QuorumFedAvg"
        config["workflows"][0]["args"]["min_responses"] = 1

    def restart():
        server.start_time, server.frozen = 100.0, {"site-2"}
        server.sites = ["site-1"] if trouble == "logged out" else server.sites

    monkeypatch.setattr("nvflare_tensor_stream.cli.federation.supervisor._SPARE_SITE_SECONDS", 0)
    edit_json(tmp_path / "job/app/config/config_fed_server.json", use_quorum)
    server.endings, server.on_pause = [RUNS_ON, FINISHES], restart
    assert submit()[0] == 0
    assert [job["min_clients"] for job in server.jobs.values()] == [2, 1]


def test_it_says_why_the_server_puts_a_job_off(server, submit):
    def go_on():
        server.jobs["job-0"]["schedule_history"] = ["2026-01-02 03:04:05: missing required site north"]
        if server.pauses > 1:
            server.end(("FINISHED:CAN_NOT_SCHEDULE", []))
            del server.jobs["job-0"]["job_deploy_detail"]

    server.endings, server.on_pause = [("SUBMITTED", [])], go_on
    status, output = submit(resume=False)
    assert status == 1 and "Waiting to be scheduled: missing required site north" in output
    assert "its status is FINISHED:CAN_NOT_SCHEDULE; missing required site north" in output


def test_it_outlasts_a_few_errors_from_the_server_but_not_a_job_that_was_deleted(server, submit):
    def fail(id):
        raise RuntimeError("no such job")

    def go_on():
        server.get_job_meta = server.jobs.get if server.pauses == 5 else fail

    server.endings, server.on_pause = [RUNS_ON], go_on
    status, output = submit()
    assert (status, server.pauses) == (1, 6 + 30) and "no such job" in output


def test_a_submission_whose_reply_is_lost_makes_one_job(server, submit):
    server.endings, server.loses_replies = [FINISHES], 3
    assert submit()[0] == 0 and len(server.jobs) == 1


@pytest.mark.parametrize(("workspace", "ends_meanwhile"), [("w", False), ("w", True), ("another", False)])
def test_the_same_command_picks_up_the_job_after_an_interruption(server, submit, workspace, ends_meanwhile):
    server.endings, server.on_pause = [RUNS_ON], interrupt
    status, output = submit(resume=False)
    assert status == 130 and "was not aborted" in output
    server.on_pause = lambda: server.end(FINISHES)
    if ends_meanwhile:
        server.end(FINISHES)
    status, output = submit(resume=False, workspace=workspace)
    assert (status, len(server.jobs)) == (0, 1) and "Picking up job job-0" in output


def test_a_changed_job_is_not_given_the_result_of_the_one_that_is_running(server, submit):
    server.endings, server.on_pause = [RUNS_ON, FINISHES], interrupt
    submit()
    status, output = submit("--rounds", "9")
    assert (status, len(server.jobs)) == (1, 1) and "nvflare job abort job-0" in output
    server.end(FINISHES)
    assert submit("--rounds", "9")[0] == 0 and len(server.jobs) == 2


@pytest.mark.parametrize("error", [NoConnection("no route"), AuthorizationError("not for this role")])
def test_a_server_that_cannot_be_used_at_the_start_is_not_waited_for(server, submit, monkeypatch, error):
    def connect(_):
        raise error

    monkeypatch.setattr(Admin, "_connect", connect)
    status, output = submit()
    assert (status, server.pauses) == (1, 0) and str(error) in output


def test_bad_arguments_are_named_before_anything_is_made(tmp_path, capsys):
    assert main(["submit", "digits", "--startup-kit", str(tmp_path), "--workspace", str(tmp_path / "w")]) == 1
    assert "is not an admin's startup kit" in capsys.readouterr().err and not (tmp_path / "w").exists()
    with pytest.raises(SystemExit):
        main(["submit", "digits", "--startup-kit", str(tmp_path), "--resume", "runs/7"])
    assert "absolute path on the server" in capsys.readouterr().err


def test_submission_1():
    assert read_record(Path(__file__).parents[1] / "fixtures/submission-1.json")["token"] == "0123456789abcdef" * 2


@pytest.mark.job
def test_one_run_outlives_an_interrupted_command_and_a_restarted_server():
    if (
        not shutil.which("ip")
        or subprocess.run(["unshare", "-r", "-p", "-f", "--mount-proc", "--net", "true"]).returncode
    ):
        pytest.skip("it needs namespaces of its own")
    command = [sys.executable, "-m", "benchmarks.recovery", "short"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert run.returncode == 0 and run.stdout.count("\nmet ") == 4, run.stdout[-3000:] + run.stderr[-3000:]
