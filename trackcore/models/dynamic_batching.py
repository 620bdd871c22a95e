"""Merging the calls of several threads into one batch, so that the crops of several cameras share a network run."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array


class _Request(NamedTuple):
    inputs: tuple[Array, ...]
    result: Future[list[Array]]

    @property
    def row_count(self) -> int:
        return len(self.inputs[0])


class DynamicBatcher:
    """Calls that arrive while the function runs form the next batch. No call waits for a batch to fill."""

    def __init__(self, function: Callable[..., Sequence[Array]], max_batch_size: int) -> None:
        """`function` maps arrays of up to `max_batch_size` rows to arrays with at least as many rows.

        A row's result must depend on neither the other rows nor their number, because batches depend on timing.
        """
        self._function = function
        self._max_batch_size = max_batch_size
        self._requests: deque[_Request] = deque()
        self._function_lock = threading.Lock()

    def __call__(self, *inputs: Array) -> list[Array]:
        """Return the function's results for up to `max_batch_size` rows, whose shapes are the same in every call.

        An exception of the function is raised in every call that shares its batch.
        """
        request = _Request(inputs, Future())
        self._requests.append(request)
        with self._function_lock:
            while not request.result.done():
                self._run_batch(self._pop_batch())
        return request.result.result()

    def _pop_batch(self) -> list[_Request]:
        batch = [self._requests.popleft()]
        row_count = batch[0].row_count
        while self._requests and row_count + self._requests[0].row_count <= self._max_batch_size:
            batch.append(self._requests.popleft())
            row_count += batch[-1].row_count
        return batch

    def _run_batch(self, batch: list[_Request]) -> None:
        try:
            arrays_by_input = zip(*(request.inputs for request in batch), strict=True)
            outputs = self._function(*map(np.concatenate, arrays_by_input))
        except BaseException as error:
            for request in batch:
                request.result.set_exception(error)
            return
        start = 0
        for request in batch:
            request.result.set_result([output[start : start + request.row_count] for output in outputs])
            start += request.row_count
