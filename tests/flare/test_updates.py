"""Each site's weight, and the size and direction of its update, from real rounds to the report."""

import json

import pytest
import torch
from nvflare.app_common.aggregators.intime_accumulate_model_aggregator import InTimeAccumulateWeightedAggregator
from nvflare.app_common.shareablegenerators.full_model_shareable_generator import FullModelShareableGenerator
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from torch.nn.functional import cosine_similarity

from nvflare_tensor_stream import QuorumFedAvg
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.fold.samples import Sampling, UpdateSamples

from ..ends import moved
from .streamed_rounds import Rounds

COUNTS = {"site-1": 80, "site-2": 20, "site-3": 4}


def scatter_and_gather(aggregator, num_clients, **loop):
    workflow = ScatterAndGather(num_clients, wait_time_after_min_received=0, persistor_id="persistor", **loop)
    aggregator = aggregator or InTimeAccumulateWeightedAggregator(expected_data_kind="WEIGHTS")
    workflow.num_rounds = loop["num_rounds"]
    workflow.parts = {"aggregator": aggregator, "shareable_generator": FullModelShareableGenerator()}
    return workflow


def model(dtype=torch.float32):
    """It is large enough to be sampled, and has a tensor of two pieces, a small one and a statistic."""
    generator, shapes = torch.Generator().manual_seed(0), {"wide": (600, 512), "head": (10, 512), "bias": (10,)}
    weights = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}
    return weights | {"norm.running_var": torch.ones(64), "norm.count": torch.tensor(0)}


def report(job, capsys, *flags):
    capsys.readouterr()
    assert main(["report", str(job.folder), *map(str, flags)]) == 0
    return json.loads(out) if "--json" in flags and (out := capsys.readouterr().out) else capsys.readouterr().out


class Sites:
    """Their updates share a direction, of which site-N has an Nth. The head moves ten times as far as the rest."""

    def __init__(self, factors=None, counts=COUNTS, kind="FULL", sigma=0.002):
        self.updates, self.factors, self.counts, self.kind, self.sigma = {}, factors or {}, counts, kind, sigma

    def __call__(self, site, round, given):
        zeros, number = {name: torch.zeros(given[name].shape) for name in ("wide", "head", "bias")}, int(site[-1])
        common, own = moved(zeros, 99, 2 * self.sigma / number), moved(zeros, 10 * round + number, self.sigma)
        factor = self.factors.get((site, round), 1)
        steps = {name: factor * (common[name] + own[name]) * (10 if name == "head" else 1) for name in zeros}
        params = {**given, **{name: (given[name] + step).to(given[name].dtype) for name, step in steps.items()}}
        params["norm.running_var"] = given["norm.running_var"] + 100 * number
        self.updates[round, site] = torch.cat([(params[it].float() - given[it].float()).flatten() for it in steps])
        if self.kind == "DIFF":
            params = {name: value - given[name] for name, value in params.items()}
        return {"params": params, "steps": self.counts.get(site), "kind": self.kind}


@pytest.mark.parametrize(
    ("codec", "kind", "server", "result", "dtype"),
    [
        ("lossless", QuorumFedAvg, {}, "FULL", torch.float32),
        ("lossless", QuorumFedAvg, {"optimizer": "sgd", "parameters": ["wide"]}, "DIFF", torch.float32),
        ("mxfp4", QuorumFedAvg, {}, "FULL", torch.bfloat16),
        ("mxfp4", QuorumFedAvg, False, "DIFF", torch.float32),
        ("raw", FedAvg, False, "FULL", torch.bfloat16),
        ("lossless", scatter_and_gather, False, "FULL", torch.float32),
        ("lossless", scatter_and_gather, {}, "FULL", torch.float32),
    ],
)
def test_the_figures_are_near_the_true_ones(tmp_path, capsys, codec, kind, server, result, dtype):
    sites = Sites(kind=result, sigma=0.002 if dtype == torch.float32 else 0.01)
    job = Rounds(tmp_path, model(dtype), {"codec": codec}, kind=kind, server=server, num_rounds=2).play(sites)
    found = report(job, capsys, "--json")
    assert job.failure is None and len(found["rounds"]) == 2 and not found["outliers"]
    for round, site in sites.updates:
        figures, own = found["rounds"][round]["sites"][site], sites.updates[round, site]
        others = sum(COUNTS[name] * sites.updates[round, name] for name in COUNTS if name != site)
        assert figures["weight"] == pytest.approx(COUNTS[site] / 104)
        assert figures["update_norm"] == pytest.approx(float(own.norm()), rel=0.05)
        assert figures["agreement"] == pytest.approx(float(cosine_similarity(own, others, 0)), abs=0.04)
    assert "gave" not in report(job, capsys)


@pytest.mark.parametrize("codec", ["lossless", "compact"])
def test_a_reversed_update_and_a_huge_one_are_named_with_their_rounds(tmp_path, capsys, codec):
    sites = Sites({("site-2", 1): -1, ("site-3", 3): 30})
    job = Rounds(tmp_path, model(), {"codec": codec}, num_rounds=5).play(sites)
    opposed, large = report(job, capsys).splitlines()[1:3]
    assert opposed == "The update of site-2 opposed the others', or its own earlier ones, in round 1."
    assert large.startswith("The update of site-3 was 1") and large.endswith("as large as the others' in round 3.")
    assert len(report(job, capsys, "--json")["outliers"]) == 2


def test_an_update_that_dwarfs_the_others_leaves_their_figures_right(tmp_path, capsys):
    job = Rounds(tmp_path, model(), {"codec": "mxfp4"}, num_rounds=1).play(sites := Sites({("site-1", 0): 1e10}))
    found = report(job, capsys, "--json")
    norm = found["rounds"][0]["sites"]["site-3"]["update_norm"]
    assert norm == pytest.approx(float(sites.updates[0, "site-3"].norm()), rel=0.05)
    assert [each["site"] for each in found["outliers"]] == ["site-1"]


@pytest.mark.parametrize(
    ("counts", "loop", "said"),
    [
        ({}, {}, "The sites weigh the same, however much data each has, because none gave a count"),
        ({}, {"kind": FedAvg, "server": False}, "The sites weigh the same"),
        ({"site-1": 80, "site-2": 20}, {}, "site-3 gave no count"),
        ({"site-1": 80, "site-2": 20}, {"aggregation_weights": {"site-1": 2}}, "site-3 gave no count"),
        (dict.fromkeys(COUNTS, 1), {}, None),
        ({}, {"aggregation_weights": COUNTS}, None),
    ],
)
def test_the_verdict_says_when_a_count_is_missing(tmp_path, capsys, counts, loop, said):
    text = report(Rounds(tmp_path, model(), num_rounds=1, **loop).play(Sites(counts=counts)), capsys)
    assert said in text and "NUM_STEPS_CURRENT_ROUND" in text if said else "count" not in text


def test_masked_uploads_are_why_a_lossy_codec_saved_little(tmp_path, capsys):
    def masking(site, round, given):
        mask = torch.randn(given["wide"].shape, generator=torch.Generator().manual_seed(round))
        update = moved(given, round, 0.001)["wide"] + 100 * {"site-1": 1, "site-2": 1, "site-3": -2}[site] * mask
        return {"params": {"wide": update}}

    text = report(Rounds(tmp_path, {"wide": model()["wide"]}, {"codec": "compact"}).play(masking), capsys)
    assert "compact could not be used for 100% of the uploads' bytes" in text and "if sites mask them" in text
    assert "that it coded" in text


def test_every_row_and_column_of_a_large_tensor_is_sampled_whichever_way_it_is_cut():
    samples = UpdateSamples(Sampling({"w": 2048 * 4096}, []))
    for first in range(0, 2048 * 4096, count := 1 << 18):
        places, sample = samples.window("w", first, count, "a")
        sample[:] = range(first, first + count)[places]
    taken = samples.of("a").astype(int)
    assert (len(set(taken // 4096)), len(set(taken % 4096)), len(set(taken))) == (2048, 4096, len(taken))
