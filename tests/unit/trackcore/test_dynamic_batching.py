"""Merging concurrent calls into batches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.processes import wait_until
from trackcore.models.dynamic_batching import DynamicBatcher


def test_dynamic_batcher_merges_waiting_calls_and_returns_each_its_rows():
    batch_sizes = []
    may_return = threading.Event()

    def add_and_multiply(left, right):
        batch_sizes.append(len(left))
        may_return.wait(30)
        return left + right, left * right

    batcher = DynamicBatcher(add_and_multiply, max_batch_size=5)
    inputs = [np.array([index, -index]) for index in range(6)]
    with ThreadPoolExecutor(len(inputs)) as executor:
        futures = [executor.submit(batcher, inputs[0], inputs[0] + 1)]
        wait_until(lambda: batch_sizes)
        futures += [executor.submit(batcher, rows, rows + 1) for rows in inputs[1:]]
        wait_until(lambda: len(batcher._requests) == 5)
        may_return.set()
    assert batch_sizes == [2, 4, 4, 2]
    for rows, future in zip(inputs, futures, strict=True):
        assert np.array_equal(future.result(), [2 * rows + 1, rows * (rows + 1)])


def test_dynamic_batcher_after_an_error_serves_the_next_call():
    batcher = DynamicBatcher(lambda matrices: [np.linalg.inv(matrices)], max_batch_size=4)
    with pytest.raises(np.linalg.LinAlgError):
        batcher(np.zeros((1, 2, 2)))
    assert np.array_equal(batcher(np.eye(2)[None] * 2)[0], np.eye(2)[None] / 2)
