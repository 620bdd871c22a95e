"""The input of calibration: one camera's tracks, subsampled and of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array

SAMPLE_PERIOD_SECONDS = 0.2
MAX_ROW_COUNT = 100_000  # per camera: half an hour with ten people in view
MAX_FRAME_COUNT = 50_000  # per camera, of the frames that have a box
MAX_EMBEDDING_COUNT = 2_000  # per camera

TRACK_ROW_DTYPE = np.dtype([("time", "f8"), ("track_id", "i8"), ("box", "f4", 4)])  # box: x1, y1, x2, y2 in pixels


@dataclass(frozen=True)
class CameraTracks:
    """What one camera saw between `start_time` and `end_time`, in seconds on its own clock."""

    width: int
    height: int
    start_time: float
    end_time: float
    frame_period: float  # seconds between two sampled frames
    rows: Array  # TRACK_ROW_DTYPE, ordered by time
    embeddings: dict[int, Array] = field(default_factory=dict)  # by track ID


class TrackRecorder:
    """Accumulates one camera's tracks, at most one frame per SAMPLE_PERIOD_SECONDS, until it is full."""

    def __init__(self, width: int, height: int, fps: float) -> None:
        self.width = width
        self.height = height
        self._frame_period = float(np.ceil(0.95 * SAMPLE_PERIOD_SECONDS * fps) / fps)
        self._start_time = np.inf
        self._end_time = -np.inf
        self._frames: list[bytes] = []
        self._row_count = 0
        self._embeddings: dict[int, Array] = {}

    @property
    def recorded_seconds(self) -> float:
        return max(self._end_time - self._start_time, 0.0)

    @property
    def is_full(self) -> bool:
        return self._row_count >= MAX_ROW_COUNT or len(self._frames) >= MAX_FRAME_COUNT

    def add_frame(self, time: float, track_ids: Sequence[int], boxes: ArrayLike) -> None:
        """Records the (n,) `track_ids` and (n, 4) `boxes` of a frame, unless `time` is too soon after the last one."""
        if self.is_full or time < self._end_time + 0.95 * SAMPLE_PERIOD_SECONDS:
            return
        self._start_time = min(self._start_time, time)
        self._end_time = time
        rows = np.empty(len(track_ids), TRACK_ROW_DTYPE)
        rows["time"] = time
        rows["track_id"] = track_ids
        rows["box"] = np.reshape(boxes, (-1, 4))
        rows = rows[np.isfinite(rows["box"]).all(axis=1) & (rows["box"][:, 2:] > rows["box"][:, :2]).all(axis=1)]
        if len(rows):
            self._frames.append(rows.tobytes())
            self._row_count += len(rows)

    def add_embedding(self, track_id: int, embedding: Array) -> None:
        """Adds to the summed appearance vector of a track, if it is among the first MAX_EMBEDDING_COUNT."""
        if track_id in self._embeddings:
            self._embeddings[track_id] += embedding
        elif len(self._embeddings) < MAX_EMBEDDING_COUNT:
            self._embeddings[track_id] = embedding.astype(np.float32)

    def get_tracks(self) -> CameraTracks:
        rows = np.frombuffer(b"".join(self._frames), TRACK_ROW_DTYPE)
        return CameraTracks(
            self.width, self.height, self._start_time, self._end_time, self._frame_period, rows, self._embeddings
        )
