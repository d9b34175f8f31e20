"""Runs jobs in the real simulator. Tests judge them by what they leave in the workspace, never by the exit code."""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

import psutil
import torch
from nvflare.job_config.api import FedJob

from nvflare_tensor_stream.journal import JOURNAL_NAME, parse_record

SITE = Path(__file__).parent / "site"
# The jobs' own modules are imported by the top-level names that they have in a job's custom/ folder.
sys.path.insert(0, str(SITE))
arithmetic, parts, mishaps = map(importlib.import_module, ("arithmetic", "parts", "mishaps"))


class Simulation:
    def __init__(self, recipe, folder, clients=2, threads=None, edit=None, **variables):
        job = recipe if isinstance(recipe, FedJob) else recipe._job
        recipe.export_job(str(folder)) if recipe is job else recipe.export(str(folder))
        self.job, self.workspace = folder / job.name, folder / "workspace"
        self.run_folder = self.workspace / "server" / "simulate_job"
        if edit:
            edit(self.job)
        command = [
            sys.executable,
            "-m",
            "nvflare_tensor_stream.cli.processes.simulator",
            self.job,
            "-w",
            self.workspace,
        ]
        command += ["-n", str(clients), "-t", str(threads or clients)]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with (folder / "output.txt").open("w") as output:
            environment = {**os.environ, "PATH": path, **variables}
            process = psutil.Popen(command, stdout=output, stderr=output, cwd=folder, env=environment)
        try:
            process.wait(300)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in [*process.children(recursive=True), process]:
                    child.kill()
        self.output = (folder / "output.txt").read_text()

    def records(self, kind):
        lines = (self.run_folder / JOURNAL_NAME).read_text().splitlines()
        return [record for record in map(parse_record, lines) if isinstance(record, kind)]

    def log(self, site):
        return (self.workspace / site / "log.txt").read_text()

    def noted(self, name):
        """What a test component saved with `parts.note`."""
        path = self.workspace / "notes" / name
        assert path.exists(), self.output[-6000:]
        return torch.load(path, weights_only=False)

    def saved(self, name):
        path = self.run_folder / "app_server" / name
        assert path.exists(), self.output[-6000:]
        return path

    def model(self):
        return torch.load(self.saved("FL_global_model.pt"))["model"]


@contextlib.contextmanager
def config(job, side, app="app"):
    """Edits an exported job's "server" or "client" config."""
    path = job / app / "config" / f"config_fed_{side}.json"
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def streamer_in(content):
    """The component that `enable_streaming` added to a config."""
    return next(component for component in content["components"] if component["id"] == "tensor_stream")
