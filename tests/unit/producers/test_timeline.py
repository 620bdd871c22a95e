"""Timestamp repair, against the times at which the frames were really captured."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from producers.sources.timeline import DISCONTINUITY_SECONDS, Timeline

FRAME_COUNT = 120
TRUE_TIMES = np.arange(FRAME_COUNT) / 10


class Item(NamedTuple):
    timestamp: float | None
    duration: float | None = None


def repair_times(timestamps, **options):
    return [time for time, _ in Timeline(map(Item, timestamps), fps=10, **options)]


def shift_times(indices, seconds):
    timestamps = TRUE_TIMES.copy()
    timestamps[indices] += seconds
    return timestamps.tolist()


@pytest.mark.parametrize("seconds", [-1e9, -3600, -1, -0.1, 0.5, 1, 3600, 1e9])
@pytest.mark.parametrize("indices", [[40], [40, 41, 42], slice(19, 100, 20)], ids=["one", "burst", "periodic"])
def test_timeline_with_stray_timestamps_gives_the_true_times(indices, seconds):
    assert repair_times(shift_times(indices, seconds)) == pytest.approx(TRUE_TIMES, abs=0.101)
    assert repair_times(shift_times(indices, seconds))[-10:] == pytest.approx(TRUE_TIMES[-10:])


@pytest.mark.parametrize("seconds", [-3600, 3600])
@pytest.mark.parametrize("index", [0, 1, -2, -1])
def test_timeline_with_a_stray_timestamp_at_either_end_gives_the_true_times(index, seconds):
    assert repair_times(shift_times([index], seconds)) == pytest.approx(TRUE_TIMES)


@pytest.mark.parametrize("b_frame_count", [1, 3, 16])
def test_timeline_in_decoding_order_gives_the_true_times(b_frame_count):
    groups = np.split(TRUE_TIMES, range(1, FRAME_COUNT, b_frame_count + 1))
    assert repair_times(np.concatenate([np.roll(group, -1) for group in groups])) == pytest.approx(TRUE_TIMES)


@pytest.mark.parametrize(
    "timestamps",
    [
        FRAME_COUNT * [None],
        FRAME_COUNT * [7.0],
        np.floor(TRUE_TIMES).tolist(),
        [None if index % 3 < 2 else 500 + time for index, time in enumerate(TRUE_TIMES)],
        [*TRUE_TIMES[:10], *TRUE_TIMES[:110]],
        shift_times(slice(60, None), -(2**33) / 90_000),
        shift_times(slice(60, None), 1e6),
    ],
    ids=["missing", "constant", "whole seconds", "sparse", "restart", "wrap-around", "clock set"],
)
def test_timeline_with_an_unusable_clock_follows_the_frame_rate(timestamps):
    assert repair_times(timestamps) == pytest.approx(TRUE_TIMES)


def test_timeline_keeps_a_pause_unless_the_format_has_discontinuities():
    timestamps = shift_times(slice(60, None), 600)
    assert repair_times(timestamps) == pytest.approx(timestamps)
    assert repair_times(timestamps, max_gap_seconds=DISCONTINUITY_SECONDS) == pytest.approx(TRUE_TIMES)


@given(st.lists(st.floats(0.001, 9), max_size=100))
def test_timeline_of_increasing_timestamps_keeps_every_step(steps):
    timestamps = np.cumsum([5, *steps])
    assert repair_times(timestamps) == pytest.approx(timestamps - 5, abs=1e-6)


@given(st.lists(st.none() | st.integers(-50, 50).map(lambda tenths: tenths / 10) | st.integers(-(10**9), 10**9)))
def test_timeline_of_any_timestamps_increases_from_zero(timestamps):
    times = repair_times(timestamps)
    assert len(times) == len(timestamps) and times[:1] in ([], [0]) and (np.diff(times) > 0).all()
