"""The engine's state: one record for the tracker, and one per track in order of creation."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.assignment import COLUMN_DTYPE, EDGE_DTYPE, ROW_DTYPE
from trackcore.kernels.clock import CLOCK_DTYPE
from trackcore.kernels.jit import kernel
from trackcore.kernels.kalman import KALMAN_STATE_DTYPE
from trackcore.kernels.simd import LANE_COUNT
from trackcore.kernels.spatial_grid import Grid, GridBuffers, create_grid_buffers, fill_grid

HISTORY_LENGTH = 4  # matched detections kept per track, to measure its direction
MAX_CANDIDATES_PER_TRACK = 32
MAX_SHIFT_CANDIDATES = 512
PAIR_BLOCK_SIZE = 256  # candidate pairs that are scored together, apart from the rest of the last track's
LONG_STEP_SECONDS = 0.15  # over a longer time step, motion causes more of an innovation than detector noise does
TYPICAL_NOISE_SCALE = 1.3  # the measurement noise scale of a typical high-score detection

# Values of `detection_index` for a track without a detection in this frame.
UNMATCHED_INDEX = -1
CARRIED_INDEX = -2

# The status of a detection during a frame.
IGNORED, LOW_SCORE, HIGH_SCORE, MATCHED = range(4)

TRACK_DTYPE = np.dtype([
    ("filter", KALMAN_STATE_DTYPE),
    ("id", "i8"),
    ("start_time", "f8"),
    ("last_update_time", "f8"),  # when it was last matched or propagated
    ("score", "f8"),
    ("score_trend", "f8"),  # the predicted change of the score
    ("last_innovation_x", "f8"),  # the last detection's centre x minus its prediction
    ("match_margin", "f8"),  # the affinity of this frame's match minus that of the best competing pair
    ("propagated_cxcywh", "f8", 4),  # this frame's box, if `detection_index` is CARRIED_INDEX
    ("observation_history", "f8", (HISTORY_LENGTH, 4)),  # cxcywh, newest first
    ("last_observed_state", KALMAN_STATE_DTYPE),  # the filter at `last_update_time`
    ("detection_index", "i4"),  # in this frame
    ("class_id", "i4"),
    ("class_vote_count", "i4"),  # the lead of `class_id` in a majority vote
    ("is_confirmed", "i4"),
])  # fmt: skip

TRACKER_STATE_DTYPE = np.dtype([
    ("clock", CLOCK_DTYPE),
    ("time_step", "f8"),  # seconds since the previous frame
    ("process_noise_scale", "f8"),
    ("distance_scale", "f8"),  # multiplies embedding distances
    ("track_count", "i8"),
    ("next_id", "i8"),
    ("dropped_count", "i8"),  # invalid detections and camera motions so far
    ("camera_shift", "f8", 2),  # x and y pixels in this frame, as estimated from the boxes
    ("camera_speed_variance", "f8", 2),  # the moving average of its square, in (box heights per second) ** 2
])  # fmt: skip
OPTIONAL_STATE_FIELDS = ("camera_shift", "camera_speed_variance")  # older snapshots lack them

# The camera shift that would put one track on one detection.
_SHIFT_CANDIDATE_DTYPE = np.dtype([
    ("track_index", "i8"),
    ("x", "f8"),
    ("y", "f8"),
    ("x_precision", "f8"),
    ("y_precision", "f8"),
    ("log_odds", "f8"),  # of the match, given that shift
])  # fmt: skip

_QUERY_LENGTH = 20
_TOP_TWO_FIELDS = [("best", "f8"), ("second_best", "f8")]  # among the edges of one track or detection
_ROW_DTYPE = np.dtype(ROW_DTYPE.descr + _TOP_TWO_FIELDS)
_COLUMN_DTYPE = np.dtype(COLUMN_DTYPE.descr + _TOP_TWO_FIELDS)


class ScratchBuffers(NamedTuple):
    """Preallocated memory for one frame's work. It holds no state between frames."""

    detection_statuses: Array
    detection_indices: Array
    grid_buffers: GridBuffers
    selected_indices: Array  # of the tracks that take part in a pass, or of the detections that may start one
    queries: Array  # per track: the rows of four values that a pass compares with the detections
    pair_indices: Array  # (2, capacity): each candidate pair's track and detection
    pair_values: Array  # (3, capacity)
    edges: Array
    similarities: Array  # of the embeddings, per edge
    rows: Array  # the solver's, per track
    columns: Array  # the solver's, per detection
    shift_candidates: Array


def create_scratch_buffers(capacity: int) -> ScratchBuffers:
    """Allocate buffers for `capacity` tracks and as many detections."""
    pair_capacity = PAIR_BLOCK_SIZE + capacity + 2 * LANE_COUNT
    return ScratchBuffers(
        detection_statuses=np.empty(capacity, np.int8),
        detection_indices=np.empty(capacity, np.uint32),
        grid_buffers=create_grid_buffers(capacity),
        selected_indices=np.empty(capacity, np.uint32),
        queries=np.empty((capacity, _QUERY_LENGTH)),
        pair_indices=np.empty((2, pair_capacity), np.uint32),
        pair_values=np.empty((3, pair_capacity)),
        edges=np.empty(capacity * MAX_CANDIDATES_PER_TRACK, EDGE_DTYPE),
        similarities=np.empty(capacity * MAX_CANDIDATES_PER_TRACK),
        rows=np.empty(capacity, _ROW_DTYPE),
        columns=np.empty(capacity, _COLUMN_DTYPE),
        shift_candidates=np.empty(MAX_SHIFT_CANDIDATES, _SHIFT_CANDIDATE_DTYPE),
    )


@kernel
def select_detections(scratch: ScratchBuffers, detections: Array, status: int) -> Grid:
    """Return a grid of the detections with `status`. It replaces the previous one."""
    selected_count = 0
    for detection_index in range(len(detections)):
        scratch.detection_indices[np.uint64(selected_count)] = detection_index
        selected_count += scratch.detection_statuses[detection_index] == status
    return fill_grid(detections, scratch.detection_indices[:selected_count], scratch.grid_buffers)
