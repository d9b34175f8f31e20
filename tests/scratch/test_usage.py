"""The peak of a site's disk, and what keeps it low."""

import os

import torch

from nvflare_tensor_stream.options import MAX_CHUNK_BYTES
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.scratch.usage import DiskUse

from ..ends import Federation, moved

MIB = 1 << 20


def test_the_peak_spans_folders_outlasts_files_and_counts_a_link_once(tmp_path):
    usage = DiskUse()
    first, second = (Folder(tmp_path / name, usage=usage) for name in "ab")
    files = [first.create(3 * MIB), second.create(2 * MIB)]
    os.link(files[0].path, second.path / "saved")
    files.append(first.create(MIB))
    files.clear()
    assert os.listdir(first.path) == []
    assert 6 * MIB <= usage.peak_bytes() < 6.1 * MIB


def test_a_chunk_that_replaces_many_tensors_keeps_few_of_the_old_ones(tmp_path):
    federation = Federation(tmp_path, codec="compact", chunk_bytes=MAX_CHUNK_BYTES, threads=1)
    generator = torch.Generator().manual_seed(0)
    model = {f"w{index}": torch.randn(512, 512, generator=generator) for index in range(12)}
    for round in range(2):
        federation.fetch("a", moved(model, round, 0.001), audience="a", round=round)
    assert 13 * MIB <= federation.meters[-1].site_disk_bytes < 13.1 * MIB
