"""The table layouts of snapshot version 1, and migrations to the current format.

Version 1 stored bare `tobytes()`. The layouts below are frozen: never change their order, formats or shapes. Their
names are the current ones, because the reader matches fields by name.
"""

from collections.abc import Sequence

import numpy as np

from trackcore.snapshots.header import Snapshot, create_header
from trackcore.snapshots.tables import StoredTable, decode_table, serialize_table

_CLOCK_V1 = np.dtype([("now", "<f8"), ("timestamp", "<f8"), ("frame_period", "<f8")])

_KALMAN_STATE_V1 = np.dtype([
    ("position", "<f8", 4), ("velocity", "<f8", 4),
    ("position_variance", "<f8", 4), ("cross_covariance", "<f8", 4), ("velocity_variance", "<f8", 4),
])  # fmt: skip

TRACKER_STATE_V1 = np.dtype([
    ("clock", _CLOCK_V1), ("time_step", "<f8"), ("process_noise_scale", "<f8"), ("distance_scale", "<f8"),
    ("track_count", "<i8"), ("next_id", "<i8"), ("dropped_count", "<i8"),
])  # fmt: skip

TRACK_V1 = np.dtype([
    ("filter", _KALMAN_STATE_V1), ("id", "<i8"), ("start_time", "<f8"), ("last_update_time", "<f8"),
    ("score", "<f8"), ("score_trend", "<f8"), ("last_innovation_x", "<f8"), ("match_margin", "<f8"),
    ("propagated_cxcywh", "<f8", 4), ("observation_history", "<f8", (4, 4)), ("last_observed_state", _KALMAN_STATE_V1),
    ("detection_index", "<i4"), ("class_id", "<i4"), ("class_vote_count", "<i4"), ("is_confirmed", "<i4"),
])  # fmt: skip

TRACKS_V1 = np.dtype([
    ("id", "<i8"), ("box", "<f8", 4), ("score", "<f8"), ("label", "<i4"), ("origin", "<i4"), ("source", "<i8"),
])  # fmt: skip

# Events still carry this layout. Version 1 wrote 0, which means unknown, in `detection_number`.
OBSERVATION_V1 = np.dtype([
    ("id", "<i8"), ("box", "<f4", 4), ("score", "<f4"), ("match_margin", "<f4"), ("class_id", "<i4"),
    ("origin", "u1"), ("is_confirmed", "?"), ("detection_number", "<u2"),
])  # fmt: skip

LINKER_STATE_V1 = np.dtype([
    ("clock", _CLOCK_V1), ("process_noise_scale", "<f8"), ("detector_noise_scale", "<f8"),
    ("noise_sample_count", "<f8"), ("distance_scale", "<f8"), ("next_id", "<i8"), ("correction_count", "<i8"),
    ("point_count", "<i8"), ("tracklet_count", "<i8"), ("frame_count", "<i8"),
    ("pending_frame_count", "<i8"), ("unlinked_frame_count", "<i8"),
])  # fmt: skip

FRAME_V1 = np.dtype([("time", "<f8"), ("inverse_affine", "<f8", (2, 3)), ("first_point_index", "<i8")])

# Version 1's `origin` was an int32 below 3. Its upper half, always 0, reads as an unknown `detection_number`.
TRACKLET_POINT_V1 = np.dtype([
    ("time", "<f8"), ("cxcywh", "<f4", 4), ("score", "<f4"), ("weight", "<f4"), ("previous_index", "<i4"),
    ("next_index", "<i4"), ("tracklet_index", "<i4"), ("origin", "<i2"), ("detection_number", "<u2"),
])  # fmt: skip

TRACKLET_V1 = np.dtype([
    ("start_time", "<f8"), ("end_time", "<f8"), ("l1_id", "<i8"), ("track_id", "<i8"), ("weighted_duration", "<f8"),
    ("last_confident_time", "<f8"), ("gap_position_std", "<f8"), ("first_point_index", "<i4"),
    ("last_point_index", "<i4"), ("next_output_index", "<i4"), ("previous_index", "<i4"), ("next_index", "<i4"),
    ("class_id", "<i4"), ("status", "<i4"), ("is_confirmed", "<i4"),
    ("backward_state", _KALMAN_STATE_V1), ("forward_state", _KALMAN_STATE_V1),
])  # fmt: skip


def is_version_1(snapshot: object) -> bool:
    return isinstance(snapshot, dict) and "version" not in snapshot


def _migrate_table(data: bytes, dtype: np.dtype[np.void]) -> StoredTable:
    return serialize_table(decode_table(data, dtype, -1))


def _migrate_embeddings(data: bytes, row_count: int) -> StoredTable:
    column_count = len(data) // max(1, 4 * row_count)
    return serialize_table(decode_table(data, "<f4", row_count, column_count))


def _migrate_box_tracker(snapshot: Snapshot) -> Snapshot:
    states = decode_table(snapshot["state"], TRACKER_STATE_V1, 1)
    clock = states[0]["clock"]
    return {
        "state": serialize_table(states),
        "tracks": _migrate_table(snapshot["tracks"], TRACK_V1),
        "embeddings": _migrate_embeddings(snapshot["looks"], int(states[0]["track_count"])),
        # Version 1 did not count frames. This estimate is exact at a constant frame rate.
        "frame_count": round(clock["now"] / clock["frame_period"]),
    }


def migrate_tracker(snapshot: Snapshot, name: str) -> Snapshot:
    """Version 1 did not record the tracker's name, so the snapshot is taken to be `name`'s."""
    masks = snapshot.get("masks")
    if masks:
        masks = {**masks, "last": _migrate_table(masks["last"], TRACKS_V1)}
    return {**create_header("tracker", name), "boxes": _migrate_box_tracker(snapshot["boxes"]), "masks": masks}


def migrate_refiner(
    name: str, stored: Snapshot, id_offset: int, max_id: int, pending_frames: Sequence[tuple[int, float]]
) -> Snapshot:
    """Build a refiner's snapshot from the parts of a version 1 l2 stage's state.

    Args:
        name: The refiner's mode.
        stored: The state of a "link" or "window" refiner; unused for "off".
        id_offset, max_id: The state of an "off" refiner. They are equal before its first track.
        pending_frames: The (frame_index, timestamp) of each pending frame.
    """
    snapshot = create_header("refiner", name)
    snapshot["pending"] = [[frame_index, timestamp, []] for frame_index, timestamp in pending_frames]
    if name == "link":
        states = decode_table(stored["state"], LINKER_STATE_V1, 1)
        snapshot["state"] = serialize_table(states)
        snapshot["frames"] = _migrate_table(stored["frames"], FRAME_V1)
        snapshot["points"] = _migrate_table(stored["sightings"], TRACKLET_POINT_V1)
        snapshot["tracklets"] = _migrate_table(stored["tracklets"], TRACKLET_V1)
        snapshot["embeddings"] = _migrate_embeddings(stored["looks"], int(states[0]["tracklet_count"]))
    elif name == "window":
        snapshot["tracker_state"] = _migrate_box_tracker(stored["second"])
        snapshot["tables"] = [_migrate_table(data, TRACKS_V1) for data in stored["frames"]]
        snapshot["id_by_l1_id"] = stored["names"]
        snapshot["last_output_times"] = []
        snapshot["clock"] = None
    else:
        snapshot["next_id"] = max_id + 1
        snapshot["offsets"] = [] if id_offset == max_id else [[0, id_offset]]
        snapshot["id_overrides"] = []
    return snapshot
