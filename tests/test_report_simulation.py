"""The report on what a real job leaves behind."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nvflare_tensor_stream.data import parse_tensorboard_as_dict
from nvflare_tensor_stream.data.event_log import find_event_files, read_scalars
from nvflare_tensor_stream.reporting.summary import find_journal, load_summary

TRAINER = """
import time

import nvflare.client as flare
from nvflare.client.tracking import SummaryWriter

flare.init()
writer, site = SummaryWriter(), int(flare.get_site_name()[-1])
while flare.is_running():
    task = flare.receive()
    for batch in range(4):
        writer.add_scalar("by_batch", 100 * task.current_round + 10 * batch + site, 4 * task.current_round + batch)
    writer.add_scalar("by_round", task.current_round, task.current_round + 1)
    time.sleep(0.5)  # NVFlare relays the points on a thread of its own
    flare.send(flare.FLModel(params={name: value + 1 for name, value in task.params.items()}, metrics={"site": site}))
"""
JOB = """
from nvflare.app_common.np.recipes import NumpyFedAvgRecipe
from nvflare.recipe import SimEnv, add_experiment_tracking

from nvflare_tensor_stream import enable_streaming

recipe = NumpyFedAvgRecipe(name="job", model=[1.0] * 100, min_clients=2, num_rounds=3, train_script="trainer.py")
add_experiment_tracking(recipe, "tensorboard")
enable_streaming(recipe)
recipe.execute(SimEnv(num_clients=2, workspace_root="workspace"))
"""


def test_the_report_joins_the_journal_and_tensorboard(tmp_path):
    (tmp_path / "trainer.py").write_text(TRAINER)
    (tmp_path / "job.py").write_text(JOB)
    # NVFlare starts its sites as `python3`.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True, timeout=300)

    summary = load_summary(tmp_path / "workspace")
    metrics = [totals.metrics for totals in summary.rounds.values()]
    assert [(each["site"], each["by_round"], each["by_batch"] // 100) for each in metrics] == [
        (1.5, n, n) for n in range(3)
    ]

    events = find_journal(tmp_path / "workspace").parent / "tb_events"
    frames = parse_tensorboard_as_dict(events, [f"tensor_stream/{way}/wire_bytes" for way in ("down", "up")])
    sent = sum(frame.groupby("step")["value"].sum() for frame in frames.values())
    assert sent.to_dict() == pytest.approx({n: totals.wire_bytes for n, totals in summary.rounds.items()})

    manual = (Path(__file__).parent.parent / "docs" / "monitoring.md").read_text()
    documented = set(re.findall(r"`(tensor_stream/(?:DIRECTION/)?\w+)`", manual))
    written = {tag for file in find_event_files(events) for tag, *_ in read_scalars(file) if "/" in tag}
    assert {re.sub("/(down|up)/", "/DIRECTION/", tag) for tag in written} == documented
    assert summary.status == "finished"
