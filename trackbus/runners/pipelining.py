"""Passing items through consecutive steps, which work on different items at the same time."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class PipelinedExecutor[T]:
    """The first step runs on the caller's thread, and each later one on its own. Every step gets the items in order.

    If a step raises, the earlier items are completed, no later item enters that step, and `submit_item` or the end of
    the `with` block raises the exception. That end waits for the pending items.
    """

    def __init__(self, steps: Sequence[Callable[[T], None]], max_pending_count: int) -> None:
        """`max_pending_count` bounds the items past the first step. With 0, all steps run on the caller's thread."""
        inline_step_count = 1 if max_pending_count else len(steps)
        self._inline_steps = steps[:inline_step_count]
        self._step_threads = [_StepThread(step) for step in steps[inline_step_count:]]
        self._max_pending_count = max_pending_count
        self._pending: deque[Future[T]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for step_thread in self._step_threads:
            step_thread.join()
        if error_type is None:
            self._pop_completed()

    def submit_item(self, item: T) -> list[T]:
        """Run the first step, and block while too many items are pending. Returns the items completed since."""
        for step in self._inline_steps:
            step(item)
        future: Future[T] = Future()
        future.set_result(item)
        for step_thread in self._step_threads:
            future = step_thread.submit_step(future)
        self._pending.append(future)
        return self._pop_completed()

    def _pop_completed(self) -> list[T]:
        completed = []
        while self._pending and (self._pending[0].done() or len(self._pending) > self._max_pending_count):
            completed.append(self._pending.popleft().result())
        return completed


class _StepThread[T]:
    def __init__(self, step: Callable[[T], None]) -> None:
        self._step = step
        self._executor = ThreadPoolExecutor(1, "pipeline")
        self._last_output: Future[T] | None = None

    def submit_step(self, step_input: Future[T]) -> Future[T]:
        self._last_output = self._executor.submit(self._run_step, step_input, self._last_output)
        return self._last_output

    def join(self) -> None:
        self._executor.shutdown()

    def _run_step(self, step_input: Future[T], previous_output: Future[T] | None) -> T:
        if previous_output is not None:
            previous_output.result()  # It raises if the previous item failed, so that the output has no gap.
        item = step_input.result()
        self._step(item)
        return item
