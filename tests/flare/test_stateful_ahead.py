"""Sites fetch, upload and hand in their results in any order, over a faulty link, with filters and sampling.

Each trains on the right model, and has been sent nothing ahead but that.
"""

import math
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from nvflare.apis.filter import Filter

from nvflare_tensor_stream.errors import TaskOver

from ..ends import Faults, moved, random_model
from .runner import SITES
from .streamed_rounds import Rounds, weighted_mean

seeds = st.integers(0, 2**16)
SIGMA, ROUNDS, SECRET = 0.01, 4, "w0"
LEAST_MISTAKE = 0.25 * SIGMA  # a mean that lacks a site, or is a round old, is further off than this


class Blanking(Filter):
    """Keeps one tensor of the mean from the sites."""

    def process(self, shareable, fl_ctx):
        params = shareable["DXO"]["data"]
        shareable["DXO"]["data"] = {**params, SECRET: torch.ones_like(params[SECRET])}
        return shareable


class SendingAhead(RuleBasedStateMachine):
    @initialize(
        codec=st.sampled_from(["lossless", "mxfp4", "raw"]),
        sampled=st.sampled_from([2, 3]),
        filtered=st.sampled_from([False, False, False, True]),
        rate=st.sampled_from([0, 0.1]),
        seed=seeds,
    )
    def start(self, codec, sampled, filtered, rate, seed):
        self.root, self.model = Path(tempfile.mkdtemp()), random_model(size=40_000)
        filters = {"train/out": [Blanking()]} if filtered else {}, {}
        self.job = Rounds(
            self.root, self.model, {"codec": codec}, filters=filters, num_clients=sampled, num_rounds=ROUNDS
        )
        self.job.faults = Faults(rate, seed)
        self.filtered, self.lossy, self.cut, self.seen = filtered, codec == "mxfp4", set(), {}
        self.begin(0)

    def begin(self, round):
        self.round, self.sites = round, self.job.sampled(round)
        self.to_fetch, self.to_train, self.to_hand_in, self.results = set(self.sites), {}, {}, []
        self.is_spoiled = False

    def teardown(self):
        if hasattr(self, "job"):
            self.job.close()
            shutil.rmtree(self.root, ignore_errors=True)

    def assert_is(self, got, wanted):
        assert (got - wanted).square().mean().sqrt() < (LEAST_MISTAKE if self.lossy else 1e-6)

    @precondition(lambda self: self.sites)
    @rule(pick=seeds, steps=st.integers(1, 4), only=st.sampled_from([None, ["w0", "w2"]]), luck=st.integers(0, 24))
    def go_on(self, pick, steps, only, luck):
        """One site takes its next step."""
        busy = sorted({*self.to_fetch, *self.to_train, *self.to_hand_in})
        site = busy[pick % len(busy)]
        if site in self.to_fetch:
            self.fetch(site)
        elif site in self.to_train:
            self.upload(site, pick, steps, only, spoiled=luck == 13)
        else:
            self.hand_in(site)

    def fetch(self, site):
        self.to_fetch.remove(site)
        got = self.to_train[site] = self.job.fetch(site)
        for name, tensor in self.model.items():
            self.assert_is(got[name], torch.ones_like(tensor) if self.filtered and name == SECRET else tensor)
        for name, tensor in self.seen.pop(site, {}).items():
            assert torch.equal(tensor, got[name]), "what came ahead is not what the task brought"

    def upload(self, site, seed, steps, only, spoiled):
        given = self.to_train.pop(site)
        trained = moved(given, 100 * seed + 10 * self.round + int(site[-1]), SIGMA, only)
        # A lossy result counts as its change, added to the exact model.
        meant = {name: trained[name] + (self.model[name] - given[name]) * self.lossy for name in given}
        self.results.append((meant | {SECRET: trained[SECRET]} if self.filtered else meant, steps))
        if spoiled:
            trained["w2"], self.is_spoiled = trained["w2"].index_fill(0, torch.tensor(39_999), math.nan), True
        self.to_hand_in[site] = self.job.upload(site, trained, steps)
        if len(self.results) == len(self.sites):
            self.look_at_what_came_ahead()

    def look_at_what_came_ahead(self):
        self.job.let_all_go_ahead()
        mean = weighted_mean(self.results)
        for site in self.sites:
            self.seen[site] = self.job.came_ahead(site)
            assert not (self.is_spoiled and "w2" in self.seen[site])
            for name, tensor in self.seen[site].items():
                self.assert_is(tensor, mean[name])

    def hand_in(self, site):
        self.to_hand_in.pop(site)()
        if (self.is_spoiled and not (self.to_fetch or self.to_train)) or self.job.has_failed():
            self.fail()
        elif not (self.to_fetch or self.to_train or self.to_hand_in):
            self.end_round()

    def fail(self):
        for hand_in in self.to_hand_in.values():
            hand_in()
        assert "w2" in self.job.end().failure and not self.job.sampled(self.round + 1)
        self.sites = []

    def end_round(self):
        ended, sites, self.model = self.round, self.sites, weighted_mean(self.results)
        self.begin(ended + 1)
        for site in sites:
            is_due = site in self.sites and not self.filtered
            assert is_due or not self.job.bytes_ahead[site, ended], "a site was sent a model that it is not to have"
            assert not is_due or site in self.cut or self.seen[site], "nothing went ahead"
        if not self.sites:
            for name, tensor in self.job.end().saved.items():
                self.assert_is(tensor, self.model[name])

    @rule(site=st.sampled_from(SITES), calls=st.integers(0, 3))
    def cut_what_goes_ahead(self, site, calls):
        left = iter(range(calls))

        def cutting():
            if next(left, None) is None:
                raise TaskOver("the link is cut")

        self.cut.add(site)
        self.job.before_pull_ahead[site] = cutting

    @invariant()
    def nothing_goes_ahead_before_every_site_has_delivered(self):
        if len(self.results) < len(self.sites):
            assert not any(self.job.bytes_ahead[site, self.round] for site in SITES)


TestSendingAhead = SendingAhead.TestCase
# Shrinking a failure would take minutes.
TestSendingAhead.settings = settings(
    derandomize=True, max_examples=30, stateful_step_count=60, deadline=None, database=None, phases=[Phase.generate]
)
pytestmark = pytest.mark.slow
