import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.journal import (
    JOURNAL_NAME,
    Averaged,
    Bypass,
    Failure,
    KeyMetrics,
    Metrics,
    Progress,
    Started,
    Timing,
    Update,
    Updates,
)
from nvflare_tensor_stream.reporting.search import find_journal
from nvflare_tensor_stream.reporting.summary import load_summary

from ..workspaces import ROUND_SECONDS, START, scalar, simulated, transfer, write_events, write_journal


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return run


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else None, data))


def test_json_sums_bytes_and_averages_metrics(tmp_path, report):
    journal = simulated(tmp_path)
    journal.add(transfer("site-1", None, "down", task="validate", wire=77))
    journal.add(Metrics(START, "site-1", "validate", None, {"loss": float("nan")}))
    result = report(tmp_path, "--json")
    assert [(r["round"], r["raw_bytes"], r["wire_bytes"]) for r in result["rounds"]] == [
        (n, 16000, 4000) for n in range(3)
    ]
    assert [r["metrics"]["accuracy"] for r in result["rounds"]] == pytest.approx([0.015, 0.115, 0.215])
    assert [(t["task"], t["wire_bytes"], t["metrics"]) for t in result["tasks"]] == [("validate", 77, {"loss": None})]
    assert (result["status"], result["slowest_site"], result["total"]["wire_bytes"]) == ("finished", "site-2", 12077)
    assert "\nvalidate " in report(tmp_path)


def test_the_slowest_site_is_judged_by_round_not_by_how_often_it_was_sampled(tmp_path, report):
    records = [transfer("often", n, "down", seconds=2) for n in range(5)] + [transfer("once", 0, "down", seconds=3)]
    write_journal(tmp_path, records)
    assert "Slowest site: once, 3.00 s of transfers a round (the others: 2.00 s)." in report(tmp_path)


def test_what_a_server_optimiser_only_averaged_is_named(tmp_path, report):
    simulated(tmp_path).add(Averaged(START, 2, ["fc.u", "fc.v"]))
    assert "left 2 changed tensors to plain averaging: fc.u, fc.v." in report(tmp_path)
    assert report(tmp_path, "--json")["averaged"] == {"count": 2, "names": ["fc.u", "fc.v"]}


def test_a_running_job_with_half_a_line(tmp_path, report):
    journal = simulated(tmp_path, end=None)
    journal.add(Progress(START + 400, "site-2", "up", 1 << 20, 4 << 20, 9.0))
    with journal.path.open("a") as file:
        file.write('{"version": 1, "kind": "tran')
    text = report(tmp_path)
    assert "running" in text and "3 rounds" in text and "Under way from site-2: 1.0 MiB of 4.0 MiB" in text


def test_a_job_that_failed_before_any_transfer(tmp_path, report):
    write_journal(tmp_path, [Started(START, "raw"), Failure(START, "site-1", "train", 0, "no receiver\nadd one", True)])
    text = report(tmp_path, "--html", tmp_path / "page.html")
    message = "site-1 failed in round 0, which stopped the job: no receiver\nadd one"
    assert "failed after" in text and message in text
    assert any(message in data for _, data in Page(tmp_path / "page.html").texts)
    assert report(tmp_path, "--json")["rounds"] == []


def test_a_download_takes_nvflares_verdict_when_the_server_died(tmp_path):
    download = tmp_path / "downloads" / "job-id"
    shutil.copytree(simulated(tmp_path / "live", end=None).path.parent, download / "workspace")
    (download / "meta.json").write_text('{"status": "FINISHED:ABNORMAL"}')
    assert find_journal(tmp_path / "downloads") == download / "workspace" / JOURNAL_NAME
    for folder in (download, download / "workspace", download.parent):
        assert load_summary(folder).status == "failed"


@pytest.mark.parametrize("name", ["missing", "empty", "file", "garbage", "two"])
def test_a_wrong_folder_gets_one_line(tmp_path, capsys, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    write_journal(tmp_path / "garbage", []).path.write_bytes(b"\xff\x00")
    for number in range(2):
        write_journal(tmp_path / "two" / str(number), [Started(START + number, "raw")])
    assert main(["report", str(tmp_path / name)]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and name in err
    assert ("holds 2 jobs" if name == "two" else "expected") in err


# For each round, (seconds after the round began, step) of each point. A round's last point has the round as its value.
NUMBERINGS = {
    "rounds": lambda n: [(20, n)],
    "rounds from 1": lambda n: [(20, n + 1)],
    "no steps": lambda n: [(20, 0)],
    "batches": lambda n: [(10 + batch, 4 * n + batch) for batch in range(4)],
    "epochs that start over": lambda n: [(10 + epoch, epoch) for epoch in range(3)],
    "arriving in the next round": lambda n: [(ROUND_SECONDS + 2, 50 * n)],
    "every other round": lambda n: [(20, n // 2)] * (n % 2 == 0),
    "only in the first round": lambda n: [(10 + epoch, epoch) for epoch in range(3)] * (n == 0),
    "only in the last round": lambda n: [(20, 0)] * (n == 2),
}


@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_a_trainers_points_find_their_rounds(tmp_path, numbering):
    folder = simulated(tmp_path).path.parent
    points = {n: NUMBERINGS[numbering](n) for n in range(3)}
    events = [
        scalar("loss", n if point == own[-1] else -1, point[1], START + n * ROUND_SECONDS + point[0])
        for n, own in points.items()
        for point in own
    ]
    write_events(folder / "tb_events" / "site-1", events)
    rounds = load_summary(tmp_path).rounds
    assert [totals.metrics.get("loss") for totals in rounds.values()] == [n if points[n] else None for n in range(3)]


def test_which_tensorboard_tags_count(tmp_path):
    events = simulated(tmp_path, rounds=1).path.parent / "tb_events"
    write_events(events / "site-1", [scalar("accuracy", 9), scalar("tensor_stream/seconds", 9), scalar("loss", 1)])
    write_events(events / "site-1" / "val_f1", [scalar("val", 0.5)])
    write_events(tmp_path / "site-2" / "simulate_job" / "tb_events", [scalar("loss", 2)])
    assert load_summary(tmp_path).rounds[0].metrics == {"accuracy": pytest.approx(0.015), "loss": 1.5, "val/f1": 0.5}


def test_names_stay_text(tmp_path, report):
    site, metric = "_<b>[/red]$\\x$", "<script>[bold]$a$\x1b[2J"
    journal = simulated(tmp_path / "<i>", sites=["a", site], metric=metric)
    journal.add(Failure(START, site, "train", 0, "</pre><img src=x>", False))
    text = report(tmp_path / "<i>", "--html", tmp_path / "page.html")
    shown = metric.replace("\x1b", "\\x1b")
    assert site in text and shown in text and "\x1b" not in text
    page = Page(tmp_path / "page.html")
    assert not {"b", "i", "img", "script"} & set(page.tags)
    assert {("text", site), ("td", site), ("text", shown), ("th", shown)} <= set(page.texts)


def test_one_page_compares_workspaces_and_loads_nothing(tmp_path, report):
    folders = [tmp_path / name / "simulator" for name in ("lossy", "exact")]
    simulated(folders[0])
    simulated(folders[1], sites=[f"site-{n}" for n in range(12)], error=0)
    result = report(*folders, "--json", "--html", tmp_path / "new" / "page.html")
    assert [job["codec"] for job in result["workspaces"]] == ["mxfp4", "raw"]
    page = Page(tmp_path / "new" / "page.html")
    assert page.tags.count("svg") == 7
    assert {("text", "lossy"), ("text", "exact"), ("text", "9 others")} <= set(page.texts)
    assert all(link.startswith("#") for link in page.links)


def test_a_long_wide_job_fits_the_terminal(tmp_path, report):
    journal = simulated(tmp_path, rounds=200)
    journal.add(Metrics(START, "site-1", "train", 0, {f"other_metric_{n}": n for n in range(9)}))
    lines = report(tmp_path).splitlines()
    header = next(line for line in lines if line.startswith("Round"))
    assert len(lines) < 60 and "accuracy" in header and "other_metric_8" not in header
    assert any(line.startswith("199 ") for line in lines)
    assert any(line.startswith("Other metrics") and "other_metric_8" in line for line in lines)


def of_a_trainer(folder):
    journal = simulated(folder, metric="eval_loss")
    logged = dict.fromkeys(["epoch", "eval_runtime", "eval_steps_per_second", "grad_norm", "learning_rate"], 1.0)
    for number in range(3):
        journal.add(Metrics(START, "site-1", "train", number, {**logged, "train_loss": 9.0, "reward": 2.0}))


def captions(file):
    return [text for tag, text in Page(file).texts if tag == "figcaption"]


def test_a_trainers_loss_comes_first_for_each_site_and_its_bookkeeping_is_not_plotted(tmp_path, report):
    of_a_trainer(tmp_path)
    text = report(tmp_path, "--html", page := tmp_path / "page.html")
    assert captions(page)[:4] == ["eval_loss", "train_loss", "reward", "Bytes by round"]
    first_plot = page.read_text().split("</svg>")[0]
    assert all(f">{label}</text>" in first_plot for label in ("site-1", "site-2", "mean"))
    assert "mean eval_loss went from 0.0150 in round 0 to 0.2150 in round 2." in text
    assert re.search(r"site-2 +0.0200 in round 0 +0.2200 in round 2", text)


def test_metric_chooses_and_a_wrong_one_gets_the_list(tmp_path, report, capsys):
    of_a_trainer(tmp_path)
    text = report(tmp_path, "--metric", "epoch", "--metric", "reward", "--html", tmp_path / "page.html")
    assert captions(tmp_path / "page.html")[:3] == ["epoch", "reward", "Bytes by round"]
    assert re.search(r"Error +epoch +reward\n", text)
    assert main(["report", str(tmp_path), "--metric", "los"]) == 1
    assert "no metric 'los'; the metrics are eval_loss, train_loss, reward," in capsys.readouterr().err


def test_the_report_opens_with_what_was_saved_on_a_given_link(tmp_path, report):
    simulated(tmp_path).add(transfer("site-1", 2, "up", wire=3000))
    # The busiest site of each round has 2,000, 2,000 and 5,000 bytes, for tensors of 8,000, 8,000 and 12,000.
    saved = report(tmp_path, "--link", "1kbit", "--json")["saved"]
    assert saved["bytes"] == 52_000 - 15_000
    assert [saved[key] for key in ("sent_seconds", "seconds")] == pytest.approx([72 / 0.95, 152 / 0.95])
    lines = report(tmp_path, "--link", "1kbit").splitlines()
    assert lines[1].endswith("a saving of 36.1 KiB.") and lines[2].startswith(
        "At 1 kbit/s a site, sending that takes 76 s instead"
    )


@pytest.mark.parametrize(
    ("key", "others"), [("accuracy", ["recall", "f1"]), ("reward", ["accuracy"]), ("time_to_event", ["loss"])]
)
def test_the_report_leads_with_the_jobs_key_metric(tmp_path, report, key, others):
    journal = simulated(tmp_path, metric=key)
    journal.add(KeyMetrics(START, ["unreported", key]))
    for number in range(3):
        journal.add(Metrics(START, "site-1", "train", number, dict.fromkeys(others, 0.5)))
    assert f"The sites' mean {key} went" in report(tmp_path, "--html", tmp_path / "page.html")
    assert captions(tmp_path / "page.html")[0] == key


@pytest.mark.parametrize(
    "values", [(1.7e308, 1.7e308), (1.7e308, -1.7e308), (5e-324, 0.0), (float("inf"), float("nan"))]
)
def test_any_metric_can_be_plotted(tmp_path, report, values):
    journal = simulated(tmp_path)
    for number in (0, 1):
        for site, value in zip(("site-1", "site-2"), values, strict=True):
            journal.add(Metrics(START, site, "train", number, {"loss": value}))
    found = report(tmp_path, "--json", "--html", tmp_path / "page.html")["rounds"][0]["metrics"]["loss"]
    assert "loss" in captions(tmp_path / "page.html") and (values[0] != values[1] or found == values[0])


def test_a_long_jobs_plots_do_not_grow_with_it_and_keep_a_single_outlier(tmp_path, report):
    journal = simulated(tmp_path, sites=(sites := ["a", "b", "c"]), rounds=0)
    for number in range(3000):
        began = START + number * ROUND_SECONDS
        journal.add(transfer("a", number, "up"))
        journal.add(Timing(began + 99, number, began, began + 60, began + 61, began + 70, False))
        norms = [1 + (number * 7919 + n * 104729) % 97 / 200 + 50 * ((number, n) == (1234, 1)) for n in range(3)]
        journal.add(Updates(began + 70, number, {s: Update(1 / 3, 5, norms[n], 0.5, 0.4) for n, s in enumerate(sites)}))
    page = tmp_path / "page.html"
    assert "The update of b was" in report(tmp_path, "--html", page)
    assert {"Size of each site's update", "Agreement with the other sites", "Weight of each site"} <= {*captions(page)}
    plots = re.findall(r"<svg.*?</svg>", page.read_text(), re.S)
    assert max(map(len, plots)) < 200_000 and "#c0392b" in plots[0] and "#c0392b" not in plots[1]


def test_ciphertexts_count_as_sent_and_their_time_is_not_saving(tmp_path, report):
    down, up = (
        Bypass(START + at, "a", "train", 0, way, 50 << 20, "ciphertexts") for at, way in ((2, "down"), (90, "up"))
    )
    timing = Timing(START + 100, 0, START, START + 92, START + 93, START + 99, True)
    write_journal(tmp_path, [Started(START, "lossless"), down, up, timing, transfer("b", 0, "down")])
    assert "Sent 100.0 MiB, of which 100.0 MiB were not streamed. Ciphertexts" in report(tmp_path)
    found = report(tmp_path, "--json", "--link", "1mbit")
    assert found["total"]["unstreamed_bytes"] == 100 << 20 and found["saved"]["sent_seconds"] > 800
    assert [found["rounds"][0]["time_by_part"][part] for part in ("training", "saving")] == [88, 2]


def test_a_job_that_died_without_a_word_says_what_is_known(tmp_path, report):
    simulated(tmp_path, end="aborted")
    assert "it was aborted, by a person or because" in report(tmp_path).splitlines()[1]
