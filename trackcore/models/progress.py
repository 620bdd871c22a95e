"""Steps that may take long: logging their progress, and running them in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

log = logging.getLogger("trackbus")

FIRST_REPORT_SECONDS = 1.5
REPORT_INTERVAL_SECONDS = 10.0


@contextlib.contextmanager
def log_progress(description: str) -> Iterator[None]:
    """Log `description` and the elapsed time periodically until the block ends. A short block logs nothing."""
    start_time = time.monotonic()
    finished = threading.Event()

    def report_until_finished() -> None:
        timeout_seconds = FIRST_REPORT_SECONDS
        while not finished.wait(timeout_seconds):
            log.info("%s (%.0f s)", description, time.monotonic() - start_time)
            timeout_seconds = REPORT_INTERVAL_SECONDS

    threading.Thread(target=report_until_finished, name="progress", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def call_in_daemon_thread[R](function: Callable[[], R]) -> Future[R]:
    """Unlike an executor's thread, this one does not delay the exit of the process."""
    future: Future[R] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return future
