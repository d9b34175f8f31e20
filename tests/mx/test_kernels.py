import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nvflare_tensor_stream
from nvflare_tensor_stream.mx import kernels, reference
from nvflare_tensor_stream.mx.formats import DTYPES, FORMATS, packed_size
from nvflare_tensor_stream.options import MX_CODECS

from .samples import assert_same_bits, awkward, floats, raw, seeded, seeds

each_format = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def read_only(array):
    """A copy that cannot be written, at an odd address."""
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, array.size, offset=1)


def test_every_lossy_codec_is_a_format():
    assert tuple(FORMATS) == MX_CODECS


@each_format
@each_dtype
@seeded
@given(seed=seeds, count=st.integers(0, 2500), has_base=st.booleans(), has_residual=st.booleans(), near=st.booleans())
def test_differences_equal_the_reference(format, dtype, seed, count, has_base, has_residual, near):
    new, base, residual = (awkward(seed + offset, count, dtype) / 8 for offset in range(3))
    base = (new * 0.99 if near else base) if has_base else torch.zeros_like(new)
    residual = floats(residual) / 7 if has_residual else None
    expected, held, lost = reference.encode_difference(format, dtype, floats(new), floats(base), residual)

    packed, applied, received = np.empty_like(expected), torch.empty_like(new), torch.empty_like(new)
    residual_out, base_bytes = np.empty(count, np.float32), read_only(raw(base)) if has_base else None
    inputs = read_only(raw(new)), base_bytes, None if residual is None else read_only(residual)
    sums = kernels.encode_difference(format, dtype, *inputs, packed, raw(applied), residual_out)
    kernels.apply_difference(format, dtype, read_only(packed), base_bytes, raw(received))

    np.testing.assert_array_equal(packed, expected)
    np.testing.assert_array_equal(raw(received), raw(applied))
    assert_same_bits(floats(applied), held)
    assert_same_bits(residual_out, lost)
    difference = floats(new) - floats(base) + (0 if residual is None else residual)
    whole = np.square(difference, dtype=float).sum()
    assert sums == pytest.approx((np.square(lost, dtype=float).sum(), whole), rel=1e-5, abs=whole * 1e-30)


@pytest.mark.parametrize("count", [1, 32, 1000])
def test_outputs_may_be_inputs_or_absent_and_stay_within_their_arrays(count):
    new, base, residual = np.random.default_rng(0).normal(size=(3, count)).astype(np.float32)
    expected, held, lost = reference.encode_difference("mxfp6", "float32", new, base, residual)
    arenas = [
        np.concatenate([np.full(256, 7, np.uint8), a.view(np.uint8), np.full(256, 7, np.uint8)])
        for a in (expected * 0, base, base, residual)
    ]
    packed, sender, receiver, carried = (arena[256:-256] for arena in arenas)
    carried = carried.view(np.float32)

    kernels.encode_difference("mxfp6", "float32", new.view(np.uint8), sender, carried, packed, None, None)
    np.testing.assert_array_equal(packed, expected)
    kernels.encode_difference("mxfp6", "float32", new.view(np.uint8), sender, carried, packed, sender, carried)
    kernels.apply_difference("mxfp6", "float32", packed, receiver, receiver)
    for actual, wanted in ((sender, held), (receiver, held), (carried, lost)):
        assert_same_bits(actual.view(np.float32), wanted)
    assert all((arena[:256] == 7).all() and (arena[-256:] == 7).all() for arena in arenas)


@each_format
@each_dtype
def test_any_bytes_decode_as_in_the_reference(format, dtype):
    count = 200_003
    packed = np.random.default_rng(0).integers(0, 256, packed_size(format, count), np.uint8)
    base = awkward(0, count, dtype, special=True)
    if base.itemsize == 2:
        base[: 1 << 16] = torch.arange(1 << 16).to(torch.int16).view(base.dtype)
    out = torch.empty_like(base)
    kernels.apply_difference(format, dtype, packed, raw(base), raw(out))
    assert_same_bits(floats(out), reference.apply_difference(format, dtype, packed, floats(base)))


@pytest.mark.parametrize("name", ["new", "base", "residual", "packed", "applied", "residual_out"])
@pytest.mark.parametrize("spoil", [lambda a: a[:-1], lambda a: a.repeat(2)[::2], lambda a: a.astype(np.int16), bytes])
def test_a_wrong_array_is_refused(name, spoil):
    arrays = {name: np.zeros(256, np.uint8) for name in ("new", "base", "applied")}
    arrays |= {"residual": np.zeros(64, np.float32), "residual_out": np.zeros(64, np.float32)}
    arrays["packed"] = np.zeros(34, np.uint8)
    arrays[name] = spoil(arrays[name])
    with pytest.raises(ValueError, match=f"^{name} "):
        kernels.encode_difference("mxfp4", "float32", **arrays)


@pytest.mark.parametrize("size", [0, 17, 33, 35])
def test_packed_bytes_of_the_wrong_length_are_refused_before_anything_is_written(size):
    out = np.ones(256, np.uint8)
    with pytest.raises(ValueError, match=f"packed has length {size}, but 34"):
        kernels.apply_difference("mxfp4", "float32", np.zeros(size, np.uint8), None, out)
    assert out.all()
    with pytest.raises(ValueError, match="out is read-only"):
        kernels.apply_difference("mxfp4", "float32", np.zeros(34, np.uint8), None, read_only(out))


def test_threads_share_the_kernels():
    def work(seed):
        new = awkward(seed, 50_000, "bfloat16") / 8
        packed = np.empty(packed_size("mxfp4", len(new)), np.uint8)
        kernels.encode_difference("mxfp4", "bfloat16", raw(new), None, None, packed, None, None)
        return np.array_equal(packed, np.concatenate(reference.encode("mxfp4", "bfloat16", floats(new), "best")))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


# Prints a digest of one encoding, and how many kernels came from the disk cache. The package is entered without
# its __init__ files, which saves importing torch.
PROBE = """
import hashlib, sys, types
import numpy as np
sys.modules["mx"] = types.ModuleType("mx")
sys.modules["mx"].__path__ = [sys.argv[1]]
from mx import compiler, formats, kernels
format = sys.argv[2]
new, base = np.random.default_rng(0).normal(size=(2, 9999)).astype(np.float16).view(np.uint8)
packed = np.empty(formats.packed_size(format, 9999), np.uint8)
kernels.encode_difference(format, "float16", new, base, None, packed, base, None)
hits = len(compiler.kernel("encode_difference", format, "float16").stats.cache_hits)
print(hashlib.sha256(packed.tobytes() + base.tobytes()).hexdigest(), hits)
"""


def test_the_cache_is_shared_safely_and_is_never_needed(tmp_path):
    package = tmp_path / "mx"
    source = Path(nvflare_tensor_stream.__file__).with_name("mx")
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))

    def probe(format="mxfp4", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
        command = [sys.executable, "-c", PROBE, package, format]
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    with ThreadPoolExecutor(3) as pool:
        (fp4, _), (again, _), (fp6, _) = pool.map(probe, ["mxfp4", "mxfp4", "mxfp6"])
    assert fp4 == again != fp6
    assert probe() == [fp4, "1"]

    for file in package.glob("__pycache__/*.nbc"):
        file.write_bytes(b"damaged")
    assert probe() == [fp4, "0"]

    # Files stand where the cache folders would be, which stops even root. The CPU is one with no optional instructions.
    shutil.rmtree(package / "__pycache__")
    (package / "__pycache__").touch()
    nowhere = str(package / "__pycache__")
    assert probe("mxfp6", HOME=nowhere, XDG_CACHE_HOME=nowhere, NUMBA_CPU_NAME="generic") == [fp6, "0"]


def test_importing_the_package_loads_neither_numba_nor_nvflare():
    check = "import sys, nvflare_tensor_stream.mx; print({'numba', 'nvflare'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
