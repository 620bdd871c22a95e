"""Selecting the best few crops of each track."""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import SnapshotError
from trackcore.kernels.geometry import compute_ioa_matrix
from trackcore.tracks import DETECTED, Tracks
from trackcore.vision.images import Region, crop_image, pad_and_clip_box, resize_to_max_side

MAX_CROPS_PER_TRACK = 3
MAX_CROP_SIDE = 192  # pixels
_IOA_BLOCK_ROWS = 256  # a whole matrix of 10,000 boxes would take 800 MB
_MAX_CROPS_PER_FRAME = 16
_SELECTION_INTERVAL_SECONDS = 0.4
_TRACK_TIMEOUT_SECONDS = 5.0
_MIN_IMPROVEMENT_FACTOR = 1.1  # over the lowest quality among a track's best crops
_MIN_EXPECTED_GAIN = 0.05
_HALF_SHARPNESS_STD = 12.0  # the standard deviation of the Laplacian at which sharpness is 0.5


class SelectedCrop(NamedTuple):
    track_index: int
    quality: float  # from 0 to 1
    region: Region
    image: Array  # RGB, at most MAX_CROP_SIDE a side


@dataclass
class _CropHistory:
    last_seen_time: float = 0.0
    best_qualities: list[float] = field(default_factory=lambda: [0.0] * MAX_CROPS_PER_TRACK)  # ascending


class CropSelector:
    """One camera's record of the best crop qualities of each track."""

    def __init__(self) -> None:
        self._last_selection_time = -np.inf
        self._history_by_id: dict[int, _CropHistory] = {}

    def is_due(self, now: float) -> bool:
        return now - self._last_selection_time >= _SELECTION_INTERVAL_SECONDS

    def select_crops(self, tracks: Tracks, image: Array, frame_width: int, now: float) -> list[SelectedCrop]:
        """Return the crops that improve on their track's best. `frame_width` is the image's in track-box pixels."""
        self._last_selection_time = now
        histories = self._update_histories(tracks.ids.tolist(), now)
        boxes = tracks.boxes * (image.shape[1] / frame_width)
        max_qualities = _compute_max_qualities(tracks, boxes, image)
        required_qualities = _MIN_IMPROVEMENT_FACTOR * np.array([history.best_qualities[0] for history in histories])
        expected_gains = max_qualities - required_qualities
        candidate_count = min(_MAX_CROPS_PER_FRAME, int(np.count_nonzero(expected_gains > _MIN_EXPECTED_GAIN)))
        crops = []
        for index in np.argsort(-expected_gains, kind="stable")[:candidate_count].tolist():
            region = pad_and_clip_box(boxes[index], 0, 0, image)
            crop = resize_to_max_side(crop_image(image, region), MAX_CROP_SIDE, cv2.INTER_AREA)
            quality = round(float(max_qualities[index]) * _compute_sharpness_factor(crop), 4)
            if quality > required_qualities[index]:
                history = histories[index]
                history.best_qualities = sorted([*history.best_qualities[1:], quality])
                crops.append(SelectedCrop(index, quality, region, crop))
        return crops

    def _update_histories(self, track_ids: list[int], now: float) -> list[_CropHistory]:
        """Return the histories of `track_ids`, and drop those that have timed out."""
        histories = [self._history_by_id.setdefault(track_id, _CropHistory()) for track_id in track_ids]
        for history in histories:
            history.last_seen_time = now
        self._history_by_id = {
            track_id: history
            for track_id, history in self._history_by_id.items()
            if now - history.last_seen_time < _TRACK_TIMEOUT_SECONDS
        }
        return histories

    def snapshot(self) -> list[object]:
        rows = [
            [track_id, history.last_seen_time, *history.best_qualities]
            for track_id, history in self._history_by_id.items()
        ]
        return [float(self._last_selection_time), rows]

    def restore(self, snapshot: list[object]) -> None:
        self._last_selection_time, rows = msgspec.convert(snapshot, tuple[float, list[list[float]]])
        if any(len(row) != 2 + MAX_CROPS_PER_TRACK for row in rows):
            raise SnapshotError(f"invalid crop snapshot: each row must hold {2 + MAX_CROPS_PER_TRACK} values")
        self._history_by_id = {int(track_id): _CropHistory(time, qualities) for track_id, time, *qualities in rows}


def _compute_max_qualities(tracks: Tracks, boxes: Array, image: Array) -> Array:
    """Return the quality that each track's crop has if it is perfectly sharp. It is 0 for an undetected track."""
    height, width = image.shape[:2]
    blocks = np.split(boxes, range(_IOA_BLOCK_ROWS, len(boxes), _IOA_BLOCK_ROWS))
    ioa_sums = np.concatenate([compute_ioa_matrix(block, boxes).sum(axis=1) for block in blocks])
    occlusion_ratios = (ioa_sums - 1).clip(0, 1)
    inside_ratios = compute_ioa_matrix(boxes, np.array([[1.0, 1.0, width - 1, height - 1]]))[:, 0]
    size_factors = np.sqrt(((boxes[:, 3] - boxes[:, 1]) / MAX_CROP_SIDE).clip(0, 1))
    qualities = tracks.scores * size_factors * (inside_ratios * (1 - occlusion_ratios)) ** 2
    return np.where(tracks.table["origin"] == DETECTED, qualities, 0)


def _compute_sharpness_factor(crop: Array) -> float:
    """Return a factor from 0.8 for a flat crop to 1 for a sharp one."""
    laplacian = cv2.Laplacian(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.CV_16S)
    laplacian_std = float(cv2.meanStdDev(laplacian)[1].item())
    return 0.8 + 0.2 * laplacian_std / (laplacian_std + _HALF_SHARPNESS_STD)
