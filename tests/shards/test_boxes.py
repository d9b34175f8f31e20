"""The pieces in which a shard is moved."""

import math
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvflare_tensor_stream.models import boxes
from nvflare_tensor_stream.models.boxes import Box

AXES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(0, 2)), max_size=4)


@settings(derandomize=True, max_examples=300)
@given(AXES, st.integers(1, 30))
def test_pieces_are_small_cover_their_box_once_and_know_where_they_lie(axes, most):
    box, shape = Box(tuple(a for a, _, _ in axes), tuple(n for _, n, _ in axes)), tuple(map(sum, axes))
    whole, seen = torch.arange(math.prod(shape)).view(shape), torch.zeros(box.shape)
    with mock.patch.object(boxes, "MOST_PIECE_VALUES", most):
        pieces = list(box.pieces())
    for piece in pieces:
        values = whole[piece.within()].flatten().tolist()
        is_run = values == list(range(values[0], values[0] + len(values)))
        assert len(values) <= most and piece.run_in(shape) == (values[0] if is_run else None)
        assert torch.equal(whole[box.within()][piece.within(box)], whole[piece.within()])
        seen[piece.within(box)] += 1
    assert (seen == 1).all()
