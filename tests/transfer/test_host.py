"""Each call runs once and in order."""

import pytest

from nvflare_tensor_stream.errors import PeerError, Retry, StorageError, TaskOver
from nvflare_tensor_stream.options import MAX_WINDOW
from nvflare_tensor_stream.transfer.link.host import Host
from nvflare_tensor_stream.wire.calls import Chunk, Pending, Poll, Pull, Request


@pytest.fixture
def ran():
    return []


@pytest.fixture
def host(ran):
    def run(call):
        ran.append(call.room)
        if call.wants:
            raise StorageError("the disk is full")
        return Chunk(False, [call.room])

    host = Host(run, timeout=0.8)
    yield host
    host.close()


def ask(host, number, oldest=0, wants=()):
    """Polls for as long as the host says that it is working."""
    request = Request("token", 0, number, oldest)
    reply = host.answer(request, Pull(list(wants), number))
    while reply == Pending(working=True):
        reply = host.answer(request, Poll())
    return reply


def test_a_call_that_overtook_another_waits_for_it_and_a_repeat_gets_the_same_reply(host, ran):
    assert ask(host, 1) == Pending(working=False)
    assert ran == []
    assert [ask(host, number).data for number in (0, 1, 0, 1)] == [[0], [1], [0], [1]]
    assert ran == [0, 1]


def test_a_late_copy_of_a_call_whose_reply_the_client_has_does_not_run_again(host, ran):
    ask(host, 0)
    ask(host, 1, oldest=1)
    with pytest.raises(Retry):
        ask(host, 0)
    assert ran == [0, 1]


@pytest.mark.parametrize(("number", "oldest"), [(MAX_WINDOW, 0), (1, 1), (0, -1)])
def test_a_call_outside_the_window_is_refused(host, number, oldest):
    with pytest.raises(PeerError, match="outside the window"):
        ask(host, number, oldest)


def test_nothing_runs_after_a_failure(host, ran):
    for number in (0, 1):
        with pytest.raises(StorageError, match="the disk is full"):
            ask(host, number, wants=[] if number else [1])
    assert ran == [0]


def test_nothing_runs_after_the_task_is_over(host, ran):
    host.close()
    with pytest.raises(TaskOver):
        ask(host, 0)
    assert ran == []
