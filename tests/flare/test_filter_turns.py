import itertools
import threading

import pytest

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.flare.streaming.filter_turns import FilterTurns
from nvflare_tensor_stream.transfer.server.sources import digests_of

from ..ends import Federation, assert_same, dxo, random_model


@pytest.mark.parametrize("how", ["ended", "its task is cancelled"])
def test_the_next_site_waits_until_the_turn_before_is_over(how):
    turns, asked, cancelled, taken = FilterTurns(lambda: 0), threading.Event(), threading.Event(), threading.Event()
    first = turns.take(lambda: asked.set() or cancelled.is_set())
    threading.Thread(target=lambda: (turns.take(bool), taken.set()), daemon=True).start()
    assert asked.wait(20)
    assert not taken.wait(0.1)
    cancelled.set() if how != "ended" else setattr(first, "ended", True)
    assert taken.wait(20)
    assert not first.shared


def test_a_turn_that_goes_on_for_long_is_shared():
    turns = FilterTurns(itertools.count(step=4).__next__)
    first, second = turns.take(bool), turns.take(bool)
    first.ended = second.ended = True
    assert (first.shared, second.shared, turns.take(bool).shared) == (True, True, False)


def test_a_shared_turn_is_refused_only_if_a_filter_wrote_in_place(tmp_path):
    federation, model = Federation(tmp_path), random_model()
    how = {"unfiltered": digests_of(split(dxo(model))[1], 1), "shared_turn": lambda: True}
    assert_same(federation.fetch("a", model, **how).model, model)
    model["w1"].add_(1)
    with pytest.raises(TensorStreamError, match="a filter wrote to 'w1' in place while"):
        federation.fetch("b", model, **how)
