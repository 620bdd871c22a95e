"""The per-frame kernel: remove, predict, associate, update, initiate, and write the output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.clock import advance_clock
from trackcore.kernels.geometry import compute_iou, cxcywh_to_xyxy, get_box, is_cut_affine, is_valid_box, write_box
from trackcore.kernels.jit import Record, kernel
from trackcore.kernels.spatial_grid import Grid, query_grid
from trackcore.l1.association import associate_detections, get_class_id
from trackcore.l1.common_motion import adopt_neighbour_velocity, compensate_camera_shift
from trackcore.l1.lifecycle import (
    adapt_process_noise,
    initiate_track,
    predict_tracks,
    remove_expired_tracks,
    update_embedding,
    update_track,
)
from trackcore.l1.state import (
    CARRIED_INDEX,
    HIGH_SCORE,
    IGNORED,
    LOW_SCORE,
    MATCHED,
    UNMATCHED_INDEX,
    ScratchBuffers,
    select_detections,
)
from trackcore.tracks import CARRIED, DETECTED
from trackcore.vision.embeddings import blend_rows

MAX_DETECTION_COUNT = 10_000  # per frame

# Error codes of `track_frame`.
INVALID_SCORES = -1
NORMALIZED_BOXES = -2
CAPACITY_EXCEEDED = -3

# If no box of a frame exceeds these, its coordinates are fractions of the image instead of pixels.
_MAX_NORMALIZED_HEIGHT = 1.1
_MAX_NORMALIZED_COORDINATE = 1.5


class EngineBuffers(NamedTuple):
    """The arrays that `track_frame` gets on every frame."""

    states: Array
    tracks: Array
    track_embeddings: Array
    configs: Array
    passes: Array
    scratch: ScratchBuffers
    output_tracks: Array
    output_observations: Array


@kernel
def _classify_detections(state: Record, detections: Array, config: Record, scratch: ScratchBuffers) -> int:
    """Set each detection's status in `scratch`. Returns 0, or an error code."""
    dropped_count = 0
    max_height = max_coordinate = 0.0
    for index in range(len(detections)):
        box = get_box(detections, index)
        score = detections[index, 4]
        has_valid_class = detections.shape[1] == 5 or abs(detections[index, 5]) < 2**31
        scratch.detection_statuses[index] = IGNORED
        if not (is_valid_box(box) and np.isfinite(score) and has_valid_class):
            dropped_count += 1
        elif not 0 <= score <= 1:
            return INVALID_SCORES
        elif score >= config.low_score_threshold:
            is_high = score >= np.float32(config.high_score_threshold)  # a float32 score of 0.7 is below 0.7
            scratch.detection_statuses[index] = HIGH_SCORE if is_high else LOW_SCORE
            max_height = max(max_height, box[3] - box[1])
            max_coordinate = max(max_coordinate, box[2], box[3])
    if 0 < max_height <= _MAX_NORMALIZED_HEIGHT and max_coordinate <= _MAX_NORMALIZED_COORDINATE:
        return NORMALIZED_BOXES
    state.dropped_count += dropped_count
    return 0


@kernel
def _overlaps_matched_detection(
    detections: Array, detection_index: int, scratch: ScratchBuffers, grid: Grid, max_iou: float
) -> bool:
    box = get_box(detections, detection_index)
    candidate_count = query_grid(grid, scratch.grid_buffers, box, scratch.detection_indices)
    for other_index in scratch.detection_indices[:candidate_count]:
        if (
            get_class_id(detections, other_index) == get_class_id(detections, detection_index)
            and compute_iou(box, get_box(detections, other_index)) > max_iou
        ):
            return True
    return False


@kernel
def _initiate_tracks(
    state: Record,
    tracks: Array,
    track_embeddings: Array,
    detections: Array,
    embeddings: Array,
    scratch: ScratchBuffers,
    config: Record,
    is_confirmed: bool,
) -> None:
    """Start a track on each unmatched detection that has a high enough score, and is no duplicate of a matched one."""
    min_score = np.float32(config.new_track_threshold)
    candidate_count = 0
    for index in range(len(detections)):
        scratch.selected_indices[np.uint64(candidate_count)] = index
        candidate_count += (scratch.detection_statuses[index] == HIGH_SCORE) & (detections[index, 4] >= min_score)
    if candidate_count == 0:
        return
    earlier_tracks = tracks[: state.track_count]
    matched_grid = select_detections(scratch, detections, MATCHED)
    for index in scratch.selected_indices[:candidate_count]:
        max_iou = config.max_new_track_iou
        if max_iou < 1 and _overlaps_matched_detection(detections, index, scratch, matched_grid, max_iou):
            continue
        track_embeddings[state.track_count] = 0
        if len(embeddings):
            blend_rows(track_embeddings, state.track_count, 0.0, embeddings, index, 1.0)
        track = tracks[state.track_count]
        initiate_track(state, track, detections, index, config)
        track.is_confirmed = is_confirmed
        if config.use_common_motion:
            adopt_neighbour_velocity(track, earlier_tracks)


@kernel
def begin_frame(
    states: Array, tracks: Array, track_embeddings: Array, configs: Array, affine: Array, timestamp: float
) -> None:
    """Advance the clock, remove the expired tracks and predict the others, which leaves them all unmatched.

    A hard cut removes every track.
    """
    state = states[0]
    config = configs[0]
    state.time_step = advance_clock(state.clock, timestamp, config.max_age_seconds)
    state.camera_shift[:] = 0
    if is_cut_affine(affine):
        state.track_count = 0
    remove_expired_tracks(state, tracks, track_embeddings, config)
    predict_tracks(state, tracks[: state.track_count], affine, config)


@kernel
def write_output(
    states: Array,
    tracks: Array,
    detections: Array,
    configs: Array,
    output_tracks: Array,
    output_observations: Array,
    start: int,
) -> tuple[int, int]:
    """Write this frame from row `start` of both outputs, and return the row at which each now ends.

    Every track with a box gets an OBSERVATION_DTYPE row. The confirmed ones also get a TRACKS_DTYPE row.
    """
    track_stop = observation_stop = start
    use_detection_boxes = configs[0].output_detection_boxes
    for track in tracks[: states[0].track_count]:
        detection_index = track.detection_index
        if detection_index == UNMATCHED_INDEX:
            continue
        if detection_index == CARRIED_INDEX:
            origin = CARRIED
            score = track.score
            box = cxcywh_to_xyxy(track.propagated_cxcywh)
            detection_index = -1
        else:
            origin = DETECTED
            score = detections[detection_index, 4]
            box = get_box(detections, detection_index)
        observation = output_observations[observation_stop]
        observation_stop += 1
        observation.id = track.id
        write_box(observation.box, box)
        observation.score = score
        observation.match_margin = track.match_margin
        observation.class_id = track.class_id
        observation.origin = origin
        observation.is_confirmed = track.is_confirmed != 0
        observation.detection_number = detection_index + 1
        if track.is_confirmed:
            if origin == DETECTED and not use_detection_boxes:
                box = cxcywh_to_xyxy(track.filter.position)
            row = output_tracks[track_stop]
            track_stop += 1
            row.id = track.id
            write_box(row.box, box)
            row.score = score
            row.label = track.class_id
            row.origin = origin
            row.source = detection_index
    return track_stop, observation_stop


@kernel
def track_frame(
    buffers: Sequence[EngineBuffers],
    output_start: int,
    detections: Array,
    embeddings: Array,
    affine: Array,
    timestamp: float,
) -> tuple[int, int, bool]:
    """Track one frame. `buffers` is bound by `compile_bindable`. `embeddings` and `affine` may be empty.

    Returns the result of `write_output`, and whether the boxes showed a camera shift. If the first value is negative,
    it is an error code and no state has changed.
    """
    states, tracks, track_embeddings, configs, passes, scratch, output_tracks, output_observations = buffers[0]
    state = states[0]
    config = configs[0]
    if len(detections) > min(len(tracks) - state.track_count, len(output_tracks) - output_start, MAX_DETECTION_COUNT):
        return CAPACITY_EXCEEDED, 0, False
    if len(embeddings) and embeddings.shape[1] != track_embeddings.shape[1]:
        return CAPACITY_EXCEEDED, 0, False
    error_code = _classify_detections(state, detections, config, scratch)
    if error_code:
        return error_code, 0, False
    is_first_frame = state.clock.now == 0 or is_cut_affine(affine)
    begin_frame(states, tracks, track_embeddings, configs, affine, timestamp)
    active_tracks = tracks[: state.track_count]

    if config.use_common_motion and len(affine) == 0:
        compensate_camera_shift(state, active_tracks, detections, scratch, config.motion_model)
    for pass_config in passes:
        associate_detections(
            state, active_tracks, track_embeddings, detections, embeddings, scratch, pass_config, config
        )
    if config.noise_adaptation_rate:
        adapt_process_noise(state, active_tracks, detections, config)
    for track_index in range(len(active_tracks)):
        track = active_tracks[track_index]
        if track.detection_index >= 0:
            update_track(state, track, detections, config)
            if len(embeddings):
                score = detections[track.detection_index, 4]
                update_embedding(track_embeddings, track_index, embeddings, track.detection_index, score, config)

    _initiate_tracks(state, tracks, track_embeddings, detections, embeddings, scratch, config, is_first_frame)
    stops = write_output(states, tracks, detections, configs, output_tracks, output_observations, output_start)
    return stops[0], stops[1], state.camera_shift[0] != 0 or state.camera_shift[1] != 0
