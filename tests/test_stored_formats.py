"""Files that released versions wrote. They are never made again: a new format gets a new file beside them."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from nvflare_tensor_stream import journal, mx
from nvflare_tensor_stream.aggregation.checkpoints import read_checkpoint
from nvflare_tensor_stream.aggregation.mapped import MappedWeights

from .ends import assert_same

FIXTURES = Path(__file__).parent / "fixtures"


def test_checkpoint_1(tmp_path):
    got = MappedWeights.of(read_checkpoint(FIXTURES / "checkpoint-1.safetensors", tmp_path / "scratch", as_numpy=False))
    weight = torch.arange(12.0).reshape(3, 4)
    saved = {"weight": weight, "tied": weight, "half": torch.tensor([0.5, -2]).bfloat16(), "count": torch.tensor(7)}
    assert_same(dict(sorted(got.items())), dict(sorted(saved.items())))


def test_journal_1():
    assert list(map(journal.parse_record, (FIXTURES / "journal-1.jsonl").read_text().splitlines())) == [
        journal.Started(1.0, "mxfp4"),
        journal.Progress(2.0, "site-1", "down", 400, 1000, 5.0),
        journal.Transfer(3.0, "site-1", "train", 0, "up", 1000, 140, 16, 0.5, 2, 0.11, 3000, 4000),
        journal.Metrics(4.0, "site-1", "train", 0, {"accuracy": 0.75}),
        journal.Failure(5.0, "site-2", "validate", None, "the disk is full", False),
        journal.Ended(6.0, "finished"),
    ]


def test_mx_params_1():
    got = mx.from_params(load_file(FIXTURES / "mx-params-1.safetensors"))
    values = torch.tensor([0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 4.0, 6.0]).repeat(5, 1)  # each format holds these exactly
    assert_same(got.pop("plain"), torch.ones(2))
    assert sorted(got) == ["mxfp4", "mxfp6", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8"]
    for format, tensor in got.items():
        assert tensor.format == format
        assert_same(tensor.dequantize(), values)
