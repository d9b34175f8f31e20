import threading

import pytest

from nvflare_tensor_stream.flare.components.filter_turns import FilterTurns


@pytest.mark.parametrize("how", ["ended", "its task is cancelled"])
def test_the_next_site_waits_until_the_turn_before_is_over(how):
    turns, asked, cancelled, taken = FilterTurns(), threading.Event(), threading.Event(), threading.Event()
    end = turns.take(lambda: asked.set() or cancelled.is_set())
    threading.Thread(target=lambda: (turns.take(bool), taken.set()), daemon=True).start()
    assert asked.wait(20)
    assert not taken.wait(0.1)
    end() if how == "ended" else cancelled.set()
    assert taken.wait(20)
