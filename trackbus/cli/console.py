"""Terminal output: progress and the summary. Also the stop signals."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console

from consumers.diagnostics import STAGE_SCOPE

if TYPE_CHECKING:
    from consumers.stage import Stage
    from producers.multiplexer import SourceMultiplexer

_REFRESH_INTERVAL_SECONDS = 0.1


def stop_on_signal(timeout_seconds: float | None = None, stop: threading.Event | None = None) -> threading.Event:
    """The first Ctrl-C or SIGTERM sets `stop` or a new event, which is returned. A second, or the timeout, exits."""
    stop = stop or threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        exit_code = 128 + signal_number
        if stop.is_set():
            os._exit(exit_code)
        stop.set()
        if timeout_seconds:
            timer = threading.Timer(timeout_seconds, os._exit, [exit_code])
            timer.daemon = True
            timer.start()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return stop


class _FrameRateColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> str:
        return f"{task.speed or 0:,.1f} frames/s"


class Progress:
    def __init__(self, multiplexer: SourceMultiplexer) -> None:
        lengths = [reader.expected_frame_count for reader in multiplexer.readers.values() if not reader.is_paused]
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _FrameRateColumn(),
            progress.TimeRemainingColumn(),
        )
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=None if None in lengths else sum(filter(None, lengths)))
        self._multiplexer = multiplexer
        self._start_time = time.perf_counter()
        self._last_refresh_seconds = 0.0

    def __enter__(self) -> Progress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def refresh(self) -> None:
        if self.elapsed_seconds - self._last_refresh_seconds > _REFRESH_INTERVAL_SECONDS:
            self._last_refresh_seconds = self.elapsed_seconds
            frame_count = sum(reader.metric_values["frames_in"] for reader in self._multiplexer.readers.values())
            self._bar.update(self._task, completed=frame_count)


def _sum_over_cameras(metric_values: Mapping[str, Counter[str]]) -> Counter[str]:
    return sum(metric_values.values(), Counter())


def count_dead_letters(stages: Mapping[str, Stage]) -> int:
    return sum(stage.metric_values[STAGE_SCOPE]["dead_letters"] for stage in stages.values())


def format_summary(
    multiplexer: SourceMultiplexer,
    stages: Mapping[str, Stage],
    seconds: float,
    first_id: int,
    resumed_frame_count: int = 0,
) -> list[str]:
    """`stages` are by role. `first_id` is each camera's first track ID. Resumed frames took none of `seconds`."""
    producer = _sum_over_cameras(multiplexer.metric_values)
    detect = _sum_over_cameras(stages["detect"].metric_values)
    l1 = _sum_over_cameras(stages["l1"].metric_values)
    l2 = _sum_over_cameras(stages["l2"].metric_values)
    frame_count = l2["frames_out"] - resumed_frame_count
    cameras = "1 camera" if len(multiplexer.readers) == 1 else f"{len(multiplexer.readers)} cameras"
    track_count = sum(stages["l2"].store.get_next_id(camera) - first_id for camera in stages["l2"].store.get_keys())
    rescue_attempt_count = sum(count for name, count in l1.items() if name.startswith("rescues:"))
    lines = [
        f"{frame_count:,} frames from {cameras} in {seconds:.1f} s ({frame_count / seconds:,.1f} frames/s)",
        f"tracks: {track_count:,}; detected on {detect['detector_runs']:,} frames",
        f"mask rescues: {l1['rescues:kept']:,} boxes kept of {rescue_attempt_count:,} tried",
        f"l2: {l2['corrections']:,} IDs corrected, {l2['filled']:,} boxes filled",
    ]
    optional_counts = {
        "frames kept from the interrupted run": resumed_frame_count,
        "damaged frames": producer["damaged"],
        "stale live frames skipped": producer["skipped:stale"] + detect["skipped:stale"],
        "unusable boxes or motions dropped": l1["dropped_values"],
        "events refused": count_dead_letters(stages),
    }
    return lines + [f"{name}: {count:,}" for name, count in optional_counts.items() if count]
