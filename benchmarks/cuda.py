"""Models that are trained on a GPU: python -m benchmarks.cuda [PART ...]"""

import sys
from collections.abc import Callable
from functools import partial

import torch

from nvflare_tensor_stream import mx
from nvflare_tensor_stream.tensors.devices import Staging
from nvflare_tensor_stream.tensors.spec import TensorBytes

from .harness import main, rate, verdict
from .rounds import compare
from .workload import Case

VALUES = 64 << 20
REPEATS = 9


def _rate(work: Callable[[], object], data: torch.Tensor) -> float:
    return rate(lambda: (work(), torch.cuda.synchronize()), data.nbytes, REPEATS)


def _spare_mib(work: Callable[[], object]) -> float:
    """The most GPU memory that the work takes beside what it returns."""
    torch.cuda.reset_peak_memory_stats()
    _result = work()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20


def packing() -> list[bool]:
    """MXFP4 on the GPU, beside torchao in eager mode."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    data, element = torch.randn(VALUES, device="cuda"), torch.float4_e2m1fn_x2
    packed, (scales, elements) = mx.quantize(data), to_mx(data, element, 32)
    steps = {
        "encode": partial(mx.quantize, data),
        "encode, best": partial(mx.quantize, data, scale_rule="best"),
        "decode": packed.dequantize,
        "torchao's encode": partial(to_mx, data, element, 32),
        "torchao's decode": partial(to_dtype, elements, scales, element, 32, data.dtype),
    }
    for name, work in steps.items():
        print(f"{name}: {_rate(work, data):.1f} GB/s, with {_spare_mib(work):.0f} MiB to work in", flush=True)
    return []


def copying() -> list[bool]:
    """A result's way to the host, beside torch's own."""
    data = torch.randn(VALUES, device="cuda")
    ours, theirs = _rate(lambda: TensorBytes("w", data, Staging()).read(0, 1), data), _rate(data.cpu, data)
    print(f"to the host: {ours:.1f} GB/s, and {theirs:.1f} by Tensor.cpu")
    return [verdict("times as fast as Tensor.cpu", ours / theirs, at_least=1)]


def rounds() -> list[bool]:
    """The reference workload on loopback, with trainers that return their models on the GPU."""
    cases = [Case(variant, rounds=3, device="cuda") for variant in ("plain", "tuned", "raw")]
    plain, tuned, raw, _ = compare(*cases, Case("mxfp4", rounds=3, device="cuda", disk=True))
    peer = min(plain.seconds, tuned.seconds)
    return [verdict("raw, times as fast as the faster of plain and tuned", peer / raw.seconds, at_least=2)]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    sys.exit(main(__doc__, packing, copying, rounds))
