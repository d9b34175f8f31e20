"""Two requests for one task, and replies from another transfer."""

from dataclasses import replace

import pytest

from nvflare_tensor_stream.errors import TaskOver

from ..ends import Federation, assert_same, dxo, moved, random_model


def twice(federation, times=2):
    """As NVFlare sends a task again, under the same id."""
    tasks = []
    for _ in range(times):
        federation.tasks = 0
        tasks.append(federation.assign("a", dxo(random_model())))
    return tasks


def finish(task):
    assert_same(task.download(), dxo(random_model()))
    assert_same(task.submit(random_model(1)), random_model(1))


@pytest.mark.parametrize("taken", [0, 1])
def test_either_of_two_tickets_serves_and_the_other_then_does_not(tmp_path, taken):
    tasks = twice(Federation(tmp_path))
    finish(tasks.pop(taken))
    with pytest.raises(TaskOver):
        tasks[0].download()


def test_more_requests_do_not_cancel_a_live_transfer_or_pile_up(tmp_path):
    federation = Federation(tmp_path)
    (live,) = twice(federation, 1)
    live.download()
    later = twice(federation, 9)
    with pytest.raises(TaskOver):
        later[0].download()
    assert_same(live.submit(random_model(1)), random_model(1))


def test_a_restarted_site_takes_over_from_its_dead_process(tmp_path):
    dead, restarted = twice(Federation(tmp_path))
    dead.download()
    restarted.download()
    with pytest.raises(TaskOver):
        dead.submit(random_model(2))
    assert_same(restarted.submit(random_model(1)), random_model(1))


def test_the_replies_of_the_last_transfer_are_never_taken_for_this_ones(tmp_path):
    federation, replies = Federation(tmp_path), []
    federation.options = replace(federation.options, window=1)
    federation.faults = lambda deliver, request: replies.append(deliver(request)) or replies[-1]
    task = federation.fetch("a", random_model(size=100))
    federation.faults = lambda deliver, request: replies.pop(0) if replies else deliver(request)
    assert_same(task.submit(moved(task.model, 1)), moved(task.model, 1))
    assert not replies
