"""The `lossless` codec, given a piece and its base."""

import contextlib
import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nvflare_tensor_stream.codecs import LOSSLESS, PLANES, codec_for
from nvflare_tensor_stream.codecs.base import PIECE_VALUES, WIDTHS, Form
from nvflare_tensor_stream.codecs.lossless import SHORTEST
from nvflare_tensor_stream.codecs.parts import squeezed
from nvflare_tensor_stream.errors import PeerError

STORED = Path(__file__).parents[1] / "fixtures" / "lossless-3.npz"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
UNCHANGED, RICE, SQUEEZED_RICE = 1, 2, 3
COUNT = 2 * SHORTEST + 77
every_float = pytest.mark.parametrize("element", DTYPES)

# Each gives the new and the old values, from weights, steps, and draws from 0 to 1.
NEAR = {
    "noise": lambda w, step, draw: (w + step, w),
    "small steps": lambda w, step, draw: (w + step / 30, w),
    "heavy tails": lambda w, step, draw: (w + step / 100 / (draw + 0.001), w),
    "few rows": lambda w, step, draw: (w + step * (np.arange(len(w)) // 500 % 20 == 0), w),
    "few values": lambda w, step, draw: (w + step * (draw < 0.01), w),
    "half the values": lambda w, step, draw: (w + step * (draw < 0.5), w),
    "pruned": lambda w, step, draw: ((w + step) * (draw < 0.5), w * (draw < 0.5)),
    "pruned, with zeros that change sign": lambda w, step, draw: (
        w * (draw < 0.5) + step * (draw < 0.5),
        w * (draw < 0.5),
    ),
}
OTHERS = {
    "weight decay": lambda w, step, draw: (w * 0.99, w),
    "a base of zeros": lambda w, step, draw: (step, np.zeros_like(w)),
    "unrelated": lambda w, step, draw: (20 * step, w),
    "negated": lambda w, step, draw: (-w, w),
}


def update(element, name="noise", count=COUNT, seed=0):
    rng = np.random.default_rng(seed)
    values = (NEAR | OTHERS)[name](rng.normal(0, 0.02, count), rng.normal(0, 0.001, count), rng.random(count))
    return [each.astype(DTYPES[element]).view(np.uint8) for each in values]


def codec(element, name=LOSSLESS):
    return codec_for(name, Form(element, (PIECE_VALUES,)))


def decode(element, frame, old):
    out = np.empty_like(old)
    codec(element).decode_exactly(frame, old, out)
    return out


def round_trip(element, new, old):
    """Returns the frame, having checked that it decodes to the piece."""
    frame, out = codec(element).encode_exactly(new, old), np.empty_like(new)
    codec(element).decode_exactly(frame, old, out)
    assert out.tobytes() == new.tobytes()
    return frame


def fenced(data):
    """Returns a copy that ends where a page begins that cannot be read or written."""
    size = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    memory[size - len(data) : size] = np.frombuffer(data, np.uint8)
    return memory[size - len(data) : size]


@every_float
@pytest.mark.parametrize("name", NEAR)
def test_an_update_takes_fewer_bytes_than_in_planes(element, name, request):
    new, old = update(element, name, PIECE_VALUES)
    frame = round_trip(element, new, old)
    assert frame[0] in (RICE, SQUEEZED_RICE)
    if name == "few values" and element != "float32":
        request.applymarker(pytest.mark.xfail(reason="masks make it a quarter longer than planes, at 2% of the piece"))
    assert len(frame) < len(codec(element, PLANES).encode_exactly(new, old))


@every_float
@pytest.mark.parametrize("name", OTHERS)
def test_no_other_change_takes_many_more_bytes_than_in_planes(element, name, request):
    new, old = update(element, name, PIECE_VALUES)
    frame = round_trip(element, new, old)
    if (name, element) == ("weight decay", "bfloat16"):
        request.applymarker(pytest.mark.xfail(reason="the codes do not use that these steps all have one sign"))
    assert len(frame) < 1.1 * len(codec(element, PLANES).encode_exactly(new, old))


def test_float32_that_was_widened_takes_no_more_than_in_planes():
    new, old = (
        each.view(ml_dtypes.bfloat16).astype(np.float32).view(np.uint8) for each in update("bfloat16", "small steps")
    )
    assert len(round_trip("float32", new, old)) <= len(codec("float32", PLANES).encode_exactly(new, old)) + 1


@every_float
@pytest.mark.parametrize("count", [1, SHORTEST - 1, SHORTEST, SHORTEST + 1, SHORTEST + 127, PIECE_VALUES - 1])
def test_a_piece_of_any_length_comes_back(element, count):
    new, old = map(fenced, update(element, count=count))
    assert (round_trip(element, new, old)[0] == RICE) == (count >= SHORTEST)


@every_float
@pytest.mark.parametrize("name", ["small steps", "few values"])
def test_every_bit_pattern_comes_back(element, name):
    """Each special value becomes each other, and random bits become both random bits and bits near them."""
    kind, rng, info = f"<u{WIDTHS[element]}", np.random.default_rng(1), ml_dtypes.finfo(DTYPES[element])
    new, old = (each.view(kind) for each in update(element, name, PIECE_VALUES))
    normal, sign = 1 << info.nmant, 1 << info.bits - 1
    sizes = [
        0,
        1,
        normal - 1,
        normal,
        sign - normal - 1,
        sign - normal,
        sign - normal + 1,
        sign - normal // 2,
        sign - 1,
    ]
    special = np.array([*sizes, *(size | sign for size in sizes)], kind)
    bits, others = rng.integers(0, 2 * sign, (2, 5000), kind)
    before = np.concatenate([special.repeat(len(special)), bits, bits])
    near = bits + (others >> rng.integers(0, info.bits, len(bits), kind))
    after = np.concatenate([np.tile(special, len(special)), others, near])
    for places in (slice(len(before)), rng.permutation(len(old))[: len(before)]):
        new[places], old[places] = after, before
    assert round_trip(element, new.view(np.uint8), old.view(np.uint8))[0] in (RICE, SQUEEZED_RICE)


@pytest.mark.parametrize("element", WIDTHS)
def test_random_bits_grow_by_a_few_bytes_at_most(element):
    new, old = np.random.default_rng(0).integers(0, 256, (2, PIECE_VALUES * WIDTHS[element]), np.uint8)
    for base in (old, None):
        assert len(round_trip(element, new, base)) <= len(new) + 1 + 4 * WIDTHS[element]


@every_float
def test_an_unchanged_piece_takes_one_byte(element):
    _, old = update(element)
    assert round_trip(element, old.copy(), old) == bytes([UNCHANGED])


@every_float
@pytest.mark.parametrize("place", [0, 1, -2, -1])
def test_one_changed_bit_is_sent(element, place):
    _, old = update(element)
    new = old.copy()
    new[place] ^= 1
    assert len(round_trip(element, new, old)) < len(new) / 100


@every_float
@pytest.mark.parametrize("name", ["noise", "few values", "unrelated"])
def test_inputs_may_be_read_only_and_unaligned_and_the_output_may_be_the_base(element, name):
    new, old = (np.frombuffer(b"\0" + each.tobytes(), np.uint8)[1:] for each in update(element, name))
    frame, out = round_trip(element, new, old), np.append(np.uint8(0), old)[1:]
    codec(element).decode_exactly(memoryview(frame), out, out)
    assert out.tobytes() == new.tobytes()


def test_threads_share_a_codec():
    shared, updates = codec("float32"), [update("float32", count=PIECE_VALUES, seed=seed) for seed in range(4)]
    alone = [shared.encode_exactly(*each) for each in updates]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: shared.encode_exactly(*each), 8 * updates)) == 8 * alone


@every_float
def test_stored_frames_decode_to_the_same_bits(element):
    with np.load(STORED) as stored:
        old = stored[f"{element}/base"]
        for kind in ("dense", "sparse"):
            frame, new = stored[f"{element}/{kind}/frame"], stored[f"{element}/{kind}/values"]
            assert decode(element, frame.tobytes(), old).tobytes() == new.tobytes()


@every_float
def test_every_cpu_makes_the_stored_frame(element):
    with np.load(STORED) as stored:
        frame = codec(element).encode_exactly(stored[f"{element}/dense/values"], stored[f"{element}/base"])
        assert frame == stored[f"{element}/dense/frame"].tobytes()


@every_float
@pytest.mark.parametrize("name", ["noise", "few values"])
def test_a_frame_of_the_wrong_length_or_kind_is_refused(element, name):
    new, old = update(element, name)
    frame = round_trip(element, new, old)
    for wrong in (b"", frame[:1], frame[:3], frame[:-1], frame + b"\0", b"\1" + frame[1:], b"\4" + frame[1:]):
        with pytest.raises(PeerError):
            decode(element, wrong, old)


@pytest.mark.parametrize("kind", [UNCHANGED, RICE])
def test_a_frame_that_needs_a_base_of_floats_is_refused_without_one(kind):
    new, old = update("float32")
    frame = round_trip("float32", new if kind == RICE else old, old)
    for element, base in (("float32", None), ("bytes4", old)):
        with pytest.raises(PeerError):
            codec(element).decode_exactly(frame, base, np.empty_like(new))


def test_squeezed_codes_cannot_be_longer_than_their_piece():
    _, old = update("float32")
    codes = np.zeros(len(old) + 1, np.uint8)
    with pytest.raises(PeerError, match="longer than its piece"):
        decode("float32", bytes([SQUEEZED_RICE]) + len(codes).to_bytes(4, "little") + squeezed(codes), old)


def test_a_base_of_another_length_is_refused():
    new, old = update("float32")
    with pytest.raises(ValueError, match="not a piece"):
        codec("float32").encode_exactly(new, old[:-4])


@every_float
@pytest.mark.parametrize("name", ["noise", "half the values", "few values"])
def test_a_damaged_frame_or_base_stays_in_bounds(element, name):
    rng, (new, old) = np.random.default_rng(0), update(element, name, SHORTEST)
    frame, out = fenced(round_trip(element, new, old)), fenced(new)
    for damaged in (frame, base := fenced(old)):
        for _ in range(100):
            places = rng.integers(-rng.choice([200, len(damaged)]), 0, rng.integers(1, 20))
            kept, damaged[places] = damaged[places], rng.integers(0, 256, len(places))
            with contextlib.suppress(PeerError):
                codec(element).decode_exactly(frame, base, out)
            damaged[places] = kept


@every_float
@pytest.mark.parametrize("header", [0x01, 0x7F, 0xFF])
def test_a_frame_that_asks_for_more_words_than_it_has_is_refused(element, header):
    _, old = update(element, count=SHORTEST)
    frame = fenced(bytes([RICE]) + bytes(256 * WIDTHS[element]) + bytes([header]) * (SHORTEST // 128))
    with pytest.raises(PeerError):
        decode(element, frame, old)


def test_only_a_long_piece_of_floats_with_a_base_loads_numba():
    code = f"""
import sys, numpy as np
from nvflare_tensor_stream.codecs import codec_for
from nvflare_tensor_stream.codecs.base import Form
for element, count, based in ("float32", {SHORTEST - 1}, 1), ("float32", {COUNT}, 0), ("bytes4", {COUNT}, 1):
    codec, piece = codec_for("lossless", Form(element, (count,))), np.ones(4 * count, np.uint8)
    base = piece * 2 if based else None
    codec.decode_exactly(codec.encode_exactly(piece, base), base, piece)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
