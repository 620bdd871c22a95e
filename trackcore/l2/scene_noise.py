"""Measures how erratically a scene's objects move, and how much its detector's boxes jitter."""

from trackcore.arrays import Array
from trackcore.kernels.jit import Record, kernel
from trackcore.l2.state import HISTORY_SECONDS, NO_INDEX

_ACCELERATION_STEP_SECONDS = 0.35  # of the second difference; twice this must be within HISTORY_SECONDS
_PEDESTRIAN_ACCELERATION = 0.125  # the growth of the second difference with its step, in box heights per second
_JITTER_STEP_SECONDS = 0.04  # the step at which a second difference counts as detector jitter
_TYPICAL_DETECTOR_JITTER = 0.025  # in box heights
_MAX_NOISE_SAMPLE = 10.0
_MAX_NOISE_SAMPLE_COUNT = 1000
_NOISE_SAMPLES_PER_WINDOW = 4


@kernel
def estimate_scene_noise(state: Record, frames: Array, points: Array) -> None:
    """Update the averages of acceleration and detector jitter, from second differences along a few chains.

    A second difference grows linearly with its step. Two steps give the slope, which is the acceleration, and the value
    at a short step, which is the jitter. So neither depends on the frame rate.
    """
    now = state.clock.now
    frame_start = frames[state.frame_count - 1].first_point_index
    point_count = state.point_count - frame_start
    rotation = int(now / state.clock.frame_period)  # so that successive windows sample different chains
    stride = max(1, point_count // _NOISE_SAMPLES_PER_WINDOW)
    for sample_index in range(min(point_count, _NOISE_SAMPLES_PER_WINDOW)):
        newest_index = frame_start + (rotation + sample_index * stride) % point_count
        middle_index = NO_INDEX
        oldest_index = newest_index
        while oldest_index != NO_INDEX and now - points[oldest_index].time < 2 * _ACCELERATION_STEP_SECONDS:
            if middle_index == NO_INDEX and now - points[oldest_index].time >= _ACCELERATION_STEP_SECONDS:
                middle_index = oldest_index
            oldest_index = points[oldest_index].previous_index
        if oldest_index == NO_INDEX or middle_index == NO_INDEX or now - points[oldest_index].time > HISTORY_SECONDS:
            continue
        newest = points[newest_index]
        if newest.previous_index == middle_index:  # the frame rate is too low for two different steps
            continue
        middle = points[middle_index]
        oldest = points[oldest_index]
        second_newest = points[newest.previous_index]
        third_newest = points[second_newest.previous_index]
        fraction = (now - middle.time) / (now - oldest.time)
        long_difference = 0.0
        short_difference = 0.0
        for axis in range(4):
            value = newest.cxcywh[axis]
            long_difference += abs(middle.cxcywh[axis] - value - fraction * (oldest.cxcywh[axis] - value)) / 2
            short_difference += abs(value - 2 * second_newest.cxcywh[axis] + third_newest.cxcywh[axis]) / 4
        height = newest.cxcywh[3]
        short_step = (now - third_newest.time) / 2
        step_difference = max((now - oldest.time) / 2 - short_step, _JITTER_STEP_SECONDS)
        acceleration = (long_difference - short_difference) / height / step_difference
        jitter = short_difference / height - acceleration * max(0.0, short_step - _JITTER_STEP_SECONDS)
        process_sample = min(max(acceleration / _PEDESTRIAN_ACCELERATION, -_MAX_NOISE_SAMPLE), _MAX_NOISE_SAMPLE)
        detector_sample = min(max(jitter / _TYPICAL_DETECTOR_JITTER, -_MAX_NOISE_SAMPLE), _MAX_NOISE_SAMPLE)
        state.noise_sample_count = min(state.noise_sample_count + 1, _MAX_NOISE_SAMPLE_COUNT)
        state.process_noise_scale += (process_sample - state.process_noise_scale) / state.noise_sample_count
        state.detector_noise_scale += (detector_sample - state.detector_noise_scale) / state.noise_sample_count
