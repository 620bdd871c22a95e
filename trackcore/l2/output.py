"""Publishes the oldest pending frame: final IDs, smoothed boxes and interpolated gaps."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.clock import compute_time_step
from trackcore.kernels.geometry import (
    create_box_transform,
    cxcywh_to_xyxy,
    interpolate_boxes,
    to_box,
    transform_cxcywh,
    write_box,
)
from trackcore.kernels.jit import Record, kernel
from trackcore.kernels.kalman import MIN_SIZE_PIXELS
from trackcore.kernels.simd import Vector
from trackcore.l2.association import filter_forwards, link_pending_tracklets
from trackcore.l2.state import EXPIRED, FINALIZED, HISTORY_SECONDS, MIN_NOISE_SCALE, NO_INDEX, PENDING
from trackcore.l2.tracklets import expire_tracklets, get_noise_scales
from trackcore.tracks import CARRIED, FILLED
from trackcore.vision.embeddings import blend_rows

OUTPUT_FULL = -1  # the error code of `publish_frame`

_EPSILON = 1e-6
_SLOPE_REGULARIZATION = 1e-4  # makes the fit through a single point a constant
_MIN_EMBEDDING_DECAY = 0.5  # of a predecessor's embedding sum
_MAX_UNLINKED_RATIO = 0.25  # of the pending frames; at a low frame rate, one window would span most of the lag
# Propagated boxes drift, so they are smoothed towards the detections around them.
_CARRIED_WEIGHT_FACTOR = 0.1
_MIN_CENTRE_RADIUS_INTERVALS = 2.5  # in times between detections
_MIN_SIZE_RADIUS_INTERVALS = 4.0


class _RegressionSums(NamedTuple):
    """Weighted sums for the least-squares line of each of cxcywh over time."""

    weight: Vector
    t: Vector
    t_squared: Vector
    value: Vector
    value_t: Vector


@kernel
def _add_point(sums: _RegressionSums, point: Record, t: Vector) -> _RegressionSums:
    """`t` is the time offset in each axis's radii. Beyond 1, the point has no weight."""
    weight = point.weight * simd.maximum(1 - simd.absolute(t), 0.0) ** 2
    if point.origin == CARRIED:
        weight *= _CARRIED_WEIGHT_FACTOR
    weighted_value = weight * simd.load(point.cxcywh)
    return _RegressionSums(
        weight=sums.weight + weight,
        t=sums.t + weight * t,
        t_squared=sums.t_squared + weight * t**2,
        value=sums.value + weighted_value,
        value_t=sums.value_t + weighted_value * t,
    )


@kernel
def _solve_intercepts(sums: _RegressionSums) -> Vector:
    t_squared = sums.t_squared + _SLOPE_REGULARIZATION * sums.weight
    return (sums.value * t_squared - sums.value_t * sums.t) / (sums.weight * t_squared - sums.t * sums.t)


@kernel
def _measure_carried_interval(points: Array, point_index: int) -> float:
    """Return the seconds between the detections around a point, or 0 if no propagated point lies between them."""
    point = points[point_index]
    is_carried = point.origin == CARRIED
    start_time = end_time = point.time
    for is_forward in (False, True):
        index = point.next_index if is_forward else point.previous_index
        while index != NO_INDEX and abs(points[index].time - point.time) < HISTORY_SECONDS:
            start_time = min(start_time, points[index].time)
            end_time = max(end_time, points[index].time)
            if points[index].origin != CARRIED:
                break
            is_carried = True
            index = points[index].next_index if is_forward else points[index].previous_index
    if not is_carried:
        return 0.0
    if point.origin == CARRIED:
        return float(end_time - start_time)
    return float(max(end_time - point.time, point.time - start_time))


@kernel
def _smooth_point(points: Array, point_index: int, centre_radius: float, size_radius: float) -> Vector:
    """Return a point's cxcywh by local linear regression over its chain. The radii are in seconds."""
    time = points[point_index].time
    interval = _measure_carried_interval(points, point_index)
    centre_radius = max(centre_radius, min(_MIN_CENTRE_RADIUS_INTERVALS * interval, HISTORY_SECONDS))
    size_radius = max(size_radius, min(_MIN_SIZE_RADIUS_INTERVALS * interval, HISTORY_SECONDS))
    max_radius = max(centre_radius, size_radius)
    inverse_radii = 1 / simd.pack(centre_radius, centre_radius, size_radius, size_radius)
    zeros = simd.pack(0.0, 0.0, 0.0, 0.0)
    sums = _RegressionSums(zeros, zeros, zeros, zeros, zeros)
    for is_forward in (False, True):
        index = points[point_index].next_index if is_forward else point_index
        while index != NO_INDEX:
            point = points[np.uint32(index)]
            offset = point.time - time
            if abs(offset) >= max_radius:
                break
            sums = _add_point(sums, point, offset * inverse_radii)
            index = point.next_index if is_forward else point.previous_index
    return _solve_intercepts(sums)


@kernel
def _finalize_tracklet(
    state: Record, points: Array, tracklets: Array, tracklet_embeddings: Array, tracklet_index: int, config: Record
) -> None:
    """Fix the tracklet's link. It inherits its predecessor's ID and statistics, and the predecessor expires."""
    tracklet = tracklets[tracklet_index]
    filter_forwards(points, tracklets, tracklet_index, config, get_noise_scales(state, config))
    tracklet.status = FINALIZED
    if tracklet.previous_index == NO_INDEX:
        return
    earlier = tracklets[tracklet.previous_index]
    tracklet.track_id = earlier.track_id
    tracklet.weighted_duration += earlier.weighted_duration
    tracklet.last_confident_time = max(tracklet.last_confident_time, earlier.last_confident_time)
    duration = tracklet.end_time - tracklet.start_time + state.clock.frame_period
    decay = max(_MIN_EMBEDDING_DECAY, 1 - duration / config.embedding_time_constant)
    blend_rows(tracklet_embeddings, tracklet_index, 1.0, tracklet_embeddings, tracklet.previous_index, decay)
    if earlier.l1_id != tracklet.l1_id:
        state.correction_count += 1
    earlier.status = EXPIRED
    earlier.next_index = tracklet.previous_index = NO_INDEX


@kernel
def _should_publish(state: Record, tracklets: Array, tracklet_index: int, time: float, config: Record) -> bool:
    """Return False if the chain has ended, and is too short or has only low-score points from `time` on."""
    weighted_duration = 0.0
    last_confident_time = 0.0
    while True:
        tracklet = tracklets[tracklet_index]
        weighted_duration += tracklet.weighted_duration
        last_confident_time = max(last_confident_time, tracklet.last_confident_time)
        if tracklet.end_time == state.clock.now and tracklet.is_confirmed:
            return True
        if tracklet.next_index == NO_INDEX:
            return bool(weighted_duration >= config.min_track_duration and last_confident_time >= time)
        tracklet_index = tracklet.next_index


@kernel
def _is_gap_too_uncertain(earlier: Record, later: Record, config: Record) -> bool:
    max_gap_seconds = min(config.max_fill_seconds, config.max_fill_duration_ratio * earlier.weighted_duration)
    return bool(
        earlier.gap_position_std > config.max_fill_position_std or later.start_time - earlier.end_time > max_gap_seconds
    )


@kernel
def count_due_frames(states: Array, frames: Array, configs: Array, timestamp: float) -> int:
    """Count the pending frames that would exceed the lag by `timestamp`. NaN stands for one frame period from now."""
    state = states[0]
    config = configs[0]
    deadline = state.clock.now + compute_time_step(state.clock, timestamp, config.relink_time) - config.lag - _EPSILON
    first_pending_index = state.frame_count - state.pending_frame_count
    due_count = 0
    while due_count < state.pending_frame_count and frames[first_pending_index + due_count].time < deadline:
        due_count += 1
    return due_count


@kernel
def publish_frame(
    states: Array,
    frames: Array,
    points: Array,
    tracklets: Array,
    tracklet_embeddings: Array,
    configs: Array,
    output: Array,
    output_l1_ids: Array,
    start: int,
) -> int:
    """Write the oldest pending frame from row `start` of both outputs, and return the row at which it ends.

    If the outputs have fewer free rows than there are tracklets, return OUTPUT_FULL and change nothing.
    """
    state = states[0]
    if start + state.tracklet_count > len(output):
        return OUTPUT_FULL
    config = configs[0]
    window_size = min(config.window_size, int(_MAX_UNLINKED_RATIO * state.pending_frame_count))
    if state.unlinked_frame_count >= max(window_size, 1):
        link_pending_tracklets(state, frames, points, tracklets, tracklet_embeddings, config)
    frame = frames[state.frame_count - state.pending_frame_count]
    state.pending_frame_count -= 1
    time = frame.time
    for tracklet_index in range(state.tracklet_count):
        if tracklets[tracklet_index].status == PENDING and tracklets[tracklet_index].start_time <= time:
            _finalize_tracklet(state, points, tracklets, tracklet_embeddings, tracklet_index, config)
    expire_tracklets(state, tracklets, config, time)

    radius_scale = max(state.detector_noise_scale, MIN_NOISE_SCALE) ** config.smoothing_detector_exponent
    radius_scale /= max(state.process_noise_scale, MIN_NOISE_SCALE) ** config.smoothing_process_exponent
    centre_radius = min(HISTORY_SECONDS, config.centre_smoothing_seconds * radius_scale) + _EPSILON
    size_radius = min(HISTORY_SECONDS, config.size_smoothing_seconds * radius_scale) + _EPSILON
    transform = create_box_transform(frame.inverse_affine)
    stop = start
    for tracklet_index in range(state.tracklet_count):
        tracklet = tracklets[tracklet_index]
        if tracklet.status != FINALIZED:
            continue
        row = output[stop]
        point_index = tracklet.next_output_index
        if point_index != NO_INDEX:
            point = points[point_index]
            tracklet.next_output_index = point.next_index if point_index != tracklet.last_point_index else NO_INDEX
            if not _should_publish(state, tracklets, tracklet_index, time, config):
                continue
            cxcywh = _smooth_point(points, point_index, centre_radius, size_radius)
            row.score = point.score
            row.origin = point.origin
            row.source = point.detection_number - 1
        elif tracklet.next_index != NO_INDEX and tracklet.track_id:
            later = tracklets[tracklet.next_index]
            if _is_gap_too_uncertain(tracklet, later, config):
                continue
            if not _should_publish(state, tracklets, tracklet_index, time, config):
                continue
            fraction = (time - tracklet.end_time) / (later.start_time - tracklet.end_time)
            cxcywh = simd.pack(
                *interpolate_boxes(tracklet.forward_state.position, later.backward_state.position, fraction)
            )
            row.score = min(config.min_end_score, points[later.first_point_index].score)
            row.origin = FILLED
            row.source = -1
        else:
            continue
        if tracklet.track_id == 0:
            tracklet.track_id = state.next_id
            state.next_id += 1
        row.id = tracklet.track_id
        row.label = tracklet.class_id
        x, y, width, height = to_box(transform_cxcywh(cxcywh, transform))
        write_box(row.box, cxcywh_to_xyxy((x, y, max(width, MIN_SIZE_PIXELS), max(height, MIN_SIZE_PIXELS))))
        output_l1_ids[stop] = tracklet.l1_id
        stop += 1
    return stop
