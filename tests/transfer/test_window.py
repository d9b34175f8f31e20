"""The window, on links that are worked out and not waited for."""

import pytest

from nvflare_tensor_stream.transfer.link.window import MOST_BYTES, Window

MBIT, CHUNK = 125_000, 2 << 20


def use(window, rate, round_trip, flights=12):
    """Returns the seconds that the last window took to deliver."""
    window.note_round_trip(round_trip)
    for _ in range(flights):
        seconds = max(round_trip, window.nbytes / rate)
        window.note_delivery(window.nbytes, seconds, late=seconds > 4)
    return seconds


@pytest.mark.parametrize("rate", [2 * MBIT, 100 * MBIT, 1000 * MBIT])
@pytest.mark.parametrize("round_trip", [0.001, 0.03, 0.15])
def test_it_fills_the_link_without_a_long_queue(rate, round_trip):
    window = Window(CHUNK)
    seconds = use(window, rate, round_trip)
    assert window.nbytes >= rate * round_trip
    assert seconds < 0.5


def test_it_stays_within_its_memory_bound():
    window = Window(CHUNK)
    use(window, 100_000 * MBIT, 0.3)
    assert window.nbytes == MOST_BYTES


def test_it_follows_a_link_that_slows_down():
    window = Window(CHUNK)
    use(window, 1000 * MBIT, 0.03)
    assert use(window, 5 * MBIT, 0.03, flights=2) < 0.5


def test_a_loss_halves_it():
    window = Window(CHUNK)
    use(window, 100 * MBIT, 0.03)
    before = window.nbytes
    window.note_loss()
    assert window.nbytes == before // 2


@pytest.mark.parametrize("round_trip", [0.0001, 0.15])
def test_a_limit_on_the_slack_keeps_the_chunks_large_and_a_long_link_full(round_trip):
    limited, free = Window(CHUNK), Window(CHUNK)
    limited.most_slack_bytes = CHUNK
    for window in limited, free:
        use(window, 1000 * MBIT, round_trip)
    filling = 2 * 1000 * MBIT * round_trip
    assert limited.beside(free) == limited.nbytes == pytest.approx(filling + CHUNK, rel=0.01)
    assert free.beside(limited) == min(free.nbytes + limited.nbytes, MOST_BYTES)
    assert limited.chunk_bytes == CHUNK
