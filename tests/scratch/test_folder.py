"""The working folder."""

import os

from nvflare_tensor_stream.scratch.folder import Folder


def test_a_sweep_spares_a_temporary_file_that_another_thread_is_still_making(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "work")
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: folder.sweep(()))
    assert folder.create(100).path.exists()
