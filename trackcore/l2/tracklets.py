"""Builds tracklets from L1's observations, expires them, and compacts the tables."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import kalman, simd
from trackcore.kernels.clock import advance_clock
from trackcore.kernels.geometry import (
    create_box_transform,
    is_valid_affine,
    is_valid_box,
    to_box,
    transform_cxcywh,
    write_box,
    xyxy_to_cxcywh,
)
from trackcore.kernels.jit import Record, allocating_kernel, kernel
from trackcore.l2.state import (
    EXPIRED,
    FINALIZED,
    HISTORY_SECONDS,
    MAX_INACTIVE_TRACK_COUNT,
    MIN_NOISE_SCALE,
    NO_INDEX,
    PENDING,
)
from trackcore.tracks import CARRIED, CARRIED_NOISE_SCALE, DETECTED
from trackcore.vision.embeddings import blend_rows

_MAX_CARRIED_SCORE = 0.5  # a propagated box counts as a detection of at most this score


class NoiseScales(NamedTuple):
    """The factors on the motion model's noise in one scene."""

    process: float
    measurement: float


@kernel
def get_noise_scales(state: Record, config: Record) -> NoiseScales:
    return NoiseScales(
        process=max(state.process_noise_scale, MIN_NOISE_SCALE),
        measurement=max(state.detector_noise_scale, MIN_NOISE_SCALE) ** config.measurement_detector_exponent,
    )


@kernel
def filter_point(kalman_state: Record, point: Record, seconds: float, config: Record, noise: NoiseScales) -> None:
    """Predict `kalman_state` by `seconds`, and update it with `point`."""
    kalman.predict_state(kalman_state, seconds, config.motion_model, noise.process)
    kalman.update_state(kalman_state, point.cxcywh, config.motion_model, noise.measurement / np.sqrt(point.weight))


@kernel
def find_invalid_observation(observations: Array) -> int:
    """Return the first row with an invalid box, score or origin, or an ID out of order; NO_INDEX if there is none."""
    for row in range(len(observations)):
        observation = observations[row]
        if not (is_valid_box(to_box(observation.box)) and 0 <= observation.score <= 1):
            return row
        if observation.origin > CARRIED or (row > 0 and observation.id <= observations[row - 1].id):
            return row
    return NO_INDEX


@kernel
def _apply_camera_motion(state: Record, frames: Array, points: Array, tracklets: Array, affine: Array) -> None:
    """Transform all positions to the new frame's pixels, and compose each pending frame's inverse transform."""
    transform = create_box_transform(affine)
    for point in points[: state.point_count]:
        simd.store(transform_cxcywh(simd.load(point.cxcywh), transform), point.cxcywh)
    for tracklet in tracklets[: state.tracklet_count]:
        if tracklet.status != EXPIRED:
            kalman.apply_camera_motion(tracklet.forward_state, transform)
        if tracklet.status == PENDING:
            kalman.apply_camera_motion(tracklet.backward_state, transform)
    determinant = affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0]
    for frame in frames[state.frame_count - state.pending_frame_count : state.frame_count]:
        inverse = frame.inverse_affine
        for row in range(2):
            x_coefficient = (inverse[row, 0] * affine[1, 1] - inverse[row, 1] * affine[1, 0]) / determinant
            y_coefficient = (inverse[row, 1] * affine[0, 0] - inverse[row, 0] * affine[0, 1]) / determinant
            inverse[row, 0] = x_coefficient
            inverse[row, 1] = y_coefficient
            inverse[row, 2] -= x_coefficient * affine[0, 2] + y_coefficient * affine[1, 2]


@kernel
def _append_frame(state: Record, frames: Array) -> None:
    frame = frames[state.frame_count]
    frame.time = state.clock.now
    frame.first_point_index = state.point_count
    frame.inverse_affine[:] = 0
    frame.inverse_affine[0, 0] = frame.inverse_affine[1, 1] = 1
    state.frame_count += 1
    state.pending_frame_count += 1
    state.unlinked_frame_count += 1


@kernel
def _initialize_point(point: Record, observation: Record, time: float, config: Record) -> None:
    write_box(point.cxcywh, xyxy_to_cxcywh(observation.box))
    point.time = time
    point.score = observation.score
    point.origin = observation.origin
    point.detection_number = observation.detection_number
    point.previous_index = point.next_index = NO_INDEX
    noise_scale = CARRIED_NOISE_SCALE
    if observation.origin == DETECTED:
        noise_scale = 1 + config.score_noise_gain * (1 - observation.score)
    point.weight = 1 / noise_scale**2


@kernel
def _initialize_tracklet(tracklet: Record, point: Record, point_index: int, l1_id: int, config: Record) -> None:
    tracklet.start_time = point.time
    tracklet.first_point_index = point_index
    tracklet.l1_id = l1_id
    tracklet.status = PENDING
    tracklet.previous_index = tracklet.next_index = tracklet.next_output_index = NO_INDEX
    tracklet.track_id = 0
    tracklet.weighted_duration = 0.0
    tracklet.last_confident_time = 0.0
    tracklet.gap_position_std = 0.0
    kalman.initiate_state(tracklet.backward_state, point.cxcywh, config.motion_model, 1.0)
    kalman.copy_state(tracklet.forward_state, tracklet.backward_state)


@kernel
def add_frame(
    state: Record,
    frames: Array,
    points: Array,
    tracklets: Array,
    tracklet_embeddings: Array,
    config: Record,
    observations: Array,
    embeddings: Array,
    affine: Array,
    timestamp: float,
) -> None:
    """Append one frame's observations. Each table must have capacity for them.

    `tracklet_embeddings` holds each tracklet's sum of embeddings, weighted by seconds and score.
    """
    time_step = advance_clock(state.clock, timestamp, config.relink_time)
    now = state.clock.now
    observed_seconds = min(time_step, state.clock.frame_period)
    noise = get_noise_scales(state, config)
    if len(affine) and is_valid_affine(affine):
        _apply_camera_motion(state, frames, points, tracklets, affine)
    # The previous frame's points and this frame's observations are both sorted by L1 ID, so one scan pairs them.
    previous_stop = state.point_count
    previous_index = frames[state.frame_count - 1].first_point_index if state.frame_count else previous_stop
    _append_frame(state, frames)

    for row in range(len(observations)):
        observation = observations[row]
        point_index = state.point_count
        state.point_count += 1
        point = points[point_index]
        _initialize_point(point, observation, now, config)
        while (
            previous_index < previous_stop and tracklets[points[previous_index].tracklet_index].l1_id < observation.id
        ):
            previous_index += 1
        tracklet_index = points[previous_index].tracklet_index if previous_index < previous_stop else NO_INDEX
        is_continuation = tracklet_index != NO_INDEX and tracklets[tracklet_index].l1_id == observation.id
        if is_continuation and observation.match_margin >= config.ambiguity_margin:
            tracklet = tracklets[tracklet_index]
            point.previous_index = previous_index
            points[previous_index].next_index = point_index
            if tracklet.status != PENDING:
                filter_point(tracklet.forward_state, point, time_step, config, noise)
        else:
            tracklet_index = state.tracklet_count
            state.tracklet_count += 1
            tracklet = tracklets[tracklet_index]
            _initialize_tracklet(tracklet, point, point_index, observation.id, config)
            tracklet_embeddings[tracklet_index] = 0
        point.tracklet_index = tracklet_index
        tracklet.end_time = now
        tracklet.last_point_index = point_index
        tracklet.class_id = observation.class_id
        tracklet.is_confirmed = observation.is_confirmed
        is_detected = observation.origin == DETECTED
        score = observation.score if is_detected else min(observation.score, _MAX_CARRIED_SCORE)
        tracklet.weighted_duration += score * observed_seconds
        if score >= config.min_end_score:
            tracklet.last_confident_time = now
        if tracklet.next_output_index == NO_INDEX:
            tracklet.next_output_index = point_index
        if embeddings.size and is_detected:
            decay = max(0.0, 1 - observed_seconds / config.embedding_time_constant)
            blend_rows(tracklet_embeddings, tracklet_index, decay, embeddings, row, observed_seconds * score)


@kernel
def expire_tracklets(state: Record, tracklets: Array, config: Record, time: float) -> None:
    """Expire the ended chains that are over `config.relink_time` older than `time`, or beyond the count limit."""
    inactive_count = 0
    for tracklet_index in range(state.tracklet_count - 1, -1, -1):
        tracklet = tracklets[tracklet_index]
        if tracklet.status == FINALIZED and tracklet.end_time < time and tracklet.next_index == NO_INDEX:
            inactive_count += 1
            if time - tracklet.end_time > config.relink_time or inactive_count > MAX_INACTIVE_TRACK_COUNT:
                tracklet.status = EXPIRED


@kernel
def _discard_old_frames(state: Record, frames: Array) -> int:
    """Remove the published frames that smoothing no longer needs, and return the number of their points."""
    oldest_time = frames[state.frame_count - max(state.pending_frame_count, 1)].time - HISTORY_SECONDS
    max_discarded_count = state.frame_count - state.pending_frame_count - 1
    discarded_count = 0
    while discarded_count < max_discarded_count and frames[discarded_count + 1].time <= oldest_time:
        discarded_count += 1
    point_shift = frames[discarded_count].first_point_index
    state.frame_count -= discarded_count
    for frame_index in range(state.frame_count):
        frames[frame_index] = frames[frame_index + discarded_count]
        frames[frame_index].first_point_index -= point_shift
    return int(point_shift)


@allocating_kernel
def compact_tables(states: Array, frames: Array, points: Array, tracklets: Array, tracklet_embeddings: Array) -> None:
    """Remove the rows that nothing will read again. Results do not depend on when this runs."""
    state = states[0]
    if state.frame_count == 0:
        return
    newest_frame_start = frames[state.frame_count - 1].first_point_index
    point_shift = _discard_old_frames(state, frames)

    new_indices = np.full(state.tracklet_count + 1, NO_INDEX, np.int32)  # the extra entry maps NO_INDEX to itself
    kept_count = 0
    for tracklet_index in range(state.tracklet_count):
        tracklet = tracklets[tracklet_index]
        if tracklet.status != EXPIRED or tracklet.last_point_index >= newest_frame_start:
            new_indices[tracklet_index] = kept_count
            tracklets[kept_count] = tracklet
            blend_rows(tracklet_embeddings, kept_count, 0.0, tracklet_embeddings, tracklet_index, 1.0)
            kept_count += 1
    state.tracklet_count = kept_count
    for tracklet in tracklets[:kept_count]:
        tracklet.previous_index = new_indices[tracklet.previous_index]
        tracklet.next_index = new_indices[tracklet.next_index]
        tracklet.first_point_index = max(tracklet.first_point_index - point_shift, NO_INDEX)
        tracklet.last_point_index = max(tracklet.last_point_index - point_shift, NO_INDEX)
        tracklet.next_output_index = max(tracklet.next_output_index - point_shift, NO_INDEX)

    state.point_count -= point_shift
    for point_index in range(state.point_count):
        points[point_index] = points[point_index + point_shift]
        point = points[point_index]
        point.previous_index = max(point.previous_index - point_shift, NO_INDEX)
        point.next_index = max(point.next_index - point_shift, NO_INDEX)
        point.tracklet_index = new_indices[point.tracklet_index]
