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
from nvflare_tensor_stream.mx import kernels
from nvflare_tensor_stream.mx.formats import DTYPES, FORMATS, block_count, packed_size
from nvflare_tensor_stream.options import LOSSY_CODECS

from . import reference
from .samples import assert_same_bits, awkward, floats, raw, seeded, seeds

each_format = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def read_only(array):
    """A copy that cannot be written, at an odd address."""
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, array.size, offset=1)


def test_every_format_is_a_lossy_codec():
    assert set(FORMATS) <= set(LOSSY_CODECS)


def parts(format, count):
    """Room for the elements and the scales of that many values."""
    return np.split(np.empty(packed_size(format, count), np.uint8), [packed_size(format, count) - block_count(count)])


def through(format, values):
    return reference.decode(format, *reference.encode(format, "float32", values, "best"), values.size)


@pytest.mark.slow
@each_format
@each_dtype
@seeded
@given(seed=seeds, count=st.integers(0, 2500), has_base=st.booleans(), near=st.booleans())
def test_differences_equal_the_reference(format, dtype, seed, count, has_base, near):
    new, base = (awkward(seed + offset, count, dtype) / 8 for offset in range(2))
    base = (new * 0.99 if near else base) if has_base else torch.zeros_like(new)
    difference = floats(new) - floats(base)
    decoded = through(format, difference)

    wanted, applied, received = np.empty(count, np.float32), torch.empty_like(new), torch.empty_like(new)
    base_bytes = read_only(raw(base)) if has_base else None
    survey = kernels.subtract(dtype, read_only(raw(new)), base_bytes, wanted)
    lost = kernels.settle(dtype, read_only(wanted), read_only(decoded), base_bytes, raw(applied))
    kernels.apply(dtype, read_only(decoded), base_bytes, raw(received))

    expected = reference.survey(floats(new), floats(base))
    assert survey[:2] == expected[:2]
    assert survey.step == pytest.approx(expected[2], rel=1e-9, abs=0)
    assert_same_bits(wanted, difference)
    np.testing.assert_array_equal(raw(received), raw(applied))
    assert_same_bits(floats(applied), reference.apply(dtype, decoded, floats(base)))
    assert lost == pytest.approx(reference.settle(dtype, difference, decoded, floats(base)), rel=1e-9, abs=0)


@each_dtype
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("at", [0, 31, 69])
def test_subtracting_notices_a_value_that_is_not_finite(dtype, value, at):
    new = torch.ones(70, dtype=getattr(torch, dtype))
    new[at] = value
    assert not np.isfinite(kernels.subtract(dtype, raw(new), None, np.empty(70, np.float32)).peak)


@pytest.mark.parametrize("count", [1, 32, 1000])
def test_outputs_may_be_inputs_or_absent_and_stay_within_their_arrays(count):
    new, base = np.random.default_rng(0).normal(size=(2, count)).astype(np.float32)
    decoded = through("mxfp6", new - base)
    held = reference.apply("float32", decoded, base)
    arenas = [
        np.concatenate([np.full(256, 7, np.uint8), a.view(np.uint8), np.full(256, 7, np.uint8)])
        for a in (new * 0, base, base)
    ]
    wanted, sender, receiver = (arena[256:-256] for arena in arenas)
    wanted = wanted.view(np.float32)

    kernels.subtract("float32", new.view(np.uint8), sender, wanted)
    sums = kernels.settle("float32", wanted, decoded, sender, None)
    assert kernels.settle("float32", wanted, decoded, sender, sender) == sums
    kernels.apply("float32", decoded, receiver, receiver)
    for actual in (sender, receiver):
        assert_same_bits(actual.view(np.float32), held)
    assert all((arena[:256] == 7).all() and (arena[-256:] == 7).all() for arena in arenas)


@each_format
@each_dtype
def test_any_bytes_decode_as_in_the_reference(format, dtype):
    count, random = 200_003, np.random.default_rng(0)
    elements, scales = (random.integers(0, 256, part.size, np.uint8) for part in parts(format, count))
    base = awkward(0, count, dtype, special=True)
    if base.itemsize == 2:
        base[: 1 << 16] = torch.arange(1 << 16).to(torch.int16).view(base.dtype)
    decoded, out = np.empty(count, np.float32), torch.empty_like(base)
    kernels.decode(format, "float32", elements, scales, decoded.view(np.uint8))
    kernels.apply(dtype, decoded, raw(base), raw(out))
    expected = reference.apply(dtype, reference.decode(format, elements, scales, count), floats(base))
    assert_same_bits(floats(out), expected)
    for weight, start in ((1.0, base), (0.3, base.clone()), (7.0, None)):
        with np.errstate(all="ignore"):
            kernels.apply(dtype, decoded * weight, None if start is None else raw(start), raw(out))
        fused = start if weight == 0.3 else torch.empty_like(base)  # once in place
        kernels.add(format, dtype, elements, scales, weight, None if start is None else raw(start), raw(fused))
        assert_same_bits(floats(fused), floats(out))


ARGUMENTS = {
    kernels.subtract: {"new": 256, "base": 256, "out": 64},
    kernels.settle: {"wanted": 64, "decoded": 64, "base": 256, "applied": 256},
    kernels.apply: {"decoded": 64, "base": 256, "out": 256},
}


@pytest.mark.parametrize(("kernel", "name"), [(kernel, name) for kernel in ARGUMENTS for name in ARGUMENTS[kernel]])
@pytest.mark.parametrize("spoil", [lambda a: a[:-1], lambda a: a.repeat(2)[::2], lambda a: a.astype(np.int16), bytes])
def test_a_wrong_array_is_refused(kernel, name, spoil):
    arrays = {name: np.zeros(size, np.float32 if size == 64 else np.uint8) for name, size in ARGUMENTS[kernel].items()}
    kernel("float32", **arrays)
    arrays[name] = spoil(arrays[name])
    # `wanted` sets the count, so when it is short the next array is the one that does not fit.
    with pytest.raises(ValueError, match="^(wanted|decoded) " if name == "wanted" else f"^{name} "):
        kernel("float32", **arrays)


@pytest.mark.parametrize("size", [0, 16, 31, 33])
def test_packed_bytes_of_the_wrong_length_are_refused_before_anything_is_written(size):
    out, scales = np.ones(256, np.uint8), np.zeros(2, np.uint8)
    with pytest.raises(ValueError, match=f"elements has length {size}, but 32"):
        kernels.decode("mxfp4", "float32", np.zeros(size, np.uint8), scales, out)
    with pytest.raises(ValueError, match=f"elements has length {size}, but 32"):
        kernels.add("mxfp4", "float32", np.zeros(size, np.uint8), scales, 1.0, None, out)
    with pytest.raises(ValueError, match=f"base has length {size}, but 256"):
        kernels.add("mxfp4", "float32", np.zeros(32, np.uint8), scales, 1.0, np.zeros(size, np.uint8), out)
    assert out.all()
    with pytest.raises(ValueError, match="out is read-only"):
        kernels.decode("mxfp4", "float32", np.zeros(32, np.uint8), scales, read_only(out))


def test_threads_share_the_kernels():
    def work(seed):
        new, packed = awkward(seed, 50_000, "bfloat16") / 8, parts("mxfp4", 50_000)
        kernels.encode("mxfp4", "bfloat16", raw(new), *packed, "best")
        return all(map(np.array_equal, packed, reference.encode("mxfp4", "bfloat16", floats(new), "best")))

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
elements, scales = np.split(packed, [-formats.block_count(9999)])
wanted, decoded = np.empty((2, 9999), np.float32)
kernels.subtract("float16", new, base, wanted)
kernels.encode(format, "float32", wanted.view(np.uint8), elements, scales, "best")
kernels.decode(format, "float32", elements, scales, decoded.view(np.uint8))
kernels.settle("float16", wanted, decoded, base, base)
hits = len(compiler.kernel("encode", format, "float32", "best").stats.cache_hits)
print(hashlib.sha256(packed.tobytes() + base.tobytes()).hexdigest(), hits)
"""


@pytest.mark.slow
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


@pytest.mark.slow
def test_importing_the_package_loads_neither_numba_nor_nvflare():
    check = "import sys, nvflare_tensor_stream.mx; print({'numba', 'nvflare'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
