"""Real federations under mutual TLS: the template, the stock submit command and `poc`."""

import json
import os
import runpy
import signal
import socket

import numpy as np
import psutil
import pytest
import torch

from benchmarks.driven import DrivenFederation
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.cli.processes.children import Processes
from nvflare_tensor_stream.cli.staging.bundled import bundled_jobs
from nvflare_tensor_stream.data import parse_tensorboard_as_dict
from nvflare_tensor_stream.journal import Metrics
from nvflare_tensor_stream.reporting.summary import load_summary

from ..command import (
    Command,
    edit_json,
    free_port,
    kill_servers_job,
    records,
    share_sent,
    snapshot,
    wait_until,
    write_job,
)

pytestmark = pytest.mark.job

DIGITS_JOBS = ("digits", "digits_mx")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Both bundled folders, as they are, run side by side on one federation."""
    folder = tmp_path_factory.mktemp("poc")
    with Processes(folder / "nvflare.log") as processes:
        federation = DrivenFederation(folder / "federation", ["site-1", "site-2"], free_port(), processes)
        federation.start()
        ids = {name: federation.submit(bundled_jobs()[name]) for name in DIGITS_JOBS}
        for name, job_id in ids.items():
            assert federation.wait(job_id) == "FINISHED:COMPLETED", f"{name}: see {processes.log}"
            federation.download(job_id, folder / name)
    return folder


@pytest.mark.xdist_group("poc")
@pytest.mark.parametrize(("name", "least"), [("digits", 0.95), ("digits_mx", 0.93)])
def test_submitted_job_reaches_its_accuracy(downloads, name, least):
    task = runpy.run_path(str(bundled_jobs()[name] / "app/custom/digits_task.py"))
    model = task["Net"]()
    model.load_state_dict(torch.load(downloads / name / "workspace/app_server/FL_global_model.pt")["model"])
    assert task["evaluate"](model, task["load_splits"]()[1])["accuracy"] >= least


@pytest.mark.xdist_group("poc")
def test_downloaded_job_shows_that_it_was_streamed_and_compressed(downloads):
    summary = load_summary(downloads / "digits")
    assert (summary.status, summary.codec) == ("finished", "mxfp4")
    later = list(summary.rounds.values())[2:]
    assert later and all(0 < totals.wire_bytes < totals.raw_bytes / 5 for totals in later)
    assert all(share_sent(downloads / "digits/workspace", round) < 0.2 for round in range(2, 6))


@pytest.mark.xdist_group("poc")
def test_digits_reports_its_accuracy_to_the_journal_to_tensorboard_and_at_each_site(downloads):
    job_id = json.loads((downloads / "digits/meta.json").read_text())["job_id"]
    (figures,) = (downloads / "federation").rglob(f"site-2/{job_id}/app_site-2/test_figures.json")
    saved, results = json.loads(figures.read_text()), downloads / "digits/workspace"
    assert (saved["round"], saved["samples"]) == (5, 179) and saved["global_model"]["accuracy"] >= 0.93

    reported = {(record.site, record.round): record.values["accuracy"] for record in records(results, Metrics)}
    assert reported["site-1", 0] < 0.3 and reported["site-1", 5] == reported["site-2", 5] >= 0.93
    logged = parse_tensorboard_as_dict(results / "tb_events", ["accuracy"])["accuracy"]
    assert {(row.run, row.step): row.value for row in logged.itertuples()} == pytest.approx(reported)


def job_without_code(folder, client_components=()):
    """NVFlare's NumPy trainer adds 1 to the model each round."""
    write_job(folder, client_components=client_components, rounds=2)
    (folder / "app/custom/trainer.py").unlink()
    (folder / "app/custom").rmdir()
    executor = {"path": "nvflare.app_common.np.np_trainer.NPTrainer"}
    edit_json(folder / "app/config/config_fed_client.json", lambda c: c["executors"][0].update(executor=executor))
    return folder


def test_poc_runs_a_job_with_no_custom_folder_and_spares_the_users_configuration(tmp_path):
    home = tmp_path / "home"
    (home / ".nvflare").mkdir(parents=True)
    (home / "own_poc").mkdir()
    (home / "own_poc/project.yml").write_text("name: mine")
    (home / ".nvflare/config.conf").write_text(f'version = 2\nstartup_kits.active = "mine"\npoc.workspace = "{home}"\n')
    before = snapshot(home)
    arguments = [job_without_code(tmp_path / "job"), "--codec", "raw", "--port", free_port(), "--workspace", "a b"]
    env = {"HOME": str(home), "NVFLARE_POC_WORKSPACE": str(home / "own_poc"), "NVFLARE_STARTUP_KIT_DIR": str(home)}
    poc = Command("poc", *arguments, cwd=tmp_path, **env).finish()
    assert poc.status == 0, poc.err
    assert np.load(tmp_path / poc.out.splitlines()[-1].removeprefix("Model: ")).tolist() == [3.0, 4.0]
    assert "byoc" not in json.loads((tmp_path / "a b/result/meta.json").read_text())
    assert len(load_summary(tmp_path / "a b").total.transfers) == 8
    assert snapshot(home) == before
    assert poc.processes() == []


def test_poc_names_the_class_that_a_site_refused(tmp_path):
    unlisted = "nvflare.app_common.widgets.streaming.AnalyticsSender"
    job = job_without_code(tmp_path / "job", [{"id": "unlisted", "path": unlisted}])
    poc = Command("poc", job, "--port", free_port(), cwd=tmp_path).finish()
    assert poc.status == 1
    assert unlisted in poc.err and "allow_list" in poc.err
    assert poc.processes() == []


def test_a_killed_server_is_blamed_and_its_download_has_no_working_file(tmp_path):
    hold = f"open({str(tmp_path / 'held')!r}, 'w').close(); time.sleep(300)"
    job, streams = write_job(tmp_path / "job", hold), "tensor_stream_s*"
    model, aggregator = [0.5, -0.5] * 50_000, {"path": "nvflare_tensor_stream.DiskAggregator"}
    edit_json(job / "app/config/config_fed_server.json", lambda c: c["components"][0]["args"].update(model=model))
    edit_json(
        job / "app/config/config_fed_server.json", lambda c: c["workflows"][0]["args"].update(aggregator=aggregator)
    )
    with Command("poc", job, "--codec", "raw", "--port", free_port(), "--workspace", "w", cwd=tmp_path) as poc:
        wait_until((tmp_path / "held").exists)
        (log,) = (tmp_path / "w/federation").rglob("localhost/*/log.txt")
        wait_until(lambda: log.read_text().count("Aggregated 1/2") == 2)
        kill_servers_job(poc.process.pid)
        poc.finish()
    assert "failed: server: its process died" in poc.err
    working = {path.name for path in (tmp_path / "w/federation").rglob(f"localhost/{streams}/*")}
    downloaded = {path.name for path in (tmp_path / "w/result").rglob("*")}
    assert len(working) >= 2
    assert {"server.npy", "tensor_stream.jsonl", "log.txt"} <= downloaded
    assert not working & downloaded
    assert not list((tmp_path / "w/result").rglob(streams))


def test_poc_listens_on_loopback_only_and_stops_on_ctrl_c(tmp_path):
    port = free_port()
    with Command("poc", write_job(tmp_path / "job"), "--port", port, cwd=tmp_path) as poc:
        wait_until(lambda: sum("client_train" in line for line in poc.processes()) == 2)
        family = psutil.Process(poc.process.pid).children(recursive=True)
        pids = {process.pid for process in family}
        listening = [c.laddr for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN]
        assert ("127.0.0.1", port) in listening and {address.ip for address in listening} == {"127.0.0.1"}
        os.killpg(poc.process.pid, signal.SIGINT)
        poc.finish()
    assert poc.status == 130
    assert poc.processes() == []


def test_taken_port_is_named_before_anything_is_made(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["poc", "digits", "--port", str(port), "--workspace", str(tmp_path / "new")]) == 1
    assert capsys.readouterr().err == f"error: port {port} is taken; choose another with --port\n"
    assert not (tmp_path / "new").exists()
