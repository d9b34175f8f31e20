"""The MX kernels on one thread, beside memcpy and torchao: python -m benchmarks.mx_kernels"""

import argparse
from functools import partial

import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from nvflare_tensor_stream import mx
from nvflare_tensor_stream.codecs import codec_for
from nvflare_tensor_stream.codecs.base import Form, Memory
from nvflare_tensor_stream.codecs.differences import restore
from nvflare_tensor_stream.mx.formats import BLOCK, DTYPES, FORMATS
from nvflare_tensor_stream.system.workers import Workers
from nvflare_tensor_stream.transfer.encoding import Encoding

from .harness import rate

# torchao is tried on slices of each of these many values, and its best is reported.
TORCHAO_SLICES = (1 << 16, 1 << 18, 1 << 20)


def torchao_rates(data: torch.Tensor, out: torch.Tensor, size: int, repeats: int) -> tuple[float, float]:
    element = torch.float4_e2m1fn_x2

    def encode() -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [to_mx(part, element, BLOCK) for part in data.split(size)]

    def decode() -> None:
        for (scales, elements), part in zip(packed, out.split(size), strict=True):
            part.copy_(to_dtype(elements, scales, element, BLOCK, data.dtype))

    packed = encode()
    return rate(encode, data.nbytes, repeats), rate(decode, data.nbytes, repeats)


def difference_rates(format: str, dtype: str, new: np.ndarray, base: np.ndarray, repeats: int) -> tuple[float, float]:
    """As a client encodes its result and applies a step. zstd is included, and files are not."""
    form = Form(dtype, (len(new) // DTYPES[dtype].itemsize,))
    out = np.empty_like(base)
    codec, frames = codec_for(format, form), []

    def encode() -> None:
        frames[:] = Encoding(codec, Memory(new), Memory(base)).frames(Workers(1))

    def apply() -> None:
        for (offset, length), frame in zip(form.pieces(), frames, strict=True):
            restore(codec, offset, frame, base[offset : offset + length], out[offset : offset + length])

    return rate(encode, new.nbytes, repeats), rate(apply, new.nbytes, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mi-values", type=int, default=64, help="the tensor's size, in units of 2**20 values")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    data = torch.randn(args.mi_values << 20).to(getattr(torch, args.dtype))
    trained, out = data + 0.01 * torch.randn_like(data), torch.zeros_like(data)
    data_bytes, trained_bytes, out_bytes = (tensor.view(torch.uint8).numpy() for tensor in (data, trained, out))
    measure = partial(rate, nbytes=data.nbytes, repeats=args.repeats)
    print(f"{args.mi_values} Mi {args.dtype} values, one thread, GB/s of unpacked data\n")
    print(
        "| Format | Encode | Encode, `best` | Decode | Encode difference | Apply difference | Error | Error, `best` |"
    )
    print("| --- " * 8 + "|")

    rates = {}
    for format in FORMATS:
        rates[format] = (
            measure(partial(mx.quantize, data, format)),
            measure(partial(mx.quantize, data, format, scale_rule="best")),
            measure(partial(mx.quantize(data, format).dequantize, out=out)),
            *difference_rates(format, args.dtype, trained_bytes, data_bytes, args.repeats),
        )
        sample = data[: 1 << 20]
        restored = (
            mx.quantize(sample, format, scale_rule=rule).dequantize(torch.float32) for rule in ("floor", "best")
        )
        errors = (f"{(values - sample).norm() / sample.float().norm():.2%}" for values in restored)
        print("|", " | ".join((f"`{format}`", *(f"{value:.1f}" for value in rates[format]), *errors)), "|")

    memcpy = measure(partial(np.copyto, out_bytes, data_bytes))
    print(f"\nmemcpy: {memcpy:.1f}. MXFP4 decodes at {rates['mxfp4'][2] / memcpy:.2f} of that.")
    slowest = max(ours / theirs for row in rates.values() for ours, theirs in zip(rates["mxfp4"], row, strict=True))
    print(f"In every column, the other formats are within {slowest:.2f}x of MXFP4.")
    if args.dtype != "float16":  # which torchao does not take
        part = slice(8 << 20)  # its rate depends on the slice, and it is slow
        trials = [torchao_rates(data[part], out[part], size, args.repeats) for size in TORCHAO_SLICES]
        encode, decode = map(max, zip(*trials, strict=True))
        print(f"torchao MXFP4: encode {encode:.2f}, decode {decode:.2f}.", end=" ")
        print(f"Ours is {rates['mxfp4'][0] / encode:.0f}x and {rates['mxfp4'][2] / decode:.0f}x that.")


if __name__ == "__main__":
    main()
