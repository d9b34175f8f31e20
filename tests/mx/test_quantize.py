import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvflare_tensor_stream import mx
from nvflare_tensor_stream.mx import tensor, torch_ops
from nvflare_tensor_stream.mx.formats import BLOCK, DTYPES, FORMATS, SCALE_RULES, packed_size

from ..ends import assert_same
from ..gpu import CUDA, on_a_gpu
from . import reference
from .samples import assert_same_bits, awkward, floats, raw, seeded, seeds

GFLOAT = {
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxfp6": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxint8": gfloat.formats.format_info_mxint8,
}
each_format = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.slow
@each_format
@each_dtype
@seeded
@given(seed=seeds)
def test_codes_scales_and_values_equal_gfloat(format, dtype, seed):
    info, bits = GFLOAT[format], FORMATS[format].bits
    data = awkward(seed, 4 * BLOCK, dtype)
    if format == "mxint8":  # its one departure from gfloat has a test of its own
        data = data.clamp(min=torch.finfo(data.dtype).min * 0.99)
    packed = mx.quantize(data, format)
    values = packed.dequantize(torch.float32).view(-1, BLOCK).numpy()
    for index, block in enumerate(data.double().view(-1, BLOCK).numpy()):
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        expected = list(gfloat.encode_block(info, scale, block / scale))
        row = int.from_bytes(packed.elements[index].numpy().tobytes(), "little")
        assert [packed.scales[index].item(), *((row >> bits * i) % 2**bits for i in range(BLOCK))] == expected
        assert_same_bits(values[index], np.fromiter(gfloat.decode_block(info, expected), np.float32))


@each_format
def test_every_code_decodes_as_in_gfloat(format):
    element = GFLOAT[format].etype
    expected = np.float32([gfloat.decode_float(element, code).fval for code in range(2**element.k)])
    assert_same_bits(reference.element_values(FORMATS[format]).astype(np.float32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("format", "element"),
    [("mxfp4", "float4_e2m1fn_x2"), ("mxfp8", "float8_e4m3fn"), ("mxfp8_e5m2", "float8_e5m2")],
)
@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch is too old for torchao")
def test_bytes_equal_torchao(format, element, dtype):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    element = getattr(torch, element)
    data = awkward(0, 4096 * BLOCK, dtype).view(-1, BLOCK)
    packed, (scales, elements) = mx.quantize(data, format), to_mx(data, element, BLOCK)
    assert torch.equal(packed.scales, scales.view(torch.uint8).flatten())
    # torchao divides by the wrong power of two where the scale byte is 0.
    compared = (packed.scales > 0) | (data == 0).all(dim=1)
    assert compared.sum() > 3000
    assert torch.equal(packed.elements[compared], elements.view(torch.uint8)[compared])


@pytest.mark.slow
@each_format
@each_dtype
@seeded
@given(seed=seeds, count=st.integers(0, 3000), rule=st.sampled_from(SCALE_RULES), special=st.booleans())
def test_kernels_and_torch_operations_equal_the_reference(format, dtype, seed, count, rule, special):
    data, spec = awkward(seed, count, dtype, special), FORMATS[format]
    elements, scales = reference.encode(format, dtype, floats(data), rule)
    values = floats(torch.from_numpy(reference.decode(format, elements, scales, count)).to(data.dtype))

    packed = mx.quantize(data, format, scale_rule=rule)
    assert packed.nbytes == packed_size(format, count)
    by_torch, decoded = (torch.zeros_like(packed.elements), torch.zeros_like(packed.scales)), torch.zeros_like(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_ops, "_SLICE_BLOCKS", 40)
        torch_ops.encode(spec, DTYPES[dtype], data, *by_torch, rule)
        torch_ops.decode(spec, *by_torch, decoded)

    for parts, restored in (((packed.elements, packed.scales), packed.dequantize()), (by_torch, decoded)):
        np.testing.assert_array_equal(raw(parts[0]), elements)
        np.testing.assert_array_equal(raw(parts[1]), scales)
        assert_same_bits(floats(restored), values)


@on_a_gpu
@each_format
@each_dtype
@pytest.mark.parametrize("rule", SCALE_RULES)
def test_a_gpu_packs_and_unpacks_to_the_bits_of_the_cpu(format, dtype, rule):
    data = awkward(0, 3 * torch_ops._SLICE_BLOCKS * BLOCK // 2 + 7, dtype, special=True)
    packed, expected = (mx.quantize(values, format, scale_rule=rule) for values in (data.cuda(), data))
    restored = packed.dequantize()
    assert packed.device.type == restored.device.type == "cuda"
    np.testing.assert_array_equal(raw(packed.scales.cpu()), raw(expected.scales))
    np.testing.assert_array_equal(raw(packed.elements.cpu()), raw(expected.elements))
    assert_same_bits(floats(restored.cpu()), floats(expected.dequantize()))
    assert_same(mx.to_params({"w": packed}), mx.to_params({"w": expected}))


def test_another_device_is_never_read_back():
    # A meta tensor has no values, so any step that left the device would raise.
    packed = mx.quantize(torch.empty(33, 7, dtype=torch.bfloat16, device="meta").T, "mxfp6", scale_rule="best")
    restored = packed.dequantize()
    assert (packed.device.type, packed.nbytes) == ("meta", packed_size("mxfp6", 231))
    assert (restored.device.type, restored.shape, restored.dtype) == ("meta", (7, 33), torch.bfloat16)


@each_format
def test_the_best_scale_is_never_worse_than_the_floor(format):
    data = torch.randn(2000, BLOCK, generator=torch.Generator().manual_seed(0))
    floor, best = ((mx.quantize(data, format, scale_rule=r).dequantize() - data).norm(dim=1) for r in SCALE_RULES)
    assert (best <= floor * (1 + 1e-6)).all()
    assert best.sum() < floor.sum() or format == "mxint8"


@each_format
@each_dtype
@pytest.mark.parametrize("rule", SCALE_RULES)
def test_special_blocks(format, dtype, rule):
    info = torch.finfo(getattr(torch, dtype))
    data = torch.ones(6, BLOCK, dtype=getattr(torch, dtype))
    data[0], data[1, 3], data[2, 5], data[3], data[4] = 0, torch.nan, -torch.inf, info.max, info.min
    packed = mx.quantize(data, format, scale_rule=rule)
    restored = packed.dequantize()
    assert packed.scales[:3].tolist() == [0, 255, 255] and not packed.elements[:3].any()
    assert not restored[0].any() and restored[1:3].isnan().all() and (restored[5] == 1).all()
    torch.testing.assert_close(restored[3:5], data[3:5], rtol=0.25, atol=0)


def test_mxint8_uses_minus_128_unless_that_would_decode_to_infinity():
    data = torch.tensor([[-1.999], [-65504]], dtype=torch.float16).expand(2, BLOCK)
    assert mx.quantize(data, "mxint8").elements[:, 0].view(torch.int8).tolist() == [-128, -127]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, ::2, 1:],
        lambda x: x.flatten()[::3],
        lambda x: x.flatten()[5::1000],
        lambda x: x.flatten()[:66:2],
        lambda x: x[0, 0, 0],
        lambda x: x[0, 0, :1].expand(3, 200),
        lambda x: x[:, :0],
        lambda x: torch.complex(x, x).conj().imag,
        torch.nn.Parameter,
    ],
)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_any_view_packs_like_its_copy(view, device, monkeypatch):
    monkeypatch.setattr(tensor, "_PIECE", 50)
    data = view(torch.randn(5, 9, 13, generator=torch.Generator().manual_seed(0)).to(device))
    copy = torch.empty(data.shape, device=device).copy_(data.detach())
    packed, expected = mx.quantize(data), mx.quantize(copy)
    assert torch.equal(packed.elements, expected.elements) and torch.equal(packed.scales, expected.scales)
    assert packed.dequantize().shape == data.shape and torch.equal(data, copy)


def test_dequantize_fills_a_buffer_and_large_results_are_ordinary_tensors():
    packed = mx.quantize(torch.randn(1024, 1025, generator=torch.Generator().manual_seed(0)), "MXFP8_E4M3")
    out = torch.empty(1024, 1025, dtype=torch.bfloat16)
    assert packed.format == "mxfp8" and packed.dequantize(out=out) is out
    assert torch.equal(out, packed.dequantize().bfloat16())
    for wrong in (out[1:], out.T.contiguous().T, out.double()):
        with pytest.raises(ValueError, match=r"out must be|not 'float64'"):
            packed.dequantize(out=wrong)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.quantize(torch.ones(4), "fp4"), "the formats are mxfp4, mxfp6, "),
        (lambda: mx.quantize(torch.ones(0), scale_rule="ceil"), "the rules are floor, best"),
        (lambda: mx.quantize(torch.ones(4).double()), "not 'float64'"),
        (lambda: mx.quantize(np.ones(4, np.float32)), "dense torch.Tensor"),
        (lambda: mx.quantize(torch.ones(4).to_sparse()), "dense torch.Tensor"),
        (lambda: mx.MXTensor("mxfp4", (33,), torch.float32, torch.zeros(1, 16).byte(), torch.zeros(1).byte()), "2, 16"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
