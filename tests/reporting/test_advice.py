"""Each piece of advice is followed, on real ends or a real FedAvg, and has to do what it promised."""

import ast
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from nvflare_tensor_stream import SafetensorsPersistor
from nvflare_tensor_stream.flare.monitoring.monitor import ServerMonitor
from nvflare_tensor_stream.journal import JOURNAL_NAME, Ended, Failure, Timing
from nvflare_tensor_stream.options import matches
from nvflare_tensor_stream.reporting import verdict
from nvflare_tensor_stream.reporting.advice import advise
from nvflare_tensor_stream.reporting.summary import load_summary
from nvflare_tensor_stream.site_settings import variable
from nvflare_tensor_stream.transfer.server.sources import Assignment

from ..ends import Federation, moved, random_model
from ..flare.fedavg import Crash, Job
from ..flare.test_missing_names import Server, make  # noqa: F401

SLOW, FAST = 1e4, 1e10


@pytest.fixture
def job(tmp_path, make):  # noqa: F811
    """Runs rounds between real ends, with the server's real monitor, and returns the journal's summary."""
    (server := make(Server, [])).start()

    def job(model=None, task="train", rounds=6, sigma=0.001, **options):
        federation = Federation(tmp_path / f"job-{len(list(tmp_path.glob('job-*')))}", **options)
        federation.environment = {variable("cache"): str(tmp_path / "cache")} if options.get("cache") else {}
        monitor = ServerMonitor(federation.options, federation.server._folder.usage, server.context())
        federation.root.mkdir(exist_ok=True)
        monitor.recorder.journal.path = monitor.recorder.journal.path.rename(federation.root / JOURNAL_NAME)
        model, training = model or random_model(), matches(task, federation.options.train_tasks)
        for round in range(rounds):
            fetched = federation.fetch("a", model, audience="a", training=training, round=round)
            model = {name: each.clone() for name, each in fetched.submit(moved(fetched.model, round, sigma)).items()}
            for meter in federation.meters[-2:]:
                monitor.transfer(Assignment("a", "a", "", task, round, training), meter)
        monitor.end("finished")
        return load_summary(federation.root)

    return job


def settings_in(advice):
    """What a user would paste."""
    return {name: ast.literal_eval(value) for name, value in re.findall(r'(\w+)=("\w+"|\[.*?\]|True)', advice)}


def test_an_exact_job_saves_with_mxfp4_what_it_was_told(job):
    (advice,) = advise(before := job(), SLOW)
    after = job(**settings_in(advice))
    promised = float(re.search(r"about ([\d.]+) MiB less", advice)[1]) * (1 << 20)
    assert before.total.wire_bytes - after.total.wire_bytes == pytest.approx(promised, rel=0.05)


@pytest.mark.parametrize("codec", ["mxfp4", "mxint8"])
def test_compact_sends_less_and_the_report_gives_its_bits(job, codec):
    advice, *_ = advise(before := job(codec=codec, rounds=12), SLOW)
    after = job(**settings_in(advice), rounds=12)
    assert after.codec == "compact" and after.total.wire_bytes < 0.7 * before.total.wire_bytes
    values = 23 * sum(map(torch.numel, random_model().values()))
    assert after.total.bits == pytest.approx(8 * after.total.bytes_by_reason["coded"] / values)
    assert 0.5 < after.total.bits < 2
    assert f"compact spent {after.total.bits:.2f} bits a value" in " ".join(verdict.findings(after, [], None))
    assert not any("codec" in line for line in advise(after, SLOW))


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
def test_a_training_task_of_another_name_is_named(job, codec):
    (advice,) = advise(before := job(task="fit", codec=codec), SLOW)
    after = job(task="fit", **{"codec": codec, **settings_in(advice)})
    assert after.total.wire_bytes < min(before.total.raw_bytes / 4, before.total.wire_bytes / 3)


def test_a_cache_spares_the_later_jobs_their_first_download(job):
    (advice,) = advise(job(codec="compact"), SLOW)
    first, second = (job(codec="compact", **settings_in(advice)) for _ in range(2))
    assert second.total.bytes_by_reason.get("first_model", 0) < 0.01 * first.total.bytes_by_reason["first_model"]
    assert advise(first, SLOW) == advise(second, SLOW) == []


@pytest.mark.parametrize("model", [{"dtype": torch.float64}, {"size": 500}], ids=["float64", "small tensors"])
def test_no_codec_is_advised_where_it_would_change_nothing(job, model):
    exact, lossy = (job(random_model(**model), codec=codec) for codec in ("lossless", "mxfp4"))
    assert lossy.total.wire_bytes > 0.99 * exact.total.wire_bytes
    assert advise(exact, SLOW) == advise(lossy, SLOW) == []


def test_nothing_is_advised_where_the_link_costs_no_time(job):
    summary = job()
    assert advise(summary, SLOW) and not advise(summary, FAST)
    for totals in summary.rounds.values():  # an hour of training
        totals.timings.append(SimpleNamespace(started=0, time=3600))
    assert not advise(summary, SLOW)


def test_nothing_is_advised_for_a_few_bytes_that_were_slow_to_start(job):
    summary = job(codec="mxfp4")
    for totals in (summary.total, *summary.rounds.values()):
        totals.transfers[:] = [replace(each, seconds=30) for each in totals.transfers]
    assert advise(summary, SLOW) and not advise(summary)


def test_a_new_adapters_large_updates_are_explained_and_need_no_change(job):
    summary = job({name: torch.zeros_like(tensor) for name, tensor in random_model().items()}, codec="mxfp4", rounds=2)
    assert "usual in the first rounds of a new adapter" in " ".join(verdict.findings(summary, [], None))
    assert advise(summary, SLOW) == []


def failed_run(folder, start, resume, crash_in=None):
    def train(site, task, job):
        if task.current_round == crash_in:
            job.journal.add(Failure(time.time(), site, "train", crash_in, "ValueError: no data", False))
            job.journal.add(Failure(time.time(), "server", "", None, f"{site}: ValueError: no data", True))
            job.journal.add(Ended(time.time(), "failed"))
            raise Crash
        return {name: tensor + 1 for name, tensor in task.params.items()}, {}

    return Job(folder, resume, SafetensorsPersistor(start), train, num_rounds=5).run()


def test_a_failed_job_is_told_its_error_and_the_round_that_it_will_go_on_with(tmp_path):
    save_file(random_model(), start := tmp_path / "start.safetensors")
    failed_run(tmp_path / "first", start, tmp_path / "run", crash_in=3)
    summary = load_summary(tmp_path / "first")
    assert verdict.failures(summary) == ["site-1 failed in round 3, which stopped the job: ValueError: no data"]
    fix, again = advise(summary, SLOW)
    assert "at site-1" in fix
    assert again.endswith(f"go on with round {failed_run(tmp_path / 'second', start, tmp_path / 'run').rounds[0]}.")


def test_resume_is_advised_only_to_a_job_that_lost_finished_rounds(job):
    for rounds, advised in ((1, False), (3, True)):
        summary = job(rounds=rounds)
        summary.status = "failed"
        for number, totals in summary.rounds.items():
            totals.timings.append(Timing(1, number, 0, 0, 0, 0, False))
        assert [line[:11] for line in advise(summary, SLOW)] == ["With resume"] * advised
