"""The executor that overlaps the local runner's stages."""

import threading

import pytest

from trackbus.runners.pipelining import PipelinedExecutor


def submit_items(steps, max_pending_count, item_count):
    with PipelinedExecutor(steps, max_pending_count) as executor:
        for item in range(item_count):
            executor.submit_item(item)


def test_pipelined_executor_runs_its_steps_on_consecutive_items_at_once():
    barrier = threading.Barrier(3, timeout=30)

    def create_step(item_at_barrier):
        return lambda item: item == item_at_barrier and barrier.wait()

    completed = []
    submit_items([create_step(2), create_step(1), create_step(0), completed.append], 2, item_count=5)
    assert completed == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("max_pending_count", [0, 1, 2])
def test_pipelined_executor_bounds_the_pending_items(max_pending_count):
    completed = []
    pending_counts = []
    submit_items([lambda item: pending_counts.append(item - len(completed)), completed.append], max_pending_count, 200)
    assert max(pending_counts) <= max_pending_count and completed == list(range(200))


@pytest.mark.parametrize("failing_item", [3, 5])
@pytest.mark.parametrize("failing_step_index", [0, 1])
def test_pipelined_executor_after_an_error_completes_only_the_earlier_items(failing_step_index, failing_item):
    def check_item(item):
        if item == failing_item:
            raise OSError("disk full")

    completed = []
    steps = [lambda _: None, lambda _: None, completed.append]
    steps[failing_step_index] = check_item
    with pytest.raises(OSError, match="disk full"):
        submit_items(steps, 2, item_count=6)
    assert completed == list(range(failing_item))
