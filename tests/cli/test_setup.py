"""What the command does before NVFlare starts: arguments, the job's copy and the workspace."""

import json
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import importlib_metadata as metadata  # Python 3.10's own overlooks most wheels
import pytest
import yaml

import nvflare_tensor_stream
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.cli.processes.children import Processes
from nvflare_tensor_stream.cli.processes.simulator import PerThread
from nvflare_tensor_stream.cli.staging.bundled import TEMPLATE, bundled_jobs
from nvflare_tensor_stream.cli.staging.changes import Changes, configure, recording
from nvflare_tensor_stream.cli.staging.job import find_job, stage_job
from nvflare_tensor_stream.cli.staging.workspace import claim_workspace, clear_results
from nvflare_tensor_stream.errors import ConfigError

from ..command import edit_json, snapshot, write_job

SERVER, CLIENT = "app/config/config_fed_server.json", "app/config/config_fed_client.json"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_job(tmp_path / "job")


def changed(job, warnings=None, **changes):
    result = configure(job, Changes(**changes), job, (warnings if warnings is not None else []).append)
    return result, json.loads((job / SERVER).read_text()), json.loads((job / CLIENT).read_text())


def set_workflow_args(job, **args):
    edit_json(job / SERVER, lambda config: config["workflows"][0].update(args=args))


def test_resume_is_set_on_the_server_and_adds_streaming(job):
    _, server, client = changed(job, resume="/data/run 7")
    assert (server["components"][-1]["args"], "args" in client["components"][-1]) == ({"resume": "/data/run 7"}, False)
    assert client["components"][-1]["path"] == "nvflare_tensor_stream.TensorClientStreamer"


@pytest.mark.parametrize(
    "path", ["nvflare_tensor_stream.QuorumFedAvg", "nvflare.app_common.workflows.scaffold.Scaffold", "own.Mine"]
)
@pytest.mark.parametrize(("needed", "wanted", "expected"), [(3, 5, 5), (3, 2, 2), (4, 5, 3)])
def test_clients_counts_an_argument_that_an_export_left_out_for_being_the_default(job, path, needed, wanted, expected):
    own = "from nvflare.app_common.workflows.fedavg import FedAvg as Base\nclass Mine(Base):\n    raise SystemExit"
    (job / "app/custom/own.py").write_text(own)
    edit_json(job / "meta.json", lambda meta: meta.update(min_clients=needed))
    edit_json(job / SERVER, lambda config: config["workflows"][0].update(path=path, args={}))
    result, server, _ = changed(job, clients=wanted)
    assert (server["workflows"][0]["args"]["num_clients"], result.rounds) == (expected, 5)


def test_a_job_that_does_not_stream_has_a_recorder_only_while_it_runs(job):
    before = snapshot(job)
    with recording(changed(job)[0]):
        assert json.loads((job / SERVER).read_text())["components"][-1]["path"].endswith("JobRecorder")
    assert snapshot(job) == before
    streaming, server, _ = changed(job, codec="raw")
    with recording(streaming):
        assert json.loads((job / SERVER).read_text()) == server


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_the_keeper_collects_an_orphan_so_that_its_process_group_ends(tmp_path, ending):
    """NVFlare waits for that after it has lost a trainer, whose data loader's workers are then orphans."""
    trainer = f"import os, time\nif os.fork() == 0:\n    time.sleep(0.2)\n    {ending}"
    waiting = (
        "import os, subprocess, sys, time\n"
        f"(trainer := subprocess.Popen([sys.executable, '-c', {trainer!r}], start_new_session=True)).wait()\n"
        "for _ in range(200):\n"
        "    try: os.killpg(trainer.pid, 0)\n"
        "    except ProcessLookupError: sys.exit(7)\n"
        "    time.sleep(0.05)"
    )
    with Processes(tmp_path / "log") as processes:
        assert processes.wait(processes.start([sys.executable, "-c", waiting], tmp_path)) == 7


def test_help_imports_no_heavy_library():
    code = (
        "import contextlib, sys\n"
        "from nvflare_tensor_stream.cli import main\n"
        "for command in ([], ['run'], ['poc'], ['copy'], ['check'], ['report'], ['cache']):\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([*command, '--help'])\n"
        "print(sorted({'torch', 'numba', 'pandas', 'matplotlib'} & set(sys.modules)))\n"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.count("usage:") == 7 and output.endswith("\n[]\n")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "choose a command"),
        (["run", "digits", "--codec", "fp4"], "mxfp4"),
        (["run", "digits", "--clients", "0"], "at least 1"),
        (["poc", "digits", "--rounds", "1.5"], "at least 1"),
        (["copy", "mnist"], "digits_mx"),
    ],
)
def test_bad_arguments(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert expected in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["digitz"], "neither a folder nor a bundled job (causal_lm, digits, digits_mx)"),
        (["job/app/custom"], "expected a folder that holds meta.json or job.py"),
        (["job", "--workspace", "job/work"], "one inside the other"),
        (["job", "--workspace", "."], "one inside the other"),
        (["job", "--workspace", "w", "--resume", "w/simulator/run"], "give --resume a folder of its own"),
        (["job", "--workspace", "w/x", "--resume", "w"], "give --resume a folder of its own"),
        (["digits", "--workspace", "job"], "was not made by this command"),
        (["digits", "--workspace", "job/meta.json"], "was not made by this command"),
        (["job", "--", "--steps", "3"], "are for a job.py"),
        (["digits", "--workspace", "job/meta.json/below"], "Not a directory"),
    ],
)
def test_refusals_are_one_line_and_lose_nothing(job, arguments, expected, capsys):
    before = snapshot(job)
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert snapshot(job) == before


def test_reused_workspace_loses_only_the_last_run(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/data").write_text("mine")
    with claim_workspace(tmp_path / "work") as workspace:
        write_job(workspace.job)
        workspace.result.symlink_to(tmp_path / "elsewhere")
        (workspace.root / "report.html").write_text("mine")
    with claim_workspace(tmp_path / "work") as workspace:
        clear_results(workspace)
        assert [path.name for path in workspace.root.glob("[!.]*")] == ["report.html"]
    assert (tmp_path / "elsewhere/data").read_text() == "mine"


@pytest.mark.parametrize("how", ["as it is", "through a link", "among arguments"])
def test_a_run_that_starts_from_the_last_ones_model_deletes_nothing(job, tmp_path, capsys, how):
    with claim_workspace(tmp_path / "my wörk") as workspace:
        saved = workspace.simulator / "server/simulate_job/models/server.npy"
        saved.parent.mkdir(parents=True)
        saved.write_text("a week of training")
    (tmp_path / "link").symlink_to(saved.parent)
    named = {
        "as it is": str(saved),
        "through a link": f"{tmp_path}/link",
        "among arguments": f"-n 2 --from={tmp_path}/link",
    }
    edit_json(job / "app/config/config_fed_server.json", lambda config: config.update(start=named[how]))
    assert main(["run", str(job), "--workspace", str(workspace.root)]) == 1
    assert "which a new run in this workspace would delete" in capsys.readouterr().err
    assert saved.read_text() == "a week of training"


def test_job_is_found_by_its_file_or_parent_and_an_unrelated_folder_hides_no_bundled_job(job):
    assert find_job("job/meta.json") == find_job(".") == job
    Path("digits").mkdir()
    assert find_job("digits") == bundled_jobs()["digits"]
    assert find_job(write_job(Path("digits")).name) == Path("digits").resolve()


def test_bare_app_becomes_a_job(job, tmp_path):
    with claim_workspace(tmp_path / "work") as workspace, Processes(workspace.log) as processes:
        stage_job(find_job("job/app"), workspace, Changes(), [], processes)
    assert changed(workspace.job)[0].sites == ["site-1", "site-2"]


def test_script_gets_the_flags_that_it_knows_and_its_own_arguments(job, tmp_path):
    (tmp_path / "script").mkdir()
    (tmp_path / "script/job.py").write_text(
        "import shutil, sys  # takes '--codec'\nshutil.copytree('../job', sys.argv[3] + '/job')\nprint(sys.argv[4:])\n"
    )
    with claim_workspace(tmp_path / "work") as workspace, Processes(workspace.log) as processes:
        left = stage_job(tmp_path / "script", workspace, Changes(3, 4, "zstd"), ["--data", "a b"], processes)
    assert left == Changes(clients=3, rounds=4)
    assert workspace.log.read_text() == "['--codec', 'zstd', '--data', 'a b']\n"


@pytest.mark.parametrize(
    ("script", "expected"),
    [("1 / 0", "ZeroDivisionError"), ("raise SystemExit('error: no data')", "failed: no data"), ("", "0 job folders")],
)
def test_script_that_exports_nothing(tmp_path, script, expected, capsys):
    (tmp_path / "script").mkdir()
    (tmp_path / "script/job.py").write_text(script)
    assert main(["run", str(tmp_path / "script"), "--workspace", str(tmp_path / "work")]) == 1
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(("sampled", "wanted", "expected"), [(4, 6, 6), (4, 1, 1), (2, 6, 2), (3, 2, 2)])
def test_clients_changes_a_count_of_all_sites_and_keeps_a_sample(job, sampled, wanted, expected):
    edit_json(job / "meta.json", lambda meta: meta.update(min_clients=4))
    set_workflow_args(job, num_clients=sampled)
    result, server, _ = changed(job, clients=wanted)
    assert len(result.sites) == json.loads((job / "meta.json").read_text())["min_clients"] == wanted
    assert server["workflows"][0]["args"]["num_clients"] == expected


def test_the_flags_reach_a_workflow_with_a_quorum(job):
    workflow = {"path": "nvflare_tensor_stream.QuorumFedAvg", "args": {"num_clients": 4, "min_responses": 3}}
    edit_json(job / SERVER, lambda config: config["workflows"][0].update(workflow))
    arguments = changed(job, clients=2, rounds=7)[1]["workflows"][0]["args"]
    assert arguments == {"num_clients": 2, "min_responses": 2, "num_rounds": 7}


def test_variables_are_followed_and_changed(job):
    set_workflow_args(job, num_clients="{num_clients}", num_rounds="{length}")
    edit_json(job / SERVER, lambda config: config.update(num_clients=3, length=7))
    edit_json(job / CLIENT, lambda config: config.update(num_clients=3))
    result, *_ = changed(job)
    assert (len(result.sites), result.rounds) == (3, 7)
    result, server, client = changed(job, clients=5, rounds=2)
    assert (server["num_clients"], client["num_clients"], result.rounds) == (5, 5, 2)


def test_rounds_reaches_a_workflow_that_left_the_argument_out_but_none_that_lacks_it(job):
    set_workflow_args(job)
    assert changed(job, rounds=2)[1]["workflows"][0]["args"] == {"num_rounds": 2}
    evaluation = {"id": "a", "path": "nvflare.app_common.workflows.cross_site_model_eval.CrossSiteModelEval"}
    edit_json(job / SERVER, lambda config: config.update(workflows=[evaluation]))
    with pytest.raises(ConfigError, match="--rounds does not apply"):
        changed(job, rounds=2)


def test_sites_named_in_the_deploy_map(job):
    edit_json(job / "meta.json", lambda meta: meta.update(deploy_map={"app": ["server", "north", "south"]}))
    assert changed(job)[0].sites == ["north", "south"]
    with pytest.raises(ConfigError, match="names north, south"):
        changed(job, clients=3)
    edit_json(job / "meta.json", lambda meta: meta.update(deploy_map={"app": ["server", "../north"]}))
    with pytest.raises(ConfigError, match="not a site's name"):
        changed(job)


def test_bits_implies_compact_and_goes_when_the_codec_changes(job):
    for change, expected in [
        ({"bits": 2.0}, {"codec": "compact", "bits": 2.0}),
        ({"codec": "compact"}, {"codec": "compact", "bits": 2.0}),
        ({"codec": "raw"}, {"codec": "raw"}),
    ]:
        _, server, client = changed(job, **change)
        assert server["components"][-1]["args"] == client["components"][-1]["args"] == expected


def test_codec_adds_the_streamers_once(job):
    changed(job, codec="raw")
    _, server, client = changed(job, codec="mxfp4")
    assert [(entry["path"], entry["args"]) for entry in server["components"][1:] + client["components"]] == [
        ("nvflare_tensor_stream.TensorServerStreamer", {"codec": "mxfp4"}),
        ("nvflare_tensor_stream.TensorClientStreamer", {"codec": "mxfp4"}),
    ]


@pytest.mark.parametrize(
    ("name", "save", "warned"),
    [
        ("config_fed_server.conf", lambda c: f"# HOCON\r\n{json.dumps(c)[1:-1]}".encode(), False),
        ("config_fed_server.yml", lambda c: yaml.safe_dump(c).encode(), False),
        ("Config_Fed_Server.JSON", lambda c: json.dumps(c).encode(), True),
    ],
)
def test_configs_as_people_save_them(job, name, save, warned):
    config = json.loads((job / SERVER).read_text())
    (job / SERVER).unlink()
    (job / SERVER).with_name(name).write_bytes(save(config))
    warnings = []
    config["workflows"][0]["args"]["num_rounds"] = 9
    assert changed(job, warnings, rounds=9)[1] == config
    assert len(list((job / "app/config").iterdir())) == 2
    assert bool(warnings) == warned


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_encoding_that_nvflare_cannot_read_is_named(job, capsys, encoding):
    (job / SERVER).write_text((job / SERVER).read_text(), encoding)
    assert main(["run", "job"]) == 1
    assert "save it as UTF-8 without a byte order mark" in capsys.readouterr().err


def test_flags_after_the_dashes_set_variables_on_both_sides(tmp_path):
    job = shutil.copytree(bundled_jobs()["digits"], tmp_path / "digits")
    (tmp_path / "my {data}").mkdir()
    configure(job, Changes(data=str(tmp_path / "my {data}")), job, pytest.fail, ["--classes=3", "--features", "20"])
    server, client = (json.loads((job / side).read_text()) for side in (SERVER, CLIENT))
    assert [(each["classes"], each["features"]) for each in (server, client)] == [(3, 20)] * 2
    assert client["data"] == f"{tmp_path}/my%20%7Bdata%7D"
    for words, message in [
        (["--clases", "3"], "it has features, hidden, classes, num_clients, data"),
        (["--classes"], "needs a value"),
        (["--classes", "many"], "takes a number"),
        (["--data", "absent"], "is not a folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            configure(job, Changes(), job, pytest.fail, words)


def test_what_is_imported_is_declared_and_nothing_else():
    def named(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    root, imported = Path(nvflare_tensor_stream.__file__).parents[1], set()
    for file in (*root.glob("nvflare_tensor_stream/**/*.py"), *root.glob("jobs/**/*.py")):
        imported |= set(
            re.findall(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?$)", file.read_text(), re.M)
        )
    providers = metadata.packages_distributions()
    used = {named(each) for names in imported for each in providers.get("".join(names), ())} - {"nvflare-tensor-stream"}
    wanted = (
        each for each in metadata.requires("nvflare-tensor-stream") if not re.search("== .(dev|bench|test)", each)
    )
    assert used == set(map(named, wanted))


def test_each_of_the_simulators_threads_keeps_its_own_sites_name():
    runner, both = type("Runner", (), {"build_ctx": PerThread()})(), threading.Barrier(2)
    runner.build_ctx = {"shared": 1}

    def start(site):
        runner.build_ctx["client_name"] = site
        both.wait()
        return runner.build_ctx

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, "ab")) == [{"shared": 1, "client_name": site} for site in "ab"]


def test_broken_config_is_named_in_the_users_folder(job, capsys):
    (job / SERVER).write_text('{"workflows": [')
    assert main(["run", "job"]) == 1
    assert f"{job / SERVER}: is not valid JSON" in capsys.readouterr().err


def test_copy_makes_a_job_and_never_overwrites(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["copy", "digits"]) == main(["check", "digits"]) == main(["copy", "poc_workspace", "federation"]) == 0
    assert (tmp_path / "federation/project.yml").read_text() == TEMPLATE.read_text()
    (tmp_path / "digits/meta.json").write_text("mine")
    assert main(["copy", "digits"]) == 1
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "digits/meta.json").read_text() == "mine"


@pytest.mark.slow
def test_wheel_carries_the_jobs_and_the_template(tmp_path):
    root = Path(__file__).parents[2]
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "installed")
    assert "nvflare_tensor_stream/py.typed" in names
    assert all(name.startswith("nvflare_tensor_stream") and not name.endswith(".pyc") for name in names)
    # The working folder comes first on the path, so this is the wheel's code and not the checkout's.
    code = (
        "from nvflare_tensor_stream.cli import main\nfrom nvflare_tensor_stream.cli.staging import bundled\n"
        "assert 'installed' in bundled.TEMPLATE.parts\n"
        "for name in (*bundled.bundled_jobs(), 'poc_workspace'):\n"
        "    assert main(['copy', name, '../copies/' + name]) == 0\n"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "installed", check=True, capture_output=True)
    for name, folder in {**bundled_jobs(), "poc_workspace": TEMPLATE.parent}.items():
        expected = {path: content for path, content in snapshot(folder).items() if "__pycache__" not in path.parts}
        assert snapshot(tmp_path / "copies" / name) == expected
