"""The report on what a real job leaves behind."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nvflare_tensor_stream.cli.following.logs import parse_entries
from nvflare_tensor_stream.data import parse_tensorboard_as_dict
from nvflare_tensor_stream.data.event_log import find_event_files, read_scalars
from nvflare_tensor_stream.reporting.search import find_journal
from nvflare_tensor_stream.reporting.summary import load_summary

pytestmark = pytest.mark.job

TRAINER = """
import nvflare.client as flare
from nvflare.client.tracking import SummaryWriter

flare.init()
writer, site = SummaryWriter(), int(flare.get_site_name()[-1])
while flare.is_running():
    task = flare.receive()
    writer.add_scalar("by_round", task.current_round, task.current_round + 1)
    flare.send(flare.FLModel(params={name: value + 1 for name, value in task.params.items()}, metrics={"site": site}))
"""
JOB = """
from nvflare.app_common.np.recipes import NumpyFedAvgRecipe
from nvflare.recipe import SimEnv, add_experiment_tracking

from nvflare_tensor_stream import enable_streaming

recipe = NumpyFedAvgRecipe(name="job", model=[1.0] * 100, min_clients=2, num_rounds=3, train_script="trainer.py")
add_experiment_tracking(recipe, "tensorboard")
enable_streaming(recipe, codec="raw")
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
    assert [each["site"] for each in metrics] == [1.5] * 3
    assert [each["by_round"] for each in metrics] == [0, 1, 2]

    # NVFlare's own log says when each round began, to the millisecond.
    log = parse_entries("server", next(tmp_path.glob("workspace/*/server/log.txt")).read_text().splitlines())
    starts = [entry.time for entry in log if re.search(r"Round \d started|Finished FedAvg", entry.message)]
    spent = [sum(totals.time_by_part.values()) for totals in summary.rounds.values()]
    assert sum(spent) == pytest.approx(starts[-1] - starts[0], rel=0.05)
    assert spent == pytest.approx([totals.round_seconds for totals in summary.rounds.values()])
    assert all(seconds > 0 for seconds in summary.time_by_part.values())
    reasons = summary.total.bytes_by_reason
    assert (reasons["first_model"], reasons["exact_codec"]) == (2 * 400, 10 * 400)
    assert sum(reasons.values()) == summary.total.wire_bytes

    events = find_journal(tmp_path / "workspace").parent / "tb_events"
    frames = parse_tensorboard_as_dict(events, [f"tensor_stream/{way}/wire_bytes" for way in ("down", "up")])
    sent = sum(frame.groupby("step")["value"].sum() for frame in frames.values())
    assert sent.to_dict() == pytest.approx({n: totals.wire_bytes for n, totals in summary.rounds.items()})

    manual = (Path(__file__).parents[2] / "docs" / "journal.md").read_text()
    documented = set(re.findall(r"`(tensor_stream/(?:DIRECTION/)?\w+)`", manual))
    written = {tag for file in find_event_files(events) for tag, *_ in read_scalars(file) if "/" in tag}
    assert {re.sub("/(down|up)/", "/DIRECTION/", tag) for tag in written} == documented
    assert summary.status == "finished"
    assert summary.server_disk_bytes > 0 and summary.total.site_disk_bytes > 0
