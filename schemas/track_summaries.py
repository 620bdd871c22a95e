"""Trails and best crops, which both the output files and the live view derive from events."""

from collections.abc import Iterable

from schemas.events import Crop, Tracks
from trackcore.vision.crop_selection import MAX_CROPS_PER_TRACK


def collect_trails(frames: Iterable[Tracks]) -> dict[int, list[tuple[float, float]]]:
    """Each track's foot points in pixels, in the order of `frames`."""
    trails: dict[int, list[tuple[float, float]]] = {}
    for frame in frames:
        for track_id, (left, _, right, bottom) in zip(frame.ids, frame.boxes, strict=True):
            trails.setdefault(track_id, []).append(((left + right) / 2, bottom))
    return trails


def select_best_crops(crops: Iterable[Crop]) -> list[Crop]:
    """At most MAX_CROPS_PER_TRACK of one track's crops, by descending quality."""
    return sorted(crops, key=lambda crop: -crop.quality)[:MAX_CROPS_PER_TRACK]
