"""Where a report says that the time and the bytes went."""

import json
import re
from dataclasses import replace

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.journal import Ended, Handover, NotAhead, Started, Timing, Transfer, Unused
from nvflare_tensor_stream.reporting.advice import advise
from nvflare_tensor_stream.reporting.summary import load_summary
from nvflare_tensor_stream.system.units import seconds_on_link

from ..ends import Federation, moved, random_model
from ..test_stored_formats import FIXTURES
from ..workspaces import write_journal


def transfer(site, direction, start, end, round=0, **frames):
    return Transfer(
        end, site, "train", round, direction, 9000, sum(frames.values()) + 10, 0, end - start, 0, 0, 0, 0, {}, frames
    )


ROUND = [
    transfer("quick", "down", 101, 102, no_base=4000),
    transfer("slow", "down", 103, 107, no_base=3990, small=10),
    transfer("quick", "up", 110, 111, coded=500),
    transfer("slow", "up", 127, 132, coded=400, jump=1060),
]
CACHE_ADVICE = (
    "Set cache=True if several jobs will start from this same model. All but the first of them then skip the first "
    "download, which was 7.8 KiB here."
)
TIMING = Timing(150, 0, 100, 133, 135, 143, False)


def test_a_round_follows_the_site_that_it_waited_for_in_the_table_the_page_and_the_json(tmp_path, capsys):
    write_journal(
        tmp_path, [Started(99, "mxfp4"), *ROUND, Unused(133, "slow", "train", 0), TIMING, Ended(151, "finished")]
    )
    assert main(["report", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    parts = {"waiting": 5, "download": 4, "training": 20, "upload": 5, "aggregation": 9, "saving": 7}
    assert (report["rounds"][0]["seconds"], report["rounds"][0]["time_by_part"]) == (50, parts)
    assert report["total"]["bytes_by_reason"] == {"first_model": 8000, "exact_jump": 1060, "coded": 900, "framing": 40}
    assert (report["advice"], report["unused_results"]) == ([], 1)  # a cache would save 8 KiB

    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html"), "--link", "3kbit"]) == 0
    table = capsys.readouterr().out
    assert f"Next: {CACHE_ADVICE}" in table.partition("\n\n")[0]
    for text in (table, re.sub("<[^>]+>", " ", (tmp_path / "page.html").read_text())):
        assert re.search(r"all +50 s +10% +8% +40% +10% +18% +14%", text)
        assert re.search(r"Exact: very large updates +1.0 KiB +10.6%", text) and CACHE_ADVICE in text


def test_bytes_that_went_ahead_take_time_only_where_they_outlast_the_upload(tmp_path, capsys):
    first = [transfer("a", "down", 100, 101, no_base=3990), transfer("a", "up", 102, 103, coded=990)]
    second = [replace(transfer("a", "down", 104, 105, 1, coded=1990), ahead_bytes=1500), NotAhead(106, 1, "a filter")]
    write_journal(tmp_path, [Started(99, "mxfp4"), *first, *second, Ended(107, "finished")])
    assert main(["report", str(tmp_path), "--json", "--link", "8kbit"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["saved"]["sent_seconds"] == seconds_on_link(4000 + max(1000, 1500) + 500, 8000)
    assert [(each["ahead_bytes"], each["not_ahead"]) for each in report["rounds"]] == [(0, None), (1500, "a filter")]
    assert main(["report", str(tmp_path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "25% of the downloads, went ahead" in text and "Sending ahead was off in round 1: a filter." in text


def test_the_handover_is_taken_out_of_the_training_of_the_site_that_the_round_waited_for(tmp_path, capsys):
    handovers = [
        Handover(111.5, "quick", "train", 0, "nvflare", 6.0, 0),
        Handover(132.5, "slow", "train", 0, "files", 2.0, 9),
    ]
    write_journal(tmp_path, [Started(99, "mxfp4"), *ROUND, *handovers, TIMING, Ended(151, "finished")])
    assert main(["report", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report["rounds"][0]["time_by_part"][part] for part in ("handover", "training")] == [2, 18]
    keys = "handover_seconds", "handover_ways", "trainer_peak_bytes"
    assert [report["total"][key] for key in keys] == [8, ["files", "nvflare"], 9]
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    for text in (capsys.readouterr().out, re.sub("<[^>]+>", " ", (tmp_path / "page.html").read_text())):
        assert re.search(r"Handover +Train.*all +50 s +10% +8% +4% +36% +10%", text, re.S)


def test_saving_the_best_model_a_late_result_and_a_second_workflow(tmp_path):
    second = [replace(each, time=each.time + 50) for each in ROUND[:1]]
    late = transfer("gone", "up", 120, 140, coded=1)
    write_journal(
        tmp_path, [*ROUND, late, replace(TIMING, saved_best=True), *second, Timing(170, 0, 150, *[170] * 3, False)]
    )
    totals = load_summary(tmp_path).rounds[0]
    assert totals.time_by_part == {
        "waiting": 22,
        "download": 5,
        "training": 20,
        "upload": 5,
        "aggregation": 9,
        "saving": 9,
    }
    assert totals.round_seconds == 70


def test_a_journal_of_the_first_release_says_what_it_does_not_know():
    summary = load_summary(FIXTURES / "journal-1.jsonl")
    assert (summary.total.bytes_by_reason, summary.time_by_part, advise(summary, 1)) == ({"unrecorded": 140}, None, [])


def test_the_ends_count_each_frame_under_its_reason(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4", exact=["w1"]), random_model(count=3)
    for round, sites in enumerate(["ab", "a", "ab"]):
        model = moved(model, round, 0.001)
        for site in sites:
            task = federation.fetch(site, model, audience=sites, round=round)
    task.submit({**moved(task.model, 9, 0.001), "w2": task.model["w2"] * -3})
    down, up = federation.meters[-2:]
    assert (set(down.frame_bytes), set(up.frame_bytes)) == ({"catch_up", "ineligible"}, {"coded", "ineligible", "jump"})
    assert down.values["ineligible"] == up.values["ineligible"] == model["w1"].numel()
    assert all(0.95 * meter.wire_bytes < meter.frame_bytes.total() <= meter.wire_bytes for meter in (down, up))
