"""A first model is compressed where the link is slow. The link's rate is given, so that no test reads a clock."""

import math

import pytest
import torch

from nvflare_tensor_stream.transfer.link.caller import Caller
from nvflare_tensor_stream.transfer.link.window import Window

from ..ends import Federation, assert_same, moved, random_model
from ..site.awkward import awkward_payload


@pytest.fixture
def slow_after(monkeypatch):
    def slow_after(nbytes):
        monkeypatch.setattr(Caller, "limit", property(lambda self: 1e6 if self.wire_bytes >= nbytes else math.inf))

    return slow_after


def share(task):
    return task.down.wire_bytes / task.down.raw_bytes


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.87), (torch.bfloat16, 0.72)])
def test_the_first_model_is_compressed_exactly_on_a_slow_link_alone(tmp_path, slow_after, codec, dtype, most):
    model, federation = random_model(dtype=dtype, size=300_000), Federation(tmp_path, codec=codec)
    slow_after(math.inf)
    assert share(federation.fetch("a", model)) > 1
    slow_after(0)
    task = federation.fetch("b", model)
    assert_same(task.model, model)
    assert share(task) < most
    later = federation.fetch("b", task.submit(moved(task.model, 1)))
    assert share(later) > 1 if codec == "raw" else share(later) < 0.3


def test_any_payload_is_compressed_exactly(tmp_path, slow_after):
    slow_after(0)
    assert_same(Federation(tmp_path).fetch("a", awkward_payload()).model, awkward_payload())


@pytest.mark.parametrize(("known_at", "least", "most"), [(0.01, 0.85, 0.93), (0.5, 1, 1.03)])
def test_a_large_tensor_starts_again_only_if_that_saves_bytes(tmp_path, slow_after, known_at, least, most):
    model = random_model(count=1, size=4_000_000)
    slow_after(known_at * model["w0"].nbytes)
    federation = Federation(tmp_path, codec="mxfp4", chunk_bytes=64 << 10, window=2)
    task = federation.fetch("a", model)
    assert_same(task.model, model)
    assert least < share(task) < most
    assert share(federation.fetch("a", task.submit(moved(task.model, 1)))) < 0.15


def limit_after(seconds, link_rate, round_trip, server_rate=math.inf):
    """A window's worth arrives in a round trip, or as soon as the link and the server allow."""
    window, now, limits = Window(1 << 20), 0.0, []
    window.note_round_trip(round_trip)
    while now < seconds:
        nbytes = window.nbytes
        on_link = max(round_trip, nbytes / link_rate)
        took = max(on_link, nbytes / server_rate)
        window.note_delivery(nbytes, took, late=False)
        window.note_passage(nbytes, nbytes, on_link)
        now += took
        limits.append(window.limit)
    return min(limits)


def test_only_the_links_own_rate_counts_as_its_limit():
    assert limit_after(2, 12e6, 0.02) == pytest.approx(12e6)
    assert limit_after(3, 2e8, 0.15) == pytest.approx(2e8), "not the rates at which the window grew"
    assert limit_after(3, 1e9, 0.001, server_rate=1e7) > 1e8
