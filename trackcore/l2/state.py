"""The state tables of the `link` refiner.

L1's tracks are split into tracklets at every missed frame and every ambiguous match. A final track is a chain of
tracklets. All positions are kept in the newest frame's pixels, so camera motion never enters a comparison.
"""

import math

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.clock import CLOCK_DTYPE, is_valid_clock
from trackcore.kernels.jit import Record
from trackcore.kernels.kalman import KALMAN_STATE_DTYPE

NO_INDEX = -1
MAX_INACTIVE_TRACK_COUNT = 1000  # tracks kept for relinking; the oldest expire first
HISTORY_SECONDS = 1.3  # of published points, kept for smoothing
MIN_NOISE_SCALE = 0.4  # the lower bound of a scene's measured noise scales

# The status of a tracklet.
PENDING = 0  # none of its points is published, so its predecessor may still change
FINALIZED = 1
EXPIRED = 2  # its successor is finalized, or it can no longer be linked

TRACKLET_POINT_DTYPE = np.dtype([
    ("time", "f8"),
    ("cxcywh", "f4", 4),
    ("score", "f4"),
    ("weight", "f4"),  # 1 / measurement_noise_scale ** 2
    ("previous_index", "i4"),  # the adjacent points of the chain
    ("next_index", "i4"),
    ("tracklet_index", "i4"),
    ("origin", "i2"),
    ("detection_number", "u2"),  # as in OBSERVATION_DTYPE
])  # fmt: skip

TRACKLET_DTYPE = np.dtype([
    ("start_time", "f8"),
    ("end_time", "f8"),
    ("l1_id", "i8"),
    ("track_id", "i8"),  # the published ID, or 0
    ("weighted_duration", "f8"),  # seconds observed, weighted by score
    ("last_confident_time", "f8"),  # when it last reached `min_end_score`
    ("gap_position_std", "f8"),  # of the predicted centre x at the start of its successor, in box widths
    ("first_point_index", "i4"),  # NO_INDEX once that point is discarded
    ("last_point_index", "i4"),
    ("next_output_index", "i4"),  # its first unpublished point
    ("previous_index", "i4"),  # the adjacent tracklets of the chain
    ("next_index", "i4"),
    ("class_id", "i4"),
    ("status", "i4"),
    ("is_confirmed", "i4"),
    ("backward_state", KALMAN_STATE_DTYPE),  # filtered backwards in time, to `start_time`
    ("forward_state", KALMAN_STATE_DTYPE),  # filtered forwards, to `end_time`
])  # fmt: skip

FRAME_DTYPE = np.dtype([
    ("time", "f8"),
    ("inverse_affine", "f8", (2, 3)),  # from the newest frame's pixels to this frame's
    ("first_point_index", "i8"),
])  # fmt: skip

LINKER_STATE_DTYPE = np.dtype([
    ("clock", CLOCK_DTYPE),
    ("process_noise_scale", "f8"),  # the scene's measured acceleration; 1 for pedestrians
    ("detector_noise_scale", "f8"),  # the scene's measured box jitter; 1 for a typical detector
    ("noise_sample_count", "f8"),  # in those two averages
    ("distance_scale", "f8"),  # multiplies embedding distances
    ("image_size", "f8", 2),  # width and height, or zeros if unknown
    ("next_id", "i8"),
    ("correction_count", "i8"),  # links so far between different L1 IDs
    ("point_count", "i8"),  # rows in use
    ("tracklet_count", "i8"),
    ("frame_count", "i8"),
    ("pending_frame_count", "i8"),  # the newest frames, not yet published
    ("unlinked_frame_count", "i8"),  # frames added since the last link assignment
])  # fmt: skip


def _is_in_range(values: Array, start: float | Array, stop: float | Array) -> bool:
    return bool(((start <= values) & (values < stop)).all())


def _has_ordered_links(table: Array) -> bool:
    """Return whether every `previous_index` points to an earlier row, and every `next_index` to a later one."""
    row_indices = np.arange(len(table))
    has_next = table["next_index"] != NO_INDEX
    return _is_in_range(table["previous_index"], NO_INDEX, row_indices) and _is_in_range(
        table["next_index"][has_next], row_indices[has_next] + 1, len(table)
    )


def find_invalid_field(state: Record, frames: Array, points: Array, tracklets: Array) -> str | None:
    """Name a field whose values would lead a kernel out of the tables or into an endless loop, if there is one."""
    point_counts = np.diff(frames["first_point_index"], prepend=0, append=len(points))
    pending_tracklets = tracklets[tracklets["status"] == PENDING]
    is_valid_by_field = {
        "clock": is_valid_clock(state["clock"]),
        "pending_frame_count": 0 <= state["pending_frame_count"] <= len(frames),
        "frames.first_point_index": _is_in_range(point_counts, 0, math.inf),
        "points.tracklet_index": _is_in_range(points["tracklet_index"], NO_INDEX, len(tracklets)),
        "points.origin": _is_in_range(points["origin"], 0, 2),
        "points.previous_index or next_index": _has_ordered_links(points),
        "tracklets.previous_index or next_index": _has_ordered_links(tracklets),
        "tracklets.next_output_index": _is_in_range(tracklets["next_output_index"], NO_INDEX, len(points)),
    }
    for name in ("first_point_index", "last_point_index"):
        is_valid_by_field[f"tracklets.{name}"] = _is_in_range(tracklets[name], NO_INDEX, len(points)) and _is_in_range(
            pending_tracklets[name], 0, len(points)
        )
    return next((name for name, is_valid in is_valid_by_field.items() if not is_valid), None)
