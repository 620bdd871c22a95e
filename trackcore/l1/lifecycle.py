"""The steps of a track's life: initiation, prediction, update, propagation and removal."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import kalman, simd
from trackcore.kernels.geometry import (
    Box,
    create_box_transform,
    get_box,
    interpolate_boxes,
    is_valid_affine,
    is_valid_box,
    to_box,
    transform_cxcywh,
    write_box,
    xyxy_to_cxcywh,
)
from trackcore.kernels.jit import Record, kernel
from trackcore.l1.association import get_class_id
from trackcore.l1.state import CARRIED_INDEX, HISTORY_LENGTH, LONG_STEP_SECONDS, TYPICAL_NOISE_SCALE, UNMATCHED_INDEX
from trackcore.tracks import CARRIED_NOISE_SCALE
from trackcore.vision.embeddings import blend_rows

_INITIAL_NOISE_SCALE = 2.0
_MAX_CLASS_VOTE_COUNT = 30
_MAX_REUPDATE_STEPS = 60
_MIN_PROCESS_NOISE_SCALE = 0.5
_MAX_PROCESS_NOISE_SCALE = 4.0
_MAX_NOISE_ADAPTATION_STEP = 0.2
_CORRELATION_SECONDS = 0.5  # the time step at which successive innovations are half as correlated
_LOW_RATE_STEP_SECONDS = 0.055
_LOW_RATE_CORRELATION_SLOPE = 3.0  # per second of the time step beyond that
_MIN_TARGET_CORRELATION = -0.15
_EPSILON = 1e-6


@kernel
def _write_history(track: Record, age: int, cxcywh: Box) -> None:
    simd.store(simd.pack(*cxcywh), track.observation_history, age, 0)


@kernel
def initiate_track(state: Record, track: Record, detections: Array, detection_index: int, config: Record) -> None:
    """Fill the unused record `track` with a tentative track."""
    cxcywh = xyxy_to_cxcywh(get_box(detections, detection_index))
    kalman.initiate_state(track.filter, cxcywh, config.motion_model, _INITIAL_NOISE_SCALE)
    kalman.copy_state(track.last_observed_state, track.filter)
    for age in range(HISTORY_LENGTH):
        _write_history(track, age, cxcywh)
    write_box(track.propagated_cxcywh, (0.0, 0.0, 0.0, 0.0))
    track.id = state.next_id
    track.detection_index = detection_index
    track.is_confirmed = False
    track.start_time = track.last_update_time = state.clock.now
    track.score = detections[detection_index, 4]
    track.score_trend = 0.0
    track.match_margin = 1.0
    track.last_innovation_x = 0.0
    track.class_id = get_class_id(detections, detection_index)
    track.class_vote_count = 1
    state.next_id += 1
    state.track_count += 1


@kernel
def remove_expired_tracks(state: Record, tracks: Array, track_embeddings: Array, config: Record) -> None:
    """Remove tentative tracks that missed a frame, and confirmed tracks unmatched for `config.max_age_seconds`."""
    is_continuous = state.time_step <= max(config.max_age_seconds, 2 * state.clock.frame_period)
    max_age = config.max_age_seconds + state.clock.frame_period * 1.5
    kept_count = 0
    for track_index in range(state.track_count):
        track = tracks[track_index]
        was_present = track.detection_index != UNMATCHED_INDEX and is_continuous
        if was_present or (track.is_confirmed and state.clock.now - track.last_update_time <= max_age):
            if kept_count < track_index:
                tracks[kept_count] = track
                blend_rows(track_embeddings, kept_count, 0.0, track_embeddings, track_index, 1.0)
            kept_count += 1
    state.track_count = kept_count


@kernel
def predict_tracks(state: Record, tracks: Array, affine: Array, config: Record) -> None:
    """Predict every track by `state.time_step`, compensate the camera motion, and mark the track unmatched."""
    for track in tracks:
        kalman.predict_state(track.filter, state.time_step, config.motion_model, state.process_noise_scale)
        track.detection_index = UNMATCHED_INDEX
        track.match_margin = 1.0
    if not config.use_camera_motion_compensation or len(affine) == 0:
        return
    if not is_valid_affine(affine):
        state.dropped_count += 1
        return
    transform = create_box_transform(affine)
    for track in tracks:
        kalman.apply_camera_motion(track.filter, transform)
        if config.use_reupdate:
            kalman.apply_camera_motion(track.last_observed_state, transform)
        history = track.observation_history
        for age in range(HISTORY_LENGTH if config.use_reupdate else 1):
            simd.store(transform_cxcywh(simd.load(history, age, 0), transform), history, age, 0)


@kernel
def _reupdate_track(state: Record, track: Record, cxcywh: Box, config: Record) -> None:
    """OC-SORT: rewind to the last observation, and filter virtual observations on the line from it to `cxcywh`."""
    gap_seconds = state.clock.now - track.last_update_time
    step_count = min(round(gap_seconds / state.time_step), _MAX_REUPDATE_STEPS)
    if step_count <= 1:
        return
    step_seconds = gap_seconds / step_count
    start = get_box(track.observation_history, 0)
    kalman.copy_state(track.filter, track.last_observed_state)
    for step in range(1, step_count):
        kalman.predict_state(track.filter, step_seconds, config.motion_model, state.process_noise_scale)
        virtual_cxcywh = interpolate_boxes(start, cxcywh, step / step_count)
        kalman.update_state(track.filter, virtual_cxcywh, config.motion_model, config.base_noise_scale)
    kalman.predict_state(track.filter, step_seconds, config.motion_model, state.process_noise_scale)


@kernel
def _vote_for_class(track: Record, class_id: int) -> None:
    vote = 1 if class_id == track.class_id else -1
    track.class_vote_count = min(track.class_vote_count + vote, _MAX_CLASS_VOTE_COUNT)
    if track.class_vote_count < 0:
        track.class_id = class_id
        track.class_vote_count = 1


@kernel
def update_track(state: Record, track: Record, detections: Array, config: Record) -> None:
    """Update a matched track with detections[track.detection_index]."""
    cxcywh = xyxy_to_cxcywh(get_box(detections, track.detection_index))
    score = np.float64(detections[track.detection_index, 4])
    if config.use_reupdate:
        _reupdate_track(state, track, cxcywh, config)
    noise_scale = config.base_noise_scale + config.score_noise_gain * (1 - score)
    if config.outlier_threshold < np.inf:
        mahalanobis = kalman.compute_squared_mahalanobis(track.filter, cxcywh, config.motion_model, noise_scale)
        noise_scale *= np.sqrt(max(1.0, mahalanobis / config.outlier_threshold))
    kalman.update_state(track.filter, cxcywh, config.motion_model, noise_scale)
    if config.use_reupdate:
        kalman.copy_state(track.last_observed_state, track.filter)
        for age in range(HISTORY_LENGTH - 1, 0, -1):
            _write_history(track, age, get_box(track.observation_history, age - 1))
    _write_history(track, 0, cxcywh)
    track.score_trend = config.score_trend_weight * (score - track.score)
    track.score += config.score_ema_rate * (score - track.score)
    track.last_update_time = state.clock.now
    if track.last_update_time - track.start_time >= config.confirmation_seconds - _EPSILON:
        track.is_confirmed = True
    _vote_for_class(track, get_class_id(detections, track.detection_index))


@kernel
def update_embedding(
    track_embeddings: Array, track_index: int, embeddings: Array, detection_index: int, score: float, config: Record
) -> None:
    """Update a track's exponential moving average with a high-score detection's embedding."""
    if score < config.high_score_threshold:
        return
    rate = config.embedding_ema_rate
    if config.scale_embedding_rate_by_score:
        rate *= (score - config.high_score_threshold) / max(1 - config.high_score_threshold, _EPSILON)
    blend_rows(track_embeddings, track_index, 1 - rate, embeddings, detection_index, rate)


@kernel
def _compute_target_correlation(time_step: float, config: Record) -> float:
    """Return the target for the innovations' sign correlation.

    At a low frame rate, erratic motion reverses between frames, so even too little process noise gives no correlation.
    """
    target = config.target_innovation_correlation / (1 + time_step / _CORRELATION_SECONDS)
    target -= _LOW_RATE_CORRELATION_SLOPE * max(0.0, time_step - _LOW_RATE_STEP_SECONDS)
    return float(max(target, _MIN_TARGET_CORRELATION))


@kernel
def _compute_innovation_deficit(tracks: Array, detections: Array, config: Record) -> float:
    """Return 0 if the median innovation reaches `config.min_median_squared_innovation`, and up to 1 if none does."""
    vote_sum = 0
    vote_count = 0
    for track in tracks:
        if track.detection_index < 0 or track.last_update_time == track.start_time:  # without a velocity estimate
            continue
        cxcywh = xyxy_to_cxcywh(get_box(detections, track.detection_index))
        variance = kalman.compute_innovation_variance(track.filter, config.motion_model, TYPICAL_NOISE_SCALE)
        squared_innovations = kalman.compute_innovation(track.filter, cxcywh) ** 2 / variance
        for axis in range(4):
            vote_sum += 1 if squared_innovations[axis] < config.min_median_squared_innovation else -1
            vote_count += 1
    return max(0, vote_sum) / max(1, vote_count)


@kernel
def adapt_process_noise(state: Record, tracks: Array, detections: Array, config: Record) -> None:
    """Raise the process noise while successive innovations have the same sign, and lower it otherwise.

    Large innovations are no guide, because detector noise also causes them. But at a long time step, small ones show
    that the process noise is too high, even if they are correlated, as they are in a slow crowd.
    """
    sign_sum = 0.0
    sample_count = 0
    for track in tracks:
        if track.detection_index >= 0 and track.is_confirmed:
            centre_x = (detections[track.detection_index, 0] + detections[track.detection_index, 2]) / 2
            innovation_x = centre_x - track.filter.position[0]
            sign_sum += np.sign(innovation_x * track.last_innovation_x)
            sample_count += 1
            track.last_innovation_x = innovation_x
    if sample_count:
        rate = min(_MAX_NOISE_ADAPTATION_STEP, config.noise_adaptation_rate * state.time_step)
        target = _compute_target_correlation(state.time_step, config)
        error = sign_sum / sample_count - target
        if state.time_step > LONG_STEP_SECONDS:
            error -= _compute_innovation_deficit(tracks, detections, config)
        noise_scale = state.process_noise_scale * (1 + error * rate)
        state.process_noise_scale = min(_MAX_PROCESS_NOISE_SCALE, max(_MIN_PROCESS_NOISE_SCALE, noise_scale))


@kernel
def propagate_track(states: Array, tracks: Array, track_index: int, box: Box, configs: Array) -> None:
    """Give an unmatched track an xyxy `box` estimated from the image, or its predicted box if `box` is invalid."""
    track = tracks[track_index]
    if is_valid_box(box):
        write_box(track.propagated_cxcywh, xyxy_to_cxcywh(box))
        kalman.update_state(track.filter, track.propagated_cxcywh, configs[0].motion_model, CARRIED_NOISE_SCALE)
    else:
        write_box(track.propagated_cxcywh, to_box(track.filter.position))
    kalman.copy_state(track.last_observed_state, track.filter)
    _write_history(track, 0, to_box(track.propagated_cxcywh))
    track.detection_index = CARRIED_INDEX
    track.last_update_time = states[0].clock.now
