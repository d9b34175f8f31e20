"""A payload with every kind of tensor and container that has to arrive unchanged."""

from collections import OrderedDict

import numpy as np
import torch

NO_TENSORS = {"text": "only", "numbers": [1, 2.5]}


def awkward_payload():
    generator = torch.Generator().manual_seed(0)
    big = torch.randn(130, 70, 3, generator=generator)
    array = np.random.default_rng(0).normal(size=(90, 60))
    waves = torch.randn(3000, dtype=torch.complex64, generator=generator)
    nans = torch.tensor([0x7FC00001, 0x7F800001, -1, -(2**31)] * 900, dtype=torch.int32).view(torch.float32)
    return {
        "tied": [big, big, big.view(130, 70, 3)],
        "views": (
            big.permute(2, 0, 1),
            big[10:90],
            big[50:],
            big[::2, 1::3],
            big[0, 0, :1].expand(500, 9),
            big[3:4, 5, 1],
        ),
        "parameter": torch.nn.Parameter(big * 2),
        "complex": [waves.conj(), waves.conj().imag, waves.to(torch.complex128)[::2]],
        "small": [torch.tensor(3.5), torch.empty(0, 4), np.array(7), np.empty((2, 0)), np.float16(2), np.bool_(True)],
        "dtypes": OrderedDict(
            (str(dtype), (big * 9).to(dtype).transpose(0, 1))
            for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64)
        ),
        "nan": [nans, nans[::2], torch.zeros(5000), -torch.zeros(5000)],
        "numpy": [
            np.asfortranarray(array),
            array[::-1, ::-2],
            array.astype(">f4"),
            array > 0,
            np.broadcast_to(1.0, 999),
        ],
        "unusual": [
            np.array(["tensor", "stream"] * 999)[::-1],
            np.arange(999).astype("datetime64[s]"),
            np.ones(999, [("a", "<i2"), ("b", ">f8", (2,))]),
        ],
        "optimizer": {
            "state": {0: {"step": torch.tensor(4)}, "0": {"step": torch.tensor(5)}},
            "groups": [{"betas": (0.9, 1)}],
        },
        "keys": {(1, "a"): array, 2.5: None, None: b"bytes", True: "text"},
        "empty": [{}, [], (), {"inner": {}}],
    }
