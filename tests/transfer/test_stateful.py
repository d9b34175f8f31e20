"""Real ends, a faulty link, restarts and skipped rounds: every outcome is the right payload or a named error,
in no more bytes and disk than it should take.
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

from nvflare_tensor_stream.errors import Retry, TaskOver

from ..ends import Faults, Federation, assert_same, bits, dxo, moved, random_model, stored_files

sites = st.sampled_from("abc")
seeds = st.integers(0, 2**16)
changes = st.sampled_from([["w0"], ["w0", "w1"], ["w0", "w1", "w2"], ["none"]])
SIGMA, STEP = 0.01, 0.135


class Rounds(RuleBasedStateMachine):
    @initialize(
        codec=st.sampled_from(["mxfp4", "lossless", "raw", "zstd"]), rate=st.sampled_from([0.1, 0.3, 0]), seed=seeds
    )
    def start(self, codec, rate, seed):
        self.root = Path(tempfile.mkdtemp())
        self.federation = Federation(self.root, codec=codec)
        self.federation.faults = self.faults = Faults(rate, seed)
        self.model, self.lossy = random_model(size=6000), codec == "mxfp4"
        self.open, self.in_step = {}, {}
        self.nbytes = sum(tensor.nbytes for tensor in self.model.values())
        self.damaged = set()
        self.thawed = False  # a tensor was returned unchanged, so its next step may be an XOR too large to keep
        self.behind = {}  # how many steps each site may lack, unless it may need the whole model

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root, ignore_errors=True)

    def assert_right(self, got, wanted):
        if not self.lossy:
            return assert_same(got, wanted)
        for name in wanted:
            assert (got[name] - wanted[name]).square().mean().sqrt() < 0.35 * SIGMA

    @rule(site=sites, seed=seeds, only=changes)
    def next_round(self, site, seed, only):
        self.model, self.in_step = moved(self.model, seed, SIGMA, only), {}
        self.behind = {each: steps + 1 for each, steps in self.behind.items()}
        self.fetch(site)

    @rule(site=sites)
    def fetch(self, site):
        task = self.federation.fetch(site, self.model)
        self.assert_right(task.model, self.model)
        self.open[site] = task, self.model
        if self.lossy and site not in self.damaged and self.behind.get(site, math.inf) <= 3:
            # A frozen tensor's step is an exact XOR, and all others are quantised.
            assert set(task.down.frame_bytes) <= {"coded", "catch_up", "frozen", "no_base" if self.thawed else ""}
            assert (
                task.down.frame_bytes["coded"] + task.down.frame_bytes["catch_up"]
                <= self.behind[site] * STEP * self.nbytes
            )
        assert task.down.frame_bytes.total() <= (2.1 if site in self.damaged else 1) * self.nbytes
        self.behind[site] = 0
        for name, tensor in task.model.items():
            if not torch.equal(tensor, self.model[name]):
                assert self.in_step.setdefault(name, bits(tensor)) == bits(tensor), "the replicas disagree"

    @precondition(lambda self: self.open)
    @rule(pick=seeds, seed=seeds, only=changes, differences=st.booleans(), counted=st.booleans())
    def answer(self, pick, seed, only, differences, counted):
        task, sent = self.open.pop(sorted(self.open)[pick % len(self.open)])
        trained = moved(task.model, seed, SIGMA, only)
        change = {name: trained[name] - task.model[name] for name in sent}
        manifest = task.upload(dxo(change if differences else trained), "WEIGHT_DIFF" if differences else "WEIGHTS")
        self.thawed |= len(only) < len(sent)
        changed = sum(sent[name].nbytes for name in sent if name in only)
        if task.site not in self.damaged:
            assert task.up.frame_bytes.total() <= (STEP if self.lossy else 1) * changed
        if counted:
            wanted = {name: sent[name] + change[name] for name in sent} if self.lossy else trained
            self.assert_right(task.take(manifest)["DXO"]["data"], change if differences else wanted)

    @rule(site=sites)
    def validate(self, site):
        self.open.pop(site, None)
        assert_same(self.federation.fetch(site, self.model, training=False).model, self.model)

    @rule(site=sites, messages=st.integers(0, 9))
    def die_midway(self, site, messages):
        self.open.pop(site, None)
        left = iter(range(messages))

        def dying(deliver, request):
            if next(left, None) is None:
                self.federation.aborted = True
                raise Retry("killed")
            return deliver(request)

        self.federation.faults = dying
        try:
            task = self.federation.fetch(site, self.model)
            self.assert_right(task.model, self.model)
            task.upload(dxo(moved(task.model, messages, SIGMA)))
        except TaskOver as error:
            assert "aborted" in str(error)
        self.federation.faults, self.federation.aborted = self.faults, False

    @rule(owner=st.sampled_from(["a", "b", "c"]), pick=seeds, wipe=st.booleans())
    def damage_disk(self, owner, pick, wipe):
        self.damaged.add(owner)
        files = sorted(stored_files(self.root / owner).items(), key=lambda file: (len(file[1]), file[1]))
        if wipe:
            shutil.rmtree(self.root / owner, ignore_errors=True)
        elif files:
            path, data = files[pick % len(files)]
            path.write_bytes(b"\xff" * len(data))

    @invariant()
    def disk_is_bounded(self):
        """A site has a copy for training and one for evaluation. The server has the replica and its steps, and for
        each open task its result and the steps that it was sent.
        """
        for site in "abc":
            assert self.federation.stored_bytes(site) < 2.05 * self.nbytes
        assert (
            self.federation.stored_bytes("server")
            < (2.05 + 2 * len(self.federation.server.assignments())) * self.nbytes
        )


TestRounds = Rounds.TestCase
# Shrinking a failure would take minutes.
TestRounds.settings = settings(
    derandomize=True, max_examples=40, stateful_step_count=25, deadline=None, database=None, phases=[Phase.generate]
)
pytestmark = pytest.mark.slow
