"""Python's collector is left as it was found."""

import gc

import pytest

from nvflare_tensor_stream.system import collector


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


def test_its_threshold_rises_with_the_tensors_until_it_is_restored():
    collector.restore()
    usual = gc.get_threshold()
    for tensors in (1000, 5000, 10):
        collector.allow_for(tensors)
    assert gc.get_threshold()[0] > 5000
    collector.restore()
    assert gc.get_threshold() == usual
