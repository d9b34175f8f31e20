"""`raw` and a lossy codec go through the same seeded history, and their models stay together."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from nvflare_tensor_stream.options import LOSSY_CODECS

from ..ends import Federation
from ..site.hazards import UPDATE, WEIGHT, noise, rms

# In ordinary updates of one site, as docs/lossy-codecs.md states.
MOST_APART = {**dict.fromkeys(LOSSY_CODECS, 1.0), "compact": 3.0}
seeds = st.integers(0, 2**16)


class Run:
    def __init__(self, root, codec, number):
        self.federation, self.model = Federation(root, codec=codec, chunk_bytes=1 << 20), WEIGHT * noise(number)
        self.saved = [self.model]

    def round(self, sites, steps, kind, dropped):
        tasks = {site: self.federation.fetch(site, {"w": self.model}, audience=sites) for site in sites}
        results = []
        for site, task in tasks.items():
            seen = task.model["w"]
            assert not seen[self.model == 0].any()
            step = steps[site] * (self.model != 0)  # a regrown weight that is tiny may still be zero in `seen`
            result = task.submit({"w": step if kind == "WEIGHT_DIFF" else seen + step}, kind)["w"]
            if site != dropped:
                results.append(result + (self.model if kind == "WEIGHT_DIFF" else 0))
        self.model = sum(results) / len(results) if results else self.model
        return seen


class SideBySide(RuleBasedStateMachine):
    codec = ""

    @initialize(number=seeds, kind=st.sampled_from(["WEIGHTS", "WEIGHT_DIFF"]))
    def start(self, number, kind):
        self.root, self.kind, self.rounds = Path(tempfile.mkdtemp()), kind, 0
        self.runs = self.exact, self.lossy = [Run(self.root / codec, codec, number) for codec in ("raw", self.codec)]

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root, ignore_errors=True)

    def play(self, sites, factor=1, dropped=None):
        self.rounds += 1
        steps = {site: UPDATE * noise(site, self.rounds) * (factor if site == sites[0] else 1) for site in sites}
        exact, lossy = (run.round(sites, steps, self.kind, dropped) for run in self.runs)
        for got, right in ((lossy, exact), (self.lossy.model, self.exact.model)):
            assert rms(got - right) <= MOST_APART[self.codec] * UPDATE + 1e-6 * rms(right)
        assert not self.lossy.model[self.exact.model == 0].any()

    @rule(sites=st.sampled_from(["abc", "abc", "ab", "bc", "ca", "b"]), rounds=st.integers(1, 3))
    def train(self, sites, rounds):
        for _ in range(rounds):
            self.play(sites)
        for run in self.runs:
            run.saved.append(run.model)

    @rule(sites=st.sampled_from(["abc", "cb", "b"]), factor=st.sampled_from([1, 5, 30, 1e3, 1e9]))
    def drop_a_result(self, sites, factor):
        self.play(sites, factor, dropped=sites[0])

    @rule(factor=st.sampled_from([100, 1e9]), noticed_late=st.booleans())
    def diverge_and_roll_back(self, factor, noticed_late):
        self.play("abc", factor)
        if noticed_late:
            self.play("abc")
        self.roll_back(-1)

    @rule(pick=seeds)
    def roll_back(self, pick):
        for run in self.runs:
            run.model = run.saved[pick % len(run.saved)]
        self.play("cab")

    @rule(number=seeds)
    def new_model(self, number):
        for run in self.runs:
            run.model = WEIGHT * noise("new", number)
        self.play("ab")

    @rule(share=st.sampled_from([0.02, 0.3, 0.9]))
    def prune(self, share):
        kept = self.exact.model.abs() > torch.quantile(self.exact.model.abs(), share)
        for run in self.runs:
            run.model = run.model * kept
        self.play("abc")

    @rule(who=st.sampled_from(["a", "b", "c", "server"]))
    def restart(self, who):
        """Every task already has a new client process. Here a site loses its disk, or the server its memory."""
        for run in self.runs:
            if who == "server":
                run.federation.server.close()
                run.federation = Federation(run.federation.root, **vars(run.federation.options))
            else:
                shutil.rmtree(run.federation.root / who, ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("codec", LOSSY_CODECS)
def test_the_lossy_model_stays_near_the_exact_one(codec):
    machine = seed(codec)(type("History", (SideBySide,), {"codec": codec}))
    how = settings(max_examples=5, stateful_step_count=20, deadline=None, database=None, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=how)
