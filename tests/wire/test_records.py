"""The stream of records, and its states."""

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvflare_tensor_stream.codecs.base import Form
from nvflare_tensor_stream.errors import PeerError
from nvflare_tensor_stream.wire.records import Cutter, Entry, Joiner, Kind, Method, Plan, Reason
from nvflare_tensor_stream.wire.states import Move, Position, Stage, after

ENTRY = Entry(
    3, Form("bfloat16", (4, 5)), Plan(Method.FRAMES, Reason.CODED, "mxfp4", b"base", 2), b"preamble", keep=True
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(Kind), st.binary(max_size=60)), max_size=12),
    st.lists(st.integers(1, 80), min_size=1, max_size=5),
)
def test_records_come_back_whole_however_they_are_cut(records, rooms):
    cutter, joiner, stream, joined = Cutter(), Joiner(), iter(records), []
    for turn in range(2000):
        room = rooms[turn % len(rooms)]
        parts, drained = cutter.cut(stream, room)
        chunk = b"".join(parts)
        assert len(chunk) <= room
        assert chunk or drained
        joined += [(kind, bytes(content)) for kind, content in joiner.records(chunk)]
        if drained:
            break
    assert joined == records
    assert joiner.between_records


@pytest.mark.parametrize("head", [b"\x03\0\0\0\0", b"\x01\xff\xff\xff\x7f"])
def test_a_record_of_an_unknown_kind_or_a_huge_length_is_refused_at_its_head(head):
    with pytest.raises(PeerError, match="unknown kind, or too long"):
        list(Joiner().records(head))


def test_an_entry_comes_back_as_it_was():
    assert Entry.parse(ENTRY.pack()) == ENTRY


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (0, -1),
        (1, "float128"),
        (1, "bytes4"),
        (2, [-1]),
        (2, [1] * 33),
        (3, [9, 0, "mxfp4", b"", 2]),
        (3, [0, 99, "mxfp4", b"", 2]),
        (3, [0, 0, "gzip", b"", 2]),
        (3, [0, 0, "mxfp4", "text", 2]),
        (3, [0, 0, "mxfp4", b"", -2]),
        (7, [["mxfp4", b""]] * 32),
    ],
)
def test_an_impossible_entry_is_refused(field, value):
    row = msgpack.unpackb(ENTRY.pack())
    row[field] = value
    with pytest.raises(PeerError):
        Entry.parse(msgpack.packb(row))


@pytest.mark.parametrize(
    ("state", "move", "message"),
    [
        (Stage.DOWNLOADING, Move.PUSH, "a push came during the download"),
        (Stage.UPLOADED, Move.PUSH, "a push came after the upload"),
        (Stage.DOWNLOADED, Move.FINISH_UP, "the end of the upload came after the download"),
        (Position.BETWEEN, Move.FRAME, "a frame came between tensors"),
        (Position.INSIDE, Move.END, "the end of the stream came inside a tensor"),
    ],
)
def test_a_move_out_of_turn_is_named(state, move, message):
    with pytest.raises(PeerError, match=message):
        after(state, move)
