"""A monotonic clock derived from a camera's timestamps, which may repeat, step back or jump."""

import math
from numbers import Real

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.kernels.jit import Record, kernel

CLOCK_DTYPE = np.dtype([
    ("now", "f8"),  # monotonic seconds; 0 before the first frame
    ("timestamp", "f8"),  # of the last frame; NaN if unknown
    ("frame_period", "f8"),  # moving average of the seconds between frames
])  # fmt: skip

MAX_FPS = 1000
MAX_FORWARD_STEP_SECONDS = 30.0  # a longer step is a discontinuity
MAX_BACKWARD_STEP_SECONDS = 2.0  # a shorter step back counts as one frame period; a longer one is a discontinuity
_MIN_STEP_SECONDS = 1e-3
_FRAME_PERIOD_EMA_RATE = 0.1


def check_fps(fps: object) -> None:
    if not isinstance(fps, Real) or not 0 < float(fps) <= MAX_FPS:
        raise InvalidInputError(f"fps must be above 0 and at most {MAX_FPS}, not {fps!r}")


def initialize_clock(clock: Array, fps: float) -> None:
    """Set a zeroed CLOCK_DTYPE array to its state before the first frame."""
    check_fps(fps)
    clock["timestamp"] = math.nan
    clock["frame_period"] = 1 / fps


def is_valid_clock(clock: Record) -> bool:
    return bool(0 <= clock["now"] < math.inf and 0 < clock["frame_period"] < math.inf)


@kernel
def _get_max_step(max_age: float) -> float:
    return max(MAX_FORWARD_STEP_SECONDS, 2 * max_age)


@kernel
def compute_time_step(clock: Record, timestamp: float, max_age: float) -> float:
    """Return the seconds from the last frame to a frame at `timestamp`, which is NaN if unknown.

    A discontinuity gives a step longer than `max_age`, the seconds for which the caller keeps an unmatched track.
    """
    step = timestamp - clock.timestamp
    if step > _get_max_step(max_age) or step < -MAX_BACKWARD_STEP_SECONDS:
        return _get_max_step(max_age)
    return float(step if step >= _MIN_STEP_SECONDS else clock.frame_period)


@kernel
def advance_clock(clock: Record, timestamp: float, max_age: float) -> float:
    """Advance by `compute_time_step`, and return the step."""
    step = compute_time_step(clock, timestamp, max_age)
    if step < MAX_FORWARD_STEP_SECONDS:
        if clock.now <= clock.frame_period:
            clock.frame_period = step
        else:
            clock.frame_period += _FRAME_PERIOD_EMA_RATE * (step - clock.frame_period)
    clock.now += step
    clock.timestamp = timestamp
    return step
