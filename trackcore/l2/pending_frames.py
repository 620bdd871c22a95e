"""The queue of frames that a refiner has received and not yet returned."""

import math
from collections import deque
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError, SnapshotError
from trackcore.snapshots.tables import deserialize_matrix, serialize_table
from trackcore.tracks import CARRIED, Tracks

if TYPE_CHECKING:
    from trackcore.masks.mask import Mask

DEFAULT_FPS = 30.0
_MAX_MASK_WIDTH = 1 << 16

type _StoredMask = tuple[int, int, int, float, object]  # L1 ID, left, top, score, patch


def check_tracks(tracks: object) -> None:
    if not isinstance(tracks, Tracks):
        raise InvalidInputError(f"tracks must be the result of Tracker.update, not {type(tracks).__name__}")


def get_tracker_fps(tracks: Tracks) -> float:
    observations = tracks.observations
    return DEFAULT_FPS if observations is None else observations.fps


class PendingFrames:
    """Keeps each frame's index, timestamp and masks, and attaches them to its refined tracks."""

    def __init__(self) -> None:
        self._frames: deque[tuple[int, float, dict[int, Mask]]] = deque()

    def __len__(self) -> int:
        return len(self._frames)

    def get_timestamp(self, position: int) -> float:
        """Return the timestamp, or NaN, of the frame at `position`: 0 is the oldest and -1 the newest."""
        return self._frames[position][1]

    def append(self, tracks: Tracks) -> None:
        timestamp = tracks.timestamp
        self._frames.append((tracks.frame_index, math.nan if timestamp is None else timestamp, tracks.masks.copy()))

    def pop_tracks(self, table: Array, l1_ids: Array) -> Tracks:
        """Remove the oldest frame, and return it with the refined `table`."""
        frame_index, timestamp, mask_by_l1_id = self._frames.popleft()
        tracks = Tracks(table, frame_index, timestamp, None, l1_ids)
        if mask_by_l1_id:
            is_carried = table["origin"] == CARRIED
            for track_id, l1_id in zip(tracks.ids[is_carried].tolist(), l1_ids[is_carried].tolist(), strict=True):
                if l1_id in mask_by_l1_id:
                    tracks.masks[track_id] = mask_by_l1_id[l1_id]
        return tracks

    def snapshot(self) -> list[list[object]]:
        return [
            [frame_index, None if math.isnan(timestamp) else timestamp, _serialize_masks(masks) if masks else []]
            for frame_index, timestamp, masks in self._frames
        ]

    @staticmethod
    def from_snapshot(snapshot: object, expected_count: int) -> PendingFrames:
        stored_frames = msgspec.convert(snapshot, list[tuple[int, float | None, list[_StoredMask]]])
        if len(stored_frames) != expected_count:
            raise SnapshotError(
                f"invalid refiner snapshot: pending_count={expected_count}, but it lists {len(stored_frames)} frames"
            )
        pending_frames = PendingFrames()
        for frame_index, timestamp, stored_masks in stored_frames:
            masks = _deserialize_masks(stored_masks) if stored_masks else {}
            pending_frames._frames.append((frame_index, math.nan if timestamp is None else timestamp, masks))
        return pending_frames


def _serialize_masks(masks: dict[int, Mask]) -> list[list[object]]:
    return [
        [l1_id, int(mask.left), int(mask.top), float(mask.score), serialize_table(mask.patch)]
        for l1_id, mask in masks.items()
    ]


def _deserialize_masks(stored_masks: list[_StoredMask]) -> dict[int, Mask]:
    from trackcore.masks.mask import Mask  # loads OpenCV, which tracking without images does not need

    return {
        l1_id: Mask(left, top, deserialize_matrix(patch, None, _MAX_MASK_WIDTH, np.uint8), score)
        for l1_id, left, top, score, patch in stored_masks
    }
