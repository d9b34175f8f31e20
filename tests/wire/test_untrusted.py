"""Malformed manifests, calls and streams give our own error, and allocate nothing on a peer's word."""

import contextlib
import copy
import resource
import struct
from random import Random

import msgpack
import numpy as np
import psutil
import pytest
import xxhash
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.codecs import codec_for
from nvflare_tensor_stream.codecs.base import Form
from nvflare_tensor_stream.flare.messages.payload import join, split
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.wire import calls
from nvflare_tensor_stream.wire.manifest import Manifest
from nvflare_tensor_stream.wire.message import WIRE_VERSION, Message
from nvflare_tensor_stream.wire.records import Cutter, Entry, Joiner, Kind

from ..ends import Federation, assert_same, dxo, moved, random_model

numbers = st.integers(-2, 8) | st.sampled_from([2**31, 2**40, 2**62, 2**64 - 1, -(2**63)])
words = st.sampled_from(
    [
        "O",
        "V0",
        "U999999999",
        "(9,9)f4",
        "[('a','O')]",
        "[" * 500,
        "qint8",
        "numpy",
        "scalar",
        "pull",
        "push",
        "finish",
        "poll",
        "verdict",
        "mxfp8",
        "bytes8",
        "float16",
    ]
)
junk = st.recursive(
    numbers | words | st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.binary(max_size=17),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)
randoms = st.integers(0, 2**32).map(Random)
fuzz = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def memory_cap(tmp_path):
    warm_up = Federation(tmp_path / "warm", codec="mxfp4").fetch("a", random_model())
    warm_up.submit(moved(warm_up.model, 0))
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (600 << 20), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def mutated(node, random, value):
    """`node` with one part, at any depth, replaced or removed."""
    if not isinstance(node, dict | list) or not node or random.random() < 0.05:
        return value
    node = copy.copy(node)
    key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if random.random() < 0.05:
        del node[key]
    else:
        node[key] = mutated(node[key], random, value)
    return node


def small_manifest():
    model = random_model(size=5)
    packed = split(dxo({**model, "tied": model["w0"], "array": np.ones((2, 0))}))[0].pack()
    return {**packed, "tensors": msgpack.unpackb(packed["tensors"])}


def parse(manifest, options):
    """Its rows are given as a list, so that a test can reach into them."""
    if isinstance(manifest, dict) and isinstance(manifest.get("tensors"), list):
        manifest = {**manifest, "tensors": msgpack.packb(manifest["tensors"])}
    return Manifest.parse(manifest, options)


@pytest.mark.slow
@settings(fuzz, max_examples=1000)
@given(randoms, junk)
def test_malformed_manifests(random, value):
    try:
        manifest = parse(mutated(small_manifest(), random, value), Options(max_bytes=1 << 20))
    except TensorStreamError:
        return
    tensors = [spec.wrap(np.zeros(spec.nbytes, np.uint8)) for spec in manifest.specs]
    assert [tuple(tensor.shape) for tensor in tensors] == [spec.shape for spec in manifest.specs]
    assert isinstance(join(manifest, enumerate(tensors)), dict)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["w", "float32", [1 << 41], "torch", -1], "raise max_bytes"),
        (["w", "float32", [0, 1 << 40, 1 << 40], "numpy", -1], "impossible shape"),
        (["w", "float32", [-1], "torch", -1], "impossible shape"),
        (["w", "float32", [1] * 33, "torch", -1], "impossible shape"),
        (["w", "object", [1], "numpy", -1], "unknown dtype"),
        (["w", "float32", [1], "torch", 0], "ties"),
        (["w" * 5000, "float32", [1], "torch", -1], "longer than"),
    ],
)
def test_each_limit_on_a_tensor(row, message):
    with pytest.raises(TensorStreamError, match=message):
        parse({"version": WIRE_VERSION, "tag": "t", "tensors": [row], "skeleton": {"w": "t:0"}}, Options())


def test_limits_on_count_nesting_and_version():
    with pytest.raises(TensorStreamError, match="raise max_tensors"):
        parse(small_manifest(), Options(max_tensors=4))
    with pytest.raises(TensorStreamError, match="wire version"):
        parse({**small_manifest(), "version": 1}, Options())
    deep = {}
    for _ in range(5000):
        deep = {"in": deep}
    with pytest.raises(TensorStreamError, match="too deep"):
        parse({"version": WIRE_VERSION, "tag": "t", "tensors": [], "skeleton": deep}, Options())


def test_an_upload_over_the_limit_is_refused_before_any_file_is_made(tmp_path):
    task = Federation(tmp_path, max_bytes=1000).assign("a", {})
    with pytest.raises(TensorStreamError, match="raise max_bytes"):
        task.submit(random_model())
    assert not (tmp_path / "server").exists()


def test_a_result_may_not_come_as_several_steps(tmp_path, monkeypatch):
    task, pack = Federation(tmp_path, codec="mxfp4").fetch("a", random_model()), Entry.pack
    monkeypatch.setattr(Entry, "pack", lambda entry: pack(entry._replace(earlier=(("mxfp4", b""),))))
    with pytest.raises(TensorStreamError, match="more than one step"):
        task.submit(moved(task.model, 0))


def tampered(packed, random, value):
    """Malformed at the source, so its checksum is right."""
    message = Message.parse(packed)
    records = [(kind, bytes(content)) for kind, content in Joiner().records(message.body[0])]
    if not records or random.random() < 0.2:
        return Message(msgpack.packb(mutated(msgpack.unpackb(message.header), random, value)), message.body).pack()
    at = random.randrange(len(records))
    kind, content = records[at]
    if random.random() < 0.15:
        records[at : at + 1] = random.choice([[], [(kind, content)] * 2, [(random.randrange(4), content)]])
    elif kind == Kind.ENTRY:
        records[at] = kind, msgpack.packb(mutated(msgpack.unpackb(content), random, value))
    else:
        cut = random.randrange(len(content))
        records[at] = kind, content[:cut] + random.choice([b"", b"\xff" + content[cut + 1 :], content])
    return Message(message.header, Cutter().cut(iter(records), 1 << 20)[0]).pack()


@pytest.mark.slow
@settings(fuzz, max_examples=400)
@given(
    st.sampled_from(["raw", "lossless", "zstd", "mxfp4", "compact"]), st.integers(0, 4), st.booleans(), randoms, junk
)
def test_malformed_messages_from_either_end(tmp_path_factory, codec, nth, from_client, random, value):
    federation = Federation(tmp_path_factory.mktemp("fuzz"), codec=codec, window=1, max_bytes=1 << 24, timeout=3)
    first = federation.fetch("a", random_model(size=1100))
    model = first.submit(moved(first.model, 0, only=["w0", "w1"]))
    count = iter(range(10**6))

    def link(deliver, request):
        if next(count) != nth:
            return deliver(request)
        return deliver(tampered(request, random, value)) if from_client else tampered(deliver(request), random, value)

    federation.faults = link
    with contextlib.suppress(TensorStreamError):
        task = federation.fetch("a", model)
        trained = moved(task.model, 1, only=["w0", "w1"])
        result = task.submit(trained)
        if codec in ("raw", "lossless", "zstd"):
            assert_same([task.model, result], [model, trained])
        most = 0.06 if codec == "compact" else 0.02
        assert all((result[name] - trained[name]).abs().max() < most for name in model)
    federation.server.close()


@settings(fuzz, max_examples=300)
@given(st.binary(max_size=40), st.integers(0, 45))
def test_arbitrary_bytes_with_a_right_checksum(tmp_path, body, header_bytes):
    checked = struct.pack("<I", header_bytes) + body
    packed = struct.pack("<BQ", WIRE_VERSION, xxhash.xxh3_64_intdigest(checked, WIRE_VERSION)) + checked
    assert calls.parse_response(Federation(tmp_path).server.answer("up", "a", packed))[1].cause == "error"


@pytest.mark.parametrize("declared", [True, False])
def test_decompression_is_bounded_by_the_declared_size(declared):
    stream = zstandard.ZstdCompressor().compressobj(1 << 30 if declared else -1)
    bomb = b"".join(stream.compress(bytes(1 << 24)) for _ in range(64)) + stream.flush()
    with pytest.raises(TensorStreamError, match="wrong size"):
        codec = codec_for("zstd", Form("bytes1", (1 << 17,)))
        codec.decode(0, struct.pack("<I", len(bomb)) + bomb, np.empty(1 << 17, np.uint8))
