"""The lossy codecs on matrices whose rows or columns differ in size."""

import contextlib
import random

import numpy as np
import pytest

from nvflare_tensor_stream.codecs import TABLE, codec_for
from nvflare_tensor_stream.codecs.base import PIECE_VALUES, Form
from nvflare_tensor_stream.codecs.lifts import has_lifts
from nvflare_tensor_stream.errors import PeerError

from .test_every_codec import decode

every_lossy_codec = pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.lossy])
SIZES = np.array([1, 0.03, 0.001, 0], np.float32)


def uneven(shape, axis):
    """Returns noise whose slices along an axis have `SIZES` in turn."""
    sizes = SIZES[np.arange(shape[axis]) % len(SIZES)].reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.random.default_rng(0).standard_normal(shape, np.float32) * sizes


def encode(name, tensor):
    """Returns a decoder, and each piece's frame with the values that the encoder says it holds."""
    values, form = tensor.ravel(), Form("float32", tensor.shape)
    (encoder := codec_for(name, form)).prepare(lambda first, count: values[first : first + count])
    pieces = []
    for first in range(0, len(values), PIECE_VALUES):
        promised = np.empty_like(piece := values[first : first + PIECE_VALUES])
        pieces.append((bytes(encoder.encode(first, piece, promised)), promised))
    return codec_for(name, form, encoder.preamble), pieces


@every_lossy_codec
@pytest.mark.parametrize(
    ("shape", "axis"), [((600, 500), 0), ((600, 500), 1), ((128, 64, 3, 3), 1), ((8, 96, 128), 0), ((3000, 100), 0)]
)
def test_small_slices_arrive_as_well_as_large_ones_and_zero_ones_stay_zero(name, shape, axis):
    decoder, pieces = encode(name, tensor := uneven(shape, axis))
    for number, (frame, promised) in enumerate(pieces):
        decoder.decode(number * PIECE_VALUES, frame, out := np.empty_like(promised))
        assert out.tobytes() == promised.tobytes()
        assert np.abs(out).max() <= decoder.peak(number * PIECE_VALUES, frame, len(out))
    got = np.concatenate([promised for _, promised in pieces]).reshape(shape)
    sent, got = np.moveaxis(tensor, axis, 0), np.moveaxis(got, axis, 0)
    errors = [np.linalg.norm(got[at::4] - sent[at::4]) / np.linalg.norm(sent[at::4]) for at in range(3)]
    assert max(errors) < 2 * errors[0]
    assert np.abs(got[3::4]).max() <= np.abs(got[2::4]).max()


@every_lossy_codec
@pytest.mark.parametrize("shape", [(600, 500), (64, 64), (100_000,), (128, 64, 3, 3)])
def test_an_even_update_is_not_lifted(name, shape):
    _, pieces = encode(name, np.random.default_rng(0).standard_normal(shape, np.float32))
    assert not any(has_lifts(frame) for frame, _ in pieces)


@every_lossy_codec
def test_a_damaged_lifted_frame_is_refused_or_stays_in_its_piece_and_under_its_peak(name):
    decoder, ((frame, values),) = encode(name, uneven((100, 100), 0) * np.abs(uneven((1, 100), 1)))
    assert has_lifts(frame)
    chance = random.Random(0)
    for length in range(0, 300, 7):
        with pytest.raises(PeerError):
            decode(decoder, frame[:length], values)
    for _ in range(300):
        damaged = bytearray(frame)
        damaged[chance.randrange(chance.choice([16, 200]))] = chance.randrange(256)
        with contextlib.suppress(PeerError):
            largest = float(np.abs(decode(decoder, damaged, values)).max())
            if (peak := decoder.peak(0, damaged, len(values))) < 2.0**128:
                assert largest <= peak
