"""What `Codec` promises, for each row of the table. A new codec is tested here as soon as it has a row."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

from nvflare_tensor_stream.codecs import TABLE, codec_for
from nvflare_tensor_stream.codecs.base import PIECE_VALUES, Form
from nvflare_tensor_stream.errors import PeerError

STORED = Path(__file__).parents[1] / "fixtures" / "frames-3.npz"
GUARD = 64
every_codec = pytest.mark.parametrize("name", TABLE)


def sample(name, count, seed=0):
    values = np.random.default_rng(seed).normal(0, 0.01, count).astype(np.float32)
    return values if TABLE[name].lossy else values.view(np.uint32)


def encode(name, values):
    """The frame, a decoder for it, and the values that the encoder says it holds."""
    form = Form("float32", values.shape)
    encoder = codec_for(name, form)
    encoder.prepare(lambda first, count: values[first : first + count])
    promised = np.empty_like(values) if encoder.lossy else None
    frame = bytes(encoder.encode(0, values, promised))
    return frame, codec_for(name, form, encoder.preamble), values if promised is None else promised


def decode(decoder, frame, like):
    """Also checks that nothing was written beside the piece."""
    padded = np.full(len(like) + 2 * GUARD, 7, like.dtype)
    try:
        decoder.decode(0, frame, padded[GUARD:-GUARD])
    finally:
        assert (padded[:GUARD] == 7).all()
        assert (padded[-GUARD:] == 7).all()
    return padded[GUARD:-GUARD]


@every_codec
@pytest.mark.parametrize("count", [1, 31, 1000, PIECE_VALUES])
def test_a_frame_decodes_to_what_the_encoder_promised(name, count):
    values = sample(name, count)
    frame, decoder, promised = encode(name, values)
    assert decode(decoder, frame, values).tobytes() == promised.tobytes()
    if decoder.lossy:
        assert np.linalg.norm(promised - values) < np.linalg.norm(values)
        assert np.abs(promised).max() <= decoder.peak(0, frame, count) < 1


@every_codec
def test_a_stored_frame_decodes_to_the_same_bits(name):
    with np.load(STORED) as stored:
        frame, preamble, values = (stored[f"{name}/{part}"] for part in ("frame", "preamble", "values"))
    decoder = codec_for(name, Form("float32", values.shape), preamble.tobytes())
    assert decode(decoder, frame.tobytes(), values).tobytes() == values.tobytes()


@every_codec
def test_a_frame_of_the_wrong_length_is_refused(name):
    values = sample(name, 4096)
    frame, decoder, _ = encode(name, values)
    for wrong in (b"", frame[:-1], frame + b"\0"):
        with pytest.raises(PeerError):
            decode(decoder, wrong, values)


@every_codec
def test_a_damaged_frame_is_refused_or_stays_in_its_piece_and_under_its_peak(name):
    values, chance = sample(name, 4096), random.Random(0)
    frame, decoder, _ = encode(name, values)
    for _ in range(300):
        damaged = bytearray(frame)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(chance.choice([16, len(frame)]))] = chance.randrange(256)
        with contextlib.suppress(PeerError):
            largest = float(np.abs(decode(decoder, damaged, values)).max())
            if decoder.lossy and (peak := decoder.peak(0, damaged, len(values))) < 2.0**128:
                assert largest <= peak
