"""The speed of `compact` on one thread: python -m benchmarks.compact_kernels"""

import sys
from functools import partial

import numpy as np

from nvflare_tensor_stream.codecs import COMPACT, DEFAULT_BITS, codec_for, encoder_for
from nvflare_tensor_stream.codecs.base import PIECE_VALUES, Form, Memory, spans
from nvflare_tensor_stream.codecs.differences import Encoding, Feedback, residual_size, restore

from .harness import rate, verdict

FORM, MATRICES, REPEATS = Form("float32", (768, 3072)), 12, 7


def update(rng: np.random.Generator, directions: int) -> np.ndarray:
    weights = rng.standard_normal((FORM.shape[0], directions)) / np.arange(1, directions + 1) ** 0.7
    shared = np.einsum("ik,kj->ij", weights, rng.standard_normal((directions, FORM.shape[1])))
    return (1e-4 * (shared + rng.standard_normal(FORM.shape))).astype(np.float32).ravel()


def codec_rates(updates: list[np.ndarray]) -> tuple[float, float]:
    """From float32 differences to frames, and back."""
    pieces, out, coded = list(spans(FORM.count, PIECE_VALUES)), [np.ones_like(each) for each in updates], {}
    decoded = np.empty(PIECE_VALUES, np.float32)

    def encode() -> None:
        for index, values in enumerate(updates):
            codec = encoder_for(COMPACT, FORM, DEFAULT_BITS)
            codec.prepare(lambda first, count, values=values: values[first : first + count].copy())
            coded[index] = codec.preamble, [codec.encode(at, values[at : at + n], decoded[:n]) for at, n in pieces]

    def decode() -> None:
        for (preamble, frames), values in zip(coded.values(), out, strict=True):
            codec = codec_for(COMPACT, FORM, preamble)
            for (at, n), frame in zip(pieces, frames, strict=True):
                codec.decode(at, frame, values[at : at + n])

    return rate(encode, MATRICES * FORM.nbytes, REPEATS), rate(decode, MATRICES * FORM.nbytes, REPEATS)


def stream_rates(updates: list[np.ndarray], bases: list[np.ndarray]) -> tuple[float, float]:
    """As a client encodes its result, with stepping ahead and a residual, and applies a step. Files are left out."""
    trained = [(base.view(np.float32) + step).view(np.uint8) for base, step in zip(bases, updates, strict=True)]
    residuals = [[Memory(np.zeros(residual_size(FORM), np.uint8)) for _ in range(2)] for _ in bases]
    out, coded = [np.ones_like(each) for each in bases], {}

    def encode() -> None:
        for index, (new, base, (old, left)) in enumerate(zip(trained, bases, residuals, strict=True)):
            codec = encoder_for(COMPACT, FORM, DEFAULT_BITS)
            frames = list(Encoding(codec, Memory(new), Memory(base), Feedback(old, left, ahead=old)).frames())
            coded[index] = codec.preamble, frames

    def apply() -> None:
        for (preamble, frames), base, new in zip(coded.values(), bases, out, strict=True):
            codec = codec_for(COMPACT, FORM, preamble)
            for (at, n), frame in zip(FORM.pieces(), frames, strict=True):
                restore(codec, at, frame, base[at : at + n], new[at : at + n])

    return rate(encode, MATRICES * FORM.nbytes, REPEATS), rate(apply, MATRICES * FORM.nbytes, REPEATS)


def main() -> int:
    rng, verdicts = np.random.default_rng(0), []
    bases = 0.02 * rng.standard_normal((MATRICES, FORM.count), np.float32)
    memcpy = rate(partial(np.copyto, np.ones_like(bases), bases), bases.nbytes, REPEATS)
    print(f"{MATRICES} matrices of {FORM.shape} in float32, in GB/s. memcpy: {memcpy:.1f}")
    for name, directions in (("noise", 0), ("with the largest rank", 40)):
        updates = [update(rng, directions) for _ in bases]
        encode, decode = codec_rates(updates)
        verdicts.append(verdict(f"{name}, encode", encode, at_least=round(min(1, 0.08 * memcpy), 2)))
        verdicts.append(verdict(f"{name}, decode", decode, at_least=round(min(2.5, 0.2 * memcpy), 2)))
        whole = stream_rates(updates, list(bases.view(np.uint8)))
        print(f"{name}, a client's whole pass: encode {whole[0]:.2f}, apply {whole[1]:.2f}")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
