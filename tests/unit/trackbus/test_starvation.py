"""The warning about a live camera that is tracked too slowly."""

import numpy as np
import pytest

from schemas.events import Frame
from trackbus.runners.starvation import StarvationMonitor


def feed_frames(times, camera_fps=25, is_live=True):
    monitor = StarvationMonitor("use a GPU")
    for time in times:
        header = {"camera": "door", "stream": 1, "width": 64, "height": 48, "fps": camera_fps, "live": is_live}
        monitor.write_event(Frame(frame_number=round(time * camera_fps) + 1, time=1.8e9 + time, **header))


@pytest.mark.parametrize(("camera_fps", "advice"), [(25, "cannot keep up: use a GPU"), (0.5, "raise its frame rate")])
def test_monitor_at_a_low_rate_warns_within_ten_seconds_with_the_cause(caplog, camera_fps, advice):
    feed_frames(range(0, 11, 2), camera_fps)
    (message,) = caplog.messages
    assert "door: only 0.5 frames/s" in message and advice in message


def test_monitor_at_a_low_rate_repeats_its_warning_every_five_minutes(caplog):
    feed_frames(range(700))
    assert len(caplog.messages) == 3


@pytest.mark.parametrize(
    ("times", "is_live"),
    [
        (np.arange(0, 60, 0.51), True),
        ([*np.arange(0, 20, 0.2), *np.arange(50, 70, 0.2)], True),
        (range(0, 60, 2), False),
    ],
    ids=["enough", "one stall", "recording"],
)
def test_monitor_without_starvation_is_silent(caplog, times, is_live):
    feed_frames(times, is_live=is_live)
    assert not caplog.messages
