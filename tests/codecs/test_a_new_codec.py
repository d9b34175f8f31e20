"""A class and a row of the table are all that a lossy codec needs to carry a job."""

import struct

import numpy as np
import pytest

from nvflare_tensor_stream import codecs, options
from nvflare_tensor_stream.codecs.base import Codec

from ..ends import Federation, distance, moved, random_model


class Steps(Codec):
    """A byte a value, in steps of a size that it learns from a sample and sends as its preamble."""

    def prepare(self, read):
        self.preamble = struct.pack("<f", read(0, 1000).std())

    def encode(self, first, values, decoded):
        frame = np.rint(values / np.frombuffer(self.preamble, "<f4")).astype(np.int8).tobytes()
        self.decode(first, frame, decoded)
        return frame

    def decode(self, first, frame, out):
        out[:] = np.frombuffer(frame, np.int8) * np.frombuffer(self.preamble, "<f4")


@pytest.mark.parametrize("packed", [False, True])
def test_it_sends_its_own_frames_both_ways(tmp_path, monkeypatch, packed):
    monkeypatch.setattr(codecs.base, "Steps", Steps, raising=False)
    monkeypatch.setitem(codecs.TABLE, "steps", codecs.Row("base.Steps", lossy=True))
    monkeypatch.setattr(options, "CODECS", tuple(codecs.TABLE))
    federation = Federation(tmp_path, codec="steps")
    model = exact = random_model()
    start = model
    for round in range(1, 17):
        task = federation.fetch("a", model, audience=("a",), packed=packed)
        model, exact = dict(task.submit(moved(task.model, round)).items()), moved(exact, round)
    assert 0.25 < task.down.wire_bytes / task.down.raw_bytes < 0.28
    assert 0.25 < task.up.wire_bytes / task.up.raw_bytes < 0.28
    # Steps of one standard deviation lose 0.29 of each round.
    assert 0.2 < distance(model, exact) / distance(exact, start) < 0.4
