"""Runs the real command as a user would, on a small NumPy job that starts quickly."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import torch

from nvflare_tensor_stream.journal import JOURNAL_NAME, Transfer, parse_record

TRAINER = """\
import os
import time

import nvflare.client as flare

flare.init()
site = flare.get_site_name()
while flare.is_running():
    task = flare.receive()
    if site == "site-2" and task.current_round == 1:
        {fault}
    params = {{key: value + int(site[-1]) for key, value in task.params.items()}}
    flare.send(flare.FLModel(params=params, meta={{"NUM_STEPS_CURRENT_ROUND": 1}}))
"""


def write_job(folder, fault="pass", client_components=(), rounds=3):
    """FedAvg from [1, 2], to which site-N adds N. `fault` is a statement that site-2 runs in round 1."""
    workflow = {
        "id": "controller",
        "path": "nvflare.app_common.workflows.fedavg.FedAvg",
        "args": {"num_clients": 2, "num_rounds": rounds},
    }
    persistor = {
        "id": "persistor",
        "path": "nvflare.app_common.np.np_model_persistor.NPModelPersistor",
        "args": {"model": [1.0, 2.0]},
    }
    executor = {
        "path": "nvflare.app_common.executors.client_api_executor.ClientAPIExecutor",
        "args": {"execution_mode": "in_process", "task_script_path": "trainer.py", "params_exchange_format": "numpy"},
    }
    files = {
        "meta.json": {"name": folder.name, "min_clients": 2, "deploy_map": {"app": ["@ALL"]}},
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "workflows": [workflow],
            "components": [persistor],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["train"], "executor": executor}],
            "components": list(client_components),
        },
        "app/custom/trainer.py": TRAINER.format(fault=fault),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def own_data(folder, features=None, labels=None, name="features.npy"):
    folder.mkdir(parents=True)
    samples = np.random.default_rng(0).normal(size=(300, 4, 5))
    with (folder / name).open("wb") as file:
        np.save(file, features(samples) if features else samples)
    classes = samples[:, 0, :3].argmax(1)
    torch.save(torch.tensor(labels(classes) if labels else classes), folder / "labels.pt")


def records(results, kind):
    lines = (results / JOURNAL_NAME).read_text().splitlines()
    return [record for record in map(parse_record, lines) if isinstance(record, kind)]


def share_sent(results, round):
    transfers = [transfer for transfer in records(results, Transfer) if transfer.round == round]
    assert len(transfers) == 4
    return sum(transfer.wire_bytes for transfer in transfers) / sum(transfer.raw_bytes for transfer in transfers)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.002 + waited / 4, 0.1))


def heed_signals():
    """A script's background job ignores SIGINT, nohup ignores SIGHUP, and a child would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Command:
    """Everything that the command starts inherits a tag, by which `processes` finds it whoever its parent is."""

    def __init__(self, *arguments, cwd, program=("-m", "nvflare_tensor_stream.cli"), **env):
        self._tag = uuid.uuid4().hex
        # No environment of ours on the path, as when the command is run by its full name.
        env = {**os.environ, "PATH": os.defpath, "COLUMNS": "120", "TEST_COMMAND_TAG": self._tag, **env}
        self.process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            cwd=cwd,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=heed_signals,
        )

    def processes(self):
        return [
            " ".join(process.info["cmdline"] or [])
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_COMMAND_TAG") == self._tag
        ]

    def finish(self):
        try:
            self.out, self.err = self.process.communicate(timeout=360)
        finally:
            self.process.kill()
        self.status = self.process.returncode
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()


def kill_servers_job(ancestor, job_id=""):
    """Kills the server's job process below a process id, or below this process. Others may end meanwhile."""
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if all(word in " ".join(process.cmdline()) for word in ("runner_process", job_id)):
                return process.kill()
    raise AssertionError("the server has no job process")
