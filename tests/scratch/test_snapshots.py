import gc

import pytest

from nvflare_tensor_stream.scratch.snapshots import MappedFile, files_under, snapshots


@pytest.mark.parametrize("find", [files_under, lambda arrays: {each.file for each in snapshots(arrays)}])
def test_a_view_is_found_while_others_are_being_collected(tmp_path, find):
    (tmp_path / "file").write_bytes(bytes(100))
    file, usual = MappedFile(tmp_path / "file"), gc.get_threshold()
    view = file.view()
    try:
        for allocations in range(1, 60):  # so the collector runs at each point of the search in turn
            gc.collect(0)
            gc.disable()
            cycle = [file.view()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + allocations, 1000, 1000)
            gc.enable()
            assert find([view]) == {file}
    finally:
        gc.set_threshold(*usual)
