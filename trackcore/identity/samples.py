"""A sample is the mean box of one camera's track in one time slot. Samples are the unit of association."""

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.messages import BOX_FIELDS

POINT_INTERVAL_SECONDS = 0.2  # between the points of a report, when frames are more frequent than that
MAX_POINT_GAP_SECONDS = 0.39  # points of a track that are further apart have no frame of that track between them
SLOT_SECONDS = 0.25
SLOTS_PER_STEP = 4
STEP_SECONDS = SLOTS_PER_STEP * SLOT_SECONDS  # between decisions
_SLOT_MARGIN_SECONDS = 0.001  # keeps frames at round times, such as 0.5, clear of the slot boundaries

SAMPLE_DTYPE = np.dtype([
    ("track_key", "<i8"),
    ("slot", "<i8"),
    ("target_key", "<i8"),  # the target of the latest association, or 0
    ("start_time", "<f8"),  # of the first point, in site time
    ("camera_start_time", "<f8"),  # the same on the camera's clock
    ("duration", "<f4"),  # seconds from the first point to the last
    ("foot_x", "<f4"),
    ("foot_y", "<f4"),
    ("height", "<f4"),
    ("width", "<f4"),
    ("score", "<f4"),
    ("point_count", "<f4"),
])  # fmt: skip


def get_slots(times: Array | float) -> Array:
    return np.floor((np.asarray(times) + _SLOT_MARGIN_SECONDS) / SLOT_SECONDS).astype(np.int64)


def get_slot_start_times(slots: Array) -> Array:
    return slots * SLOT_SECONDS - _SLOT_MARGIN_SECONDS


def create_samples(
    track_keys: Array, points: Array, clock_offset: float, first_open_slot: int, slot_stride: int = 1
) -> Array:
    """Average a report's `points` by track and slot. Late points go to `first_open_slot`, and keep their times.

    Only every `slot_stride`-th slot is used, and covers those after it.
    """
    samples = np.zeros(len(points), SAMPLE_DTYPE)
    samples["track_key"] = track_keys
    samples["camera_start_time"] = points["time"]
    samples["start_time"] = points["time"] + clock_offset
    samples["slot"] = np.maximum(get_slots(samples["start_time"]) // slot_stride * slot_stride, first_open_slot)
    samples["point_count"] = 1
    for name in BOX_FIELDS:
        samples[name] = points[name]
    return merge_samples(samples)


def merge_samples(samples: Array) -> Array:
    """Return one sample for each track and slot, sorted by track and then by slot."""
    if len(samples) == 0:
        return samples
    samples = samples[np.lexsort((samples["start_time"], samples["slot"], samples["track_key"]))]
    is_new_group = (np.diff(samples["track_key"]) != 0) | (np.diff(samples["slot"]) != 0)
    starts = np.concatenate([[0], np.flatnonzero(is_new_group) + 1])
    merged = samples[starts]
    point_counts = samples["point_count"].astype(float)
    merged["point_count"] = np.add.reduceat(point_counts, starts)
    merged["duration"] = np.maximum.reduceat(get_end_times(samples), starts) - merged["start_time"]
    for name in BOX_FIELDS:
        merged[name] = np.add.reduceat(samples[name] * point_counts, starts) / merged["point_count"]
    return merged


def get_end_times(samples: Array) -> Array:
    return samples["start_time"] + samples["duration"]


def compute_evidence(samples: Array, slot_stride: int) -> Array:
    """Return the score-weighted seconds for which each sample shows its track.

    `slot_stride` is the usual number of slots between samples. At a low frame rate, one point stands for all of them.
    """
    point_seconds = np.where(samples["duration"] == 0, (slot_stride - 1) * SLOT_SECONDS, 0) + POINT_INTERVAL_SECONDS
    return np.minimum(samples["point_count"] * point_seconds, samples["duration"] + point_seconds) * samples["score"]
