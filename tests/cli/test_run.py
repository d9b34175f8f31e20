"""`run`, against the real simulator."""

import json
import os
import re
import signal

import numpy as np
import pytest

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.cli.staging.bundled import bundled_jobs

from ..command import TRAINER, Command, own_data, snapshot, wait_until, write_job

pytestmark = pytest.mark.job

RECIPE = """\
from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe
from nvflare.recipe import SimEnv

import settings

recipe = NumpyFedAvgRecipe(name="mine", model=settings.MODEL, min_clients=2, num_rounds=5, train_script="trainer.py")
recipe.execute(SimEnv(num_clients=2))
"""


def round_lines(output):
    return re.findall(r"^round \d+ .*", output, re.MULTILINE)


def test_bundled_job_with_every_override_learns_each_sites_own_files_in_a_folder_with_spaces(tmp_path, capsys):
    here = tmp_path / "my 'own' work"
    for site in ("site-1", "site-2", "site-3"):
        own_data(here / "my data" / site, name="Features.NPY")
    before = snapshot(bundled_jobs()["digits_mx"] / "app" / "config")
    overrides = ["--clients", 3, "--rounds", 3, "--codec", "ZSTD", "--data", "my data"]
    sizes = ["--features", 20, "--classes", 3, "--hidden", 64]
    run = Command("run", "digits_mx", *overrides, "--", *sizes, cwd=here).finish()
    assert run.status == 0, run.err
    assert [bool(re.search(r"sent .* accuracy 0\.\d", line)) for line in round_lines(run.out)] == [True] * 3
    assert "Slowest site: site-" in run.out
    assert "\x1b" not in run.out and " - INFO - " not in run.out + run.err
    assert " - INFO - " in (here / "workspace/digits_mx/nvflare.log").read_text()
    model = here / run.out.splitlines()[-1].removeprefix("Model: ")
    assert model.name == "FL_global_model.pt" and model.is_file()
    assert snapshot(bundled_jobs()["digits_mx"] / "app" / "config") == before
    assert run.processes() == []
    figures = [json.loads(path.read_text()) for path in here.rglob("test_figures.json")]
    assert [(each["samples"], each["global_model"]["accuracy"] > 0.8) for each in figures] == [(30, True)] * 3

    assert main(["report", str(here / "workspace/digits_mx"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["codec"], len(report["rounds"]), len(report["sites"])) == ("zstd", 3, 3)


def test_recipe_without_our_components_run_from_its_own_folder(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "job.py").write_text(RECIPE)
    (project / "settings.py").write_text("MODEL = [1.0, 2.0]")
    (project / "trainer.py").write_text(TRAINER.format(fault="pass"))
    before = snapshot(project)
    run = Command("run", ".", "--rounds", 2, cwd=project).finish()
    assert run.status == 0, run.err
    assert len(round_lines(run.out)) == 2
    assert np.load(run.out.splitlines()[-1].removeprefix("Model: ")).tolist() == [4.0, 5.0]
    assert snapshot(project) == before


def test_trainers_error_is_shown_with_its_traceback(tmp_path):
    job = write_job(tmp_path / "job", 'raise ValueError("bad [red]batch")')
    run = Command("run", job, cwd=tmp_path).finish()
    assert run.status == 1
    assert re.search(r'site-2 raised an error:\nTraceback .*\n  File ".*trainer.py", line 11', run.out)
    assert re.fullmatch(r"error: job failed: site-2: ValueError: bad \[red\]batch \(see .*nvflare.log\)\n", run.err)
    assert len(round_lines(run.out)) == 1 and "Model:" not in run.out
    assert run.processes() == []


def test_failure_after_which_the_simulator_exits_with_zero(tmp_path):
    job = write_job(tmp_path / "job", client_components=[{"id": "a", "path": "no_such_module.Widget"}])
    run = Command("run", job, cwd=tmp_path).finish()
    assert run.status == 1
    assert "no_such_module" in run.err and len(run.err.splitlines()) == 1


def test_dead_worker_for_which_the_simulator_would_wait_for_ever(tmp_path):
    run = Command("run", write_job(tmp_path / "job", "os._exit(9)"), cwd=tmp_path).finish()
    assert run.status == 1
    assert "site-2: its process died" in run.err
    assert run.processes() == []


def test_ctrl_c_leaves_no_process(tmp_path):
    busy = tmp_path / "busy"
    job = write_job(tmp_path / "job", f"open({str(busy)!r}, 'w').close(); time.sleep(600)")
    with Command("run", job, cwd=tmp_path) as run:
        wait_until(busy.exists)
        assert sum("simulator_worker" in line for line in run.processes()) == 2
        second = Command("run", job, cwd=tmp_path).finish()
        assert second.status == 1 and "another run is using" in second.err
        os.killpg(run.process.pid, signal.SIGINT)
        run.finish()
    assert (run.status, run.err) == (130, "interrupted\n")
    assert run.processes() == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_ends_an_orphan_that_has_its_own_session_and_ignores_sigterm(tmp_path, how):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/job.py").write_text(
        "import os, signal, time\n"
        "if os.fork() == 0:\n"
        "    os.setsid()\n"
        "    if os.fork():\n"
        "        os._exit(0)\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "    open('../ready', 'w').close()\n"
        "time.sleep(600)\n"
    )
    with Command("run", "job", cwd=tmp_path) as run:
        wait_until((tmp_path / "ready").exists)
        run.process.send_signal(how)
        run.finish()
    if how == signal.SIGKILL:
        wait_until(lambda: not run.processes(), 30)
    else:
        assert (run.status, run.processes()) == (128 + how, [])
