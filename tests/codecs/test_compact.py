"""The `compact` codec alone: its error and rate, its kernels, and frames that it must not trust."""

import contextlib
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvflare_tensor_stream.codecs import Target, codec_for, encoder_for
from nvflare_tensor_stream.codecs.base import PIECE_VALUES, Form, spans
from nvflare_tensor_stream.codecs.compact import dead_zone, kernels, products
from nvflare_tensor_stream.codecs.compact.low_rank import MOST_RANK
from nvflare_tensor_stream.errors import PeerError

from . import reference
from .test_every_codec import decode

STORED = Path(__file__).parents[1] / "fixtures" / "compact-3.npz"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def trained(rng, shape):
    """A few strong directions and noise, as a real update has."""
    weights = rng.standard_normal((shape[0], 6)) / np.arange(1, 7)
    return (weights @ rng.standard_normal((6, np.prod(shape[1:])))).reshape(shape) + rng.standard_normal(shape)


KINDS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "trained": trained,
    "tiny": lambda rng, shape: 1e-24 * trained(rng, shape),
    "huge": lambda rng, shape: 1e36 * trained(rng, shape),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "all magnitudes": lambda rng, shape: rng.standard_normal(shape) * 10 ** rng.uniform(-12, 12, shape),
    "uneven rows": lambda rng, shape: rng.standard_normal(shape) * np.exp(3 * rng.standard_normal((shape[0], 1))),
    "uneven columns": lambda rng, shape: rng.standard_normal(shape) * 1000.0 ** (np.arange(shape[1]) % 32 == 0),
    "signs": lambda rng, shape: rng.choice([-1, 1], shape),
    "a few sizes": lambda rng, shape: np.rint(rng.standard_normal(shape)),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.002),
    "constant": lambda rng, shape: np.ones(shape),
    "zero": lambda rng, shape: np.zeros(shape),
}


def made(kind, shape):
    return KINDS[kind](np.random.default_rng(0), shape).astype(np.float32)


def encode(tensor, error=0.6, bits=0.0, unbiased=False):
    """The preamble, the frames, and what the encoder says that they hold."""
    encoder, values = (
        encoder_for("compact", Form("float32", tensor.shape), Target(error, bits, unbiased)),
        tensor.ravel(),
    )
    encoder.prepare(lambda first, count: values[first : first + count].copy())
    promised = np.empty_like(values)
    pieces = spans(len(values), PIECE_VALUES)
    frames = [encoder.encode(at, values[at : at + n], promised[at : at + n]) for at, n in pieces]
    return encoder.preamble, frames, promised


def decode_all(shape, preamble, frames):
    decoder, out = codec_for("compact", Form("float32", shape), preamble), np.empty(shape, np.float32).ravel()
    for (at, n), frame in zip(spans(len(out), PIECE_VALUES), frames, strict=True):
        peak = decoder.peak(at, frame, n)
        decoder.decode(at, frame, out[at : at + n])
        assert not np.abs(out[at : at + n]).max() > peak
    return out


def lost(tensor, decoded):
    wide = tensor.ravel().astype(np.float64)
    return np.square(decoded - wide).sum() / (np.square(wide).sum() or 1)


def rate(tensor, preamble, frames, _=None):
    return 8 * (len(preamble) + sum(map(len, frames))) / tensor.size


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("error", [0.6, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_is_held_whatever_the_values(kind, error, unbiased):
    tensor = made(kind, (500, 640))
    preamble, frames, promised = encode(tensor, error, unbiased=unbiased)
    assert decode_all(tensor.shape, preamble, frames).tobytes() == promised.tobytes()
    assert lost(tensor, promised) <= 1.0001 * error**2
    if unbiased and tensor.any():
        wide = tensor.ravel().astype(np.float64)
        assert promised @ wide / (wide @ wide) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("bits", [0.85, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_bits_are_spent_unless_fewer_lose_nothing(kind, bits):
    tensor = made(kind, (500, 640))
    *sent, promised = encode(tensor, 0.99, bits)
    assert rate(tensor, *sent) > 0.9 * bits or lost(tensor, promised) < 1e-4


@pytest.mark.parametrize(("energy", "most"), [(0.81, 0.3), (0.44, 0.95), (0.18, 1.7), (0.008, 4.1)])
def test_noise_takes_few_more_bits_than_any_scalar_code_must(energy, most):
    tensor = made("normal", (256, 512))
    assert -np.log2(energy) / 2 < rate(tensor, *encode(tensor, energy**0.5)) < most


@pytest.mark.parametrize("shape", [(900, 333), (200, 64, 3, 3), (96, 5000), (4000, 40)])
def test_the_low_rank_part_pays_also_where_pieces_cut_rows(shape):
    tensor = made("trained", shape)
    preamble, frames, promised = encode(tensor)
    assert decode_all(shape, preamble, frames).tobytes() == promised.tobytes()
    assert rate(tensor, preamble, frames) < 0.75 * rate(tensor, *encode(tensor.ravel()))


@pytest.mark.parametrize("shape", [(1,), (3, 3), (1, 4096), (4096, 1), (2, PIECE_VALUES + 1), (9, 60_000)])
def test_any_shape_is_carried(shape):
    tensor = made("normal", shape)
    preamble, frames, promised = encode(tensor)
    assert decode_all(shape, preamble, frames).tobytes() == promised.tobytes()
    assert lost(tensor, promised) <= 0.36


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("share", [1e-4, 0.5, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_the_difference_from_a_damaged_base_still_makes_a_frame(share, value):
    """Its digest shows the damage only after the last piece."""
    tensor = made("trained", (300, 256))
    tensor[np.random.default_rng(1).random(tensor.shape) < share] = value
    preamble, frames, promised = encode(tensor)
    np.testing.assert_array_equal(decode_all(tensor.shape, preamble, frames), promised)


def test_stored_frames_with_a_low_rank_part_and_exact_values_decode_to_the_same_bits():
    with np.load(STORED) as stored:
        preamble, frame, values = stored["preamble"].tobytes(), stored["frame"].tobytes(), stored["values"]
    assert decode_all(values.shape, preamble, [frame]).tobytes() == values.tobytes()


@pytest.mark.parametrize("passing", [0, 0.001, 0.13, 0.9])
@pytest.mark.parametrize("kind", KINDS)
def test_pack_and_unpack_equal_their_references(kind, passing):
    values, known = made(kind, (2, 101 * 199))
    values = values - known
    keys = reference.keys(values)
    assert np.array_equal(kernels.sample_keys(values, 1), keys)
    edge = max(int(np.quantile(keys, 1 - passing)) + 1, int(np.float32(kernels.LEAST).view(np.uint32)))
    (fast, *products), plain = dead_zone.quantise(values, edge), reference.pack(values, edge)
    reference.unpack(*plain, decoded := np.zeros_like(values))
    assert products == pytest.approx([decoded.astype(float) @ each for each in (values, decoded)], rel=1e-4, abs=0)
    for ours, theirs in zip(fast, plain, strict=True):
        assert np.asarray(ours, theirs.dtype).tobytes() == theirs.tobytes()
    first, second = values[::-1].copy(), values[::-1].copy()
    assert kernels.unpack(*fast, first)
    reference.unpack(*plain, second)
    assert first.tobytes() == second.tobytes()


@seeded
@given(st.integers(1, MOST_RANK), st.sampled_from([8, 63, 64, 67, 512, 1030]), st.floats(0, 0.99), st.floats(0, 10))
def test_the_products_equal_their_reference_and_stay_in_their_piece(rank, columns, offset, length):
    rng, start, count = np.random.default_rng(rank), int(offset * columns), int(length * columns) + 1
    rows, piece = -(-(start + count) // columns), slice(start, start + count)
    weights, vectors, matrix = (
        rng.integers(-128, 128, shape).astype(np.float32)
        for shape in ((rows, rank), (MOST_RANK, columns), (rows * columns,))
    )
    weights[0] = 0
    fast, plain = np.full((2, (rows + 4) * columns), np.nan, np.float32)
    products.combine(weights, vectors[:rank], 0.1, start, fast[piece])
    plain[piece] = reference.product(weights, vectors[:rank], 0.1).ravel()[piece]
    assert fast.tobytes() == plain.tobytes()

    inside = np.zeros_like(matrix)
    inside[piece] = matrix[piece]
    dots = products.project(matrix[piece], start, vectors)
    assert dots.tobytes() == reference.product(inside.reshape(rows, columns), vectors.T).tobytes()
    assert np.array_equal(products.as_codes(dots / 512, rank), np.rint(dots / 512).clip(-127, 127).T[:rank])


@seeded
@given(
    st.lists(st.integers(0, 255), max_size=12),
    st.lists(st.sampled_from([0, 7, 254, 255]), max_size=4),
    st.integers(0, 3),
    st.integers(1, 200),
)
def test_unpack_refuses_any_streams_or_reads_them_as_the_reference_does(tokens, levels, exact, count):
    streams = np.array(tokens, np.uint8), np.array(levels, np.uint8), np.full(exact, 9, np.float32), 1.0, 2.0, 0.5
    padded, plain = np.zeros(count + 1000, np.float32), np.zeros(count, np.float32)
    if kernels.unpack(*streams, padded[:count]):
        reference.unpack(*streams, plain)
        assert padded[:count].tobytes() == plain.tobytes()
    assert not padded[count:].any()


@pytest.fixture(scope="module")
def good():
    tensor = made("trained", (400, 24))
    tensor[22, 5] = 1e4  # too large for a level, in a row that the vectors do not come from
    preamble, (frame,), _ = encode(tensor, bits=2)
    assert preamble[0] > 1, "its rank"
    return tensor, preamble, frame


@settings(seeded, max_examples=500)
@given(st.booleans(), st.integers(0, 40) | st.integers(0, 2000), st.integers(0, 6), st.binary(max_size=6))
def test_a_malformed_preamble_or_frame_gets_only_our_error_and_stays_in_its_piece(good, in_preamble, at, cut, put):
    tensor, *parts = good
    part = parts[not in_preamble]
    parts[not in_preamble] = part[: at % len(part)] + put + part[at % len(part) + cut :]
    with contextlib.suppress(PeerError):
        decode(codec_for("compact", Form("float32", tensor.shape), parts[0]), parts[1], tensor.ravel())


@pytest.mark.parametrize(("shape", "rank", "scale"), [((64, 64), 255, 1), ((64, 64), 1, np.inf), ((4096,), 1, 1)])
def test_an_impossible_preamble_is_refused_before_anything_is_allocated(shape, rank, scale):
    with pytest.raises(PeerError, match="impossible"):
        codec_for("compact", Form("float32", shape), struct.pack("<BfI", rank, scale, 0))
