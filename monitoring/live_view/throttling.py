"""Limiting the console's CPU time while it shares a process with tracking."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from monitoring.live_view.handling import create_json_response

_MAX_DEBT_SECONDS = 3.0  # the longest wait of one job; a picture that is 5 s late is shown as stale
_PRIORITY_DEBT_SECONDS = 1.5  # up to which a job with priority does not wait
_MAX_CORE_FRACTION = 0.25
_MIN_MACHINE_FRACTION = 0.02
_MAX_PENDING_JOB_COUNT = 32


def compute_core_fraction(utilization: float) -> float:
    """Return the fraction of one core that the console may use, given a `PipelineProbe.utilization`.

    That is what the process leaves of one core, since its threads share the GIL.
    """
    min_fraction = _MIN_MACHINE_FRACTION * (os.process_cpu_count() or 1)
    return min(max(1 - utilization, min_fraction), _MAX_CORE_FRACTION)


class CpuBudget:
    """A leaky bucket of CPU time for several threads. Its debt is the wall-clock time that it needs to drain."""

    def __init__(self, get_core_fraction: Callable[[], float]) -> None:
        """`get_core_fraction` returns the current rate, or infinity for no limit."""
        self._get_core_fraction = get_core_fraction
        self._lock = threading.Lock()
        self._empty_time = 0.0  # monotonic
        self._thread_state = threading.local()

    def get_debt_seconds(self) -> float:
        return max(0.0, self._empty_time - time.monotonic())

    def charge_thread(self) -> None:
        """Add the CPU time that the calling thread has used since its last call."""
        total_seconds = time.thread_time()
        cpu_seconds = total_seconds - getattr(self._thread_state, "charged_seconds", total_seconds)
        self._thread_state.charged_seconds = total_seconds
        with self._lock:
            debt_seconds = self.get_debt_seconds() + cpu_seconds / self._get_core_fraction()
            self._empty_time = time.monotonic() + min(debt_seconds, _MAX_DEBT_SECONDS)


class ThrottledExecutor:
    """Runs jobs in order on one thread. It charges them, and the event loop that submits them, to a budget."""

    def __init__(self, budget: CpuBudget, *, has_priority: bool) -> None:
        """Without `has_priority`, a job waits until the budget has no debt, so it gets what the others leave."""
        self._budget = budget
        self._allowed_debt_seconds = _PRIORITY_DEBT_SECONDS if has_priority else 0.0
        self._executor = ThreadPoolExecutor(1, "console", initializer=budget.charge_thread)
        self._pending_count = 0

    async def run_job[T](self, job: Callable[[], T]) -> T:
        """Answers 503 if too many jobs are waiting."""
        if self._pending_count >= _MAX_PENDING_JOB_COUNT:
            raise web.HTTPServiceUnavailable(text=f"{_MAX_PENDING_JOB_COUNT} requests are waiting already")
        self._pending_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, self._run_after_waiting, job)
        finally:
            self._pending_count -= 1
            self._budget.charge_thread()

    async def respond_with(self, job: Callable[[], object]) -> web.Response:
        return await self.run_job(lambda: create_json_response(job()))

    def _run_after_waiting[T](self, job: Callable[[], T]) -> T:
        time.sleep(max(0.0, self._budget.get_debt_seconds() - self._allowed_debt_seconds))
        try:
            return job()
        finally:
            self._budget.charge_thread()
