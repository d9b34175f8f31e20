"""The `lossless` codec on one thread, beside `zstd` and memcpy: python -m benchmarks.lossless"""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from nvflare_tensor_stream.codecs import LOSSLESS, PLANES, codec_for
from nvflare_tensor_stream.codecs.base import FLOATS, Form

from .harness import main, rate, verdict
from .site import replay
from .workload import record

RECORDINGS = Path("workspace/replay")
REPEATS = 5
MOST_SHARE = {"float32": 0.58, "bfloat16": 0.25}
# float32 is encoded at this many GB/s, or else at this share of memcpy's rate.
LEAST_RATE, LEAST_OF_MEMCPY = 3.0, 0.2


class Figures(NamedTuple):
    share: float
    encode: float
    decode: float


def measure(name: str, dtype: str, new: np.ndarray, old: np.ndarray) -> Figures:
    form, out = Form(dtype, (len(new) // FLOATS[dtype],)), np.zeros_like(new)
    codec, pieces = codec_for(name, form), [slice(offset, offset + length) for offset, length in form.pieces()]
    frames = [codec.encode_exactly(new[piece], old[piece]) for piece in pieces]

    def encode() -> None:
        for piece in pieces:
            codec.encode_exactly(new[piece], old[piece])

    def decode() -> None:
        for piece, frame in zip(pieces, frames, strict=True):
            codec.decode_exactly(frame, old[piece], out[piece])

    figures = Figures(sum(map(len, frames)) / len(new), *(rate(work, len(new), REPEATS) for work in (encode, decode)))
    if not np.array_equal(out, new):
        raise RuntimeError(f"{name} changed a {dtype} value")
    return figures


def compare(weights: torch.Tensor, update: torch.Tensor) -> dict[str, tuple[Figures, float]]:
    """Prints a table, and returns the figures of `lossless` and memcpy's rate for each dtype."""
    print("\n| Type | `lossless`: share of bytes; GB/s to encode, decode | `zstd` | memcpy |\n" + "| --- " * 4 + "|")
    results = {}
    for dtype in FLOATS:
        before = weights.to(getattr(torch, dtype))
        new, old = (each.view(torch.uint8).numpy() for each in ((before.float() + update).to(before.dtype), before))
        ours, planes = (measure(name, dtype, new, old) for name in (LOSSLESS, PLANES))
        memcpy = rate(partial(np.copyto, np.empty_like(new), new), len(new), REPEATS)
        cells = (f"{each.share:.1%}; {each.encode:.1f}, {each.decode:.1f}" for each in (ours, planes))
        print("|", " | ".join((dtype, *cells, f"{memcpy:.1f}")), "|", flush=True)
        results[dtype] = ours, memcpy
    return results


def recorded() -> list[bool]:
    """Codes one site's first round of fine-tuning distilgpt2 with AdamW."""
    recording = replay.Recording(RECORDINGS / "256")
    paths = recording.initial_file, recording.update_file(replay.SITES[0], 0)
    if not all(path.exists() for path in paths):
        record(RECORDINGS)
    print("\nThe recorded update")
    results = compare(*(torch.cat([each.flatten() for _, each in sorted(load_file(path).items())]) for path in paths))
    ours, memcpy = results["float32"]
    least = round(min(LEAST_RATE, LEAST_OF_MEMCPY * memcpy), 2)
    return [
        *(verdict(f"{dtype}, share", results[dtype][0].share, at_most=most) for dtype, most in MOST_SHARE.items()),
        verdict("float32, GB/s to encode", ours.encode, at_least=least),
        verdict("float32, decoding's rate over encoding's", ours.decode / ours.encode, at_least=1),
    ]


def noise() -> list[bool]:
    torch.manual_seed(0)
    print("\nGaussian weights of 0.02 and steps of 0.001")
    compare(0.02 * torch.randn(64 << 20), 0.001 * torch.randn(64 << 20))
    return []


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(__doc__, recorded, noise))
