import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nvflare.app_opt.tracking.tb.tb_event_writer import TensorBoardEventWriter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from nvflare_tensor_stream.data import ValidationError, event_log, parse_tensorboard_as_dict, parse_tensorboard_as_list

from ..workspaces import scalar, write_events


def values(path, tag="loss"):
    return parse_tensorboard_as_dict(path, [tag])[tag]["value"].tolist()


def test_every_point_equals_tensorboards_own_reading(tmp_path):
    file = write_events(tmp_path, [scalar(tag, n / 7, n, n + 0.5) for n in range(10_500) for tag in ("loss", "loss2")])
    frame = parse_tensorboard_as_dict(str(file), ["loss"])["loss"]
    expected = EventAccumulator(str(file), {"scalars": 0}).Reload().Scalars("loss")
    assert list(frame.columns) == ["wall_time", "step", "value", "run"]
    assert list(frame.itertuples(index=False)) == [
        (point.wall_time, point.step, point.value, ".") for point in expected
    ]


def test_scalars_logged_as_tensors(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 1.5, 0)
        writer.add_scalar("loss", 2.5, 1, new_style=True)
        writer.add_scalar("loss", 0.1, 2, new_style=True, double_precision=True)
        writer.add_text("loss", "not a number")
    assert values(tmp_path) == [1.5, 2.5, 0.1]


def test_sites_become_runs_and_the_list_keeps_the_order_asked(tmp_path):
    for number in (1, 2):
        writer = TensorBoardEventWriter(str(tmp_path / f"site-{number}"))
        writer.add_scalar("a", number, 0)
        writer.add_scalar("b", -number, 0)
        writer.close()
    b, a, again = parse_tensorboard_as_list(tmp_path, iter(["b", "a", "b"]))
    assert dict(zip(a["run"], a["value"], strict=True)) == {"site-1": 1, "site-2": 2}
    assert b["value"].tolist() == again["value"].tolist() == [-1, -2]
    assert list(parse_tensorboard_as_dict(tmp_path, iter("ba"))) == ["b", "a"]


def test_errors_say_what_is_there(tmp_path):
    with pytest.raises(ValidationError, match="no TensorBoard event files"):
        values(tmp_path)
    with pytest.raises(ValidationError, match="does not exist"):
        values(tmp_path / "missing")
    with pytest.raises(ValidationError, match="not a TensorBoard event file"):
        values(__file__)
    write_events(tmp_path, [scalar("val_loss", 1), scalar("accuracy", 1)])
    with pytest.raises(ValidationError, match="no scalar 'loss'; its scalars are 'accuracy', 'val_loss'"):
        values(tmp_path)


def test_a_log_cut_at_any_byte_gives_its_whole_records(tmp_path):
    first = write_events(tmp_path, [scalar("loss", 1)]).stat().st_size
    file = write_events(tmp_path, [scalar("loss", 1), scalar("loss", 2)])
    content = file.read_bytes()
    for cut in range(first, len(content)):
        file.write_bytes(content[:cut])
        assert values(file) == [1]


@pytest.mark.parametrize(("offset", "kept"), [(-5, [1, 3]), (5, [1])], ids=["value", "length"])
def test_damage_is_reported_and_never_read_as_a_number(tmp_path, offset, kept):
    events = [scalar("loss", value) for value in (1, 2, 3)]
    place = write_events(tmp_path, events[: 2 if offset < 0 else 1]).stat().st_size + offset
    file = write_events(tmp_path, events)
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        assert values(file) == kept


TAGS = st.sampled_from(["a", "aa", "a.*", "é", "long" * 40, "x" * 700])


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(TAGS, max_size=30), st.sets(TAGS, min_size=1), st.integers(1, 400))
def test_the_block_size_changes_nothing(tmp_path_factory, written, wanted, block_bytes):
    file = write_events(tmp_path_factory.getbasetemp() / "blocks", [scalar(tag, n) for n, tag in enumerate(written)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_log, "BLOCK_BYTES", block_bytes)
        read = [(tag, value) for tag, _, _, value in event_log.read_scalars(file, wanted)]
    assert read == [(tag, n) for n, tag in enumerate(written) if tag in wanted]


def test_other_tags_are_not_held(tmp_path):
    file = write_events(tmp_path, [scalar("x" * 100_000, 0), scalar("loss", 1)])
    file.write_bytes(file.read_bytes() * 600)
    assert values(file) == [1] * 600
    tracemalloc.start()
    try:
        values(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * event_log.BLOCK_BYTES < file.stat().st_size / 4
