"""Which sites the verdict names. `benchmarks/outliers.py` does the same for real training."""

import random

import numpy as np
import pytest

from nvflare_tensor_stream.fold.samples import Bearings, Sampling, UpdateSamples
from nvflare_tensor_stream.journal import Update
from nvflare_tensor_stream.reporting.outliers import LARGE, OPPOSED, Outliers
from nvflare_tensor_stream.reporting.wording import rounds_in_words

SIZE = 2000


def named(seed, factors=(), odd_one=False, rounds=20, restart_in=None):
    """Runs FedAvg on sites that each pull towards a model of their own, until their updates cancel out."""
    draw, noise = random.Random(seed), np.random.default_rng(seed).standard_normal
    sites = [f"site-{number}" for number in range(3 + seed % 8)]
    counts, shared = {site: draw.choice((4, 20, 80)) for site in sites}, noise(SIZE)
    aims = {site: shared + (0.05 if odd_one and site != "site-0" else 0.8) * noise(SIZE) for site in sites}
    model, bearings, judge, found = np.zeros(SIZE), Bearings(), Outliers(), []
    for round in range(rounds):
        samples, bearings = UpdateSamples(Sampling({"w": SIZE}, [])), Bearings() if round == restart_in else bearings
        for site in sites:
            samples.of(site)[:] = 0.3 * (aims[site] - model + 0.02 * noise(SIZE)) * dict(factors).get((site, round), 1)
        model += sum(counts[site] * samples.of(site) for site in sites) / sum(counts.values())
        updates = {site: Update(None, counts[site], *it) for site, it in bearings.of(samples, counts).items()}
        found += judge.among(round, updates)
    if not factors:
        assert min(each.agreement for each in updates.values()) < -0.5  # one round alone would raise an alarm
    return [(each.site, each.round, each.kind) for each in found]


@pytest.mark.parametrize("odd_one", [False, True])
def test_unlike_sites_are_not_named_as_they_converge_nor_after_a_resume(odd_one):
    assert [seed for seed in range(16) if named(seed, odd_one=odd_one, restart_in=12)] == []


@pytest.mark.parametrize(("factor", "kind"), [(-1, OPPOSED), (10, LARGE)])
def test_a_fault_is_named_in_its_round_early_or_late(factor, kind):
    for seed in range(16):
        round = 1 + seed % 9
        assert named(seed, {("site-1", round): factor}, rounds=12) == [("site-1", round, kind)], seed


def test_a_site_that_is_reversed_for_some_rounds_is_named_for_all_of_them():
    for first in (0, 5):
        rounds = range(first, first + 3)
        found = named(3, {("site-2", round): -1 for round in rounds}, rounds=12)
        assert found == [("site-2", round, OPPOSED) for round in rounds]


def test_a_site_with_more_data_may_go_further():
    def found(count, norms):
        return Outliers().among(0, {f"site-{n}": Update(None, 1 if n else count, norm) for n, norm in enumerate(norms)})

    assert found(1, [12, 1, 1]) and not found(20, [12, 1, 1]) and found(20, [200, 1, 1])
    assert not found(1, [8, 4, 2, 1, 1, 1])
    assert len(found(1, [10, 10, 1, 1, 1])) == 2 and not found(1, [1, 0, 0])


@pytest.mark.parametrize(
    ("rounds", "words"),
    [
        ([3], "round 3"),
        ([3, 4], "rounds 3 and 4"),
        ([0, 2, 3, 4, 9], "rounds 0, 2 to 4 and 9"),
        (range(0, 40, 2), "rounds 0, 2, 4, 6, 8, 10, 12, 14 and 12 more"),
    ],
)
def test_rounds_are_named_in_few_words(rounds, words):
    assert rounds_in_words(rounds) == words
