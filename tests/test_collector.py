"""Pausing Python's collector leaves it as it was found."""

import gc

import pytest

from nvflare_tensor_stream import collector


def test_it_runs_again_after_the_last_of_overlapping_pauses_even_if_one_fails():
    first = collector.paused()
    first.__enter__()

    def second():
        with collector.paused():
            first.__exit__(None, None, None)
            assert not gc.isenabled()
            raise KeyError

    with pytest.raises(KeyError):
        second()
    assert gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with collector.paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
