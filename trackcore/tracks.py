"""The per-frame result of a tracker or a refiner."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel, kernel

if TYPE_CHECKING:
    import supervision

    from trackcore.masks.mask import Mask

DETECTED, CARRIED, FILLED = range(3)
ORIGINS = ("detected", "carried", "filled")
CARRIED_NOISE_SCALE = 3.0  # a propagated box's measurement noise, relative to a confident detection's

# The field names are public, through `Tracks.table`.
TRACKS_DTYPE = np.dtype([
    ("id", "i8"),
    ("box", "f8", 4),  # xyxy
    ("score", "f8"),
    ("label", "i4"),  # the class ID
    ("origin", "i4"),  # an index into ORIGINS
    ("source", "i8"),  # the index of the detection, or -1
])  # fmt: skip

# L1's unfiltered measurements, including those of tentative tracks. Events carry these bytes: the layout is fixed.
OBSERVATION_DTYPE = np.dtype([
    ("id", "<i8"),  # ascending within a frame
    ("box", "<f4", 4),  # xyxy
    ("score", "<f4"),
    ("match_margin", "<f4"),  # the match's affinity minus that of the best competing pair
    ("class_id", "<i4"),
    ("origin", "u1"),
    ("is_confirmed", "?"),
    ("detection_number", "<u2"),  # the index of the detection plus 1; 0 if there is none, or it is unknown
])  # fmt: skip


class FrameObservations(NamedTuple):
    """What the `link` refiner needs to associate one frame again. The arrays are C-contiguous."""

    table: Array  # OBSERVATION_DTYPE
    embeddings: Array  # (len(table), d) int8, or empty
    motion: Array  # the camera's 2x3 float64 affine, or empty
    distance_scale: float  # of the embedding model
    fps: float  # the nominal frame rate
    image_size: tuple[int, int] = (0, 0)  # width and height, or zeros if unknown


# One slice takes 5% of `Tracker.update`, so the tracker passes a plain tuple, which is sliced on first use: the
# start row, the block and stop row of the tracks and of the observations, the embeddings of the detections, the motion,
# distance_scale and fps.
type DeferredFrame = tuple[int, Array, int, Array, int, Array, Array, float, float]


@kernel
def round_tracks(table: Array) -> None:
    """Round scores to 3 decimals and boxes to 2, in place, so that text formats stay short."""
    for row in table:
        row.score = np.rint(row.score * 1000) / 1000
        for axis in range(4):
            row.box[axis] = np.rint(row.box[axis] * 100) / 100


@allocating_kernel
def gather_embeddings(observations: Array, detection_embeddings: Array) -> Array:
    """Return each observation's embedding; zeros for one without a detection."""
    embeddings = np.zeros((len(observations), detection_embeddings.shape[1]), np.int8)
    for row in range(len(observations)):
        detection_index = observations[row].detection_number - 1
        if 0 <= detection_index < len(detection_embeddings):
            for column in range(embeddings.shape[1]):
                embeddings[row, column] = detection_embeddings[detection_index, column]
    return embeddings


class Tracks:
    """One frame's tracks, as columns of equal length. Later frames do not change them.

    Attributes:
        frame_index: The number of `update` and `skip` calls on the tracker before this frame's.
        masks: The `Mask` of each track that a mask carried through this frame, by track ID.
    """

    __slots__ = ("_l1_ids", "_observations", "_table", "_timestamp", "frame_index", "masks")

    def __init__(
        self,
        table: Array | DeferredFrame,
        frame_index: int = 0,
        timestamp: float = math.nan,
        observations: FrameObservations | DeferredFrame | None = None,
        l1_ids: Array | None = None,
    ) -> None:
        self._table = table
        self.frame_index = frame_index
        self.masks: dict[int, Mask] = {}
        self._timestamp = timestamp
        self._observations = observations
        self._l1_ids = l1_ids

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"Tracks(frame_index={self.frame_index}, ids={self.ids.tolist()})"

    @property
    def table(self) -> Array:
        """All columns, as a structured array with the fields id, box, score, label, origin and source."""
        if isinstance(self._table, tuple):
            start, block, stop = self._table[:3]
            self._table = block[start:stop]
        return self._table

    @property
    def timestamp(self) -> float | None:
        """The seconds that the tracker was given with this frame, or None."""
        return None if math.isnan(self._timestamp) else self._timestamp

    @property
    def ids(self) -> Array:
        return self.table["id"]

    @property
    def l1_ids(self) -> Array:
        """Each track's ID as the tracker gave it. It differs from `ids` only in a refiner's output."""
        return self.ids if self._l1_ids is None else self._l1_ids

    @property
    def boxes(self) -> Array:
        """(n, 4): x1, y1, x2, y2 in pixels."""
        return self.table["box"]

    @property
    def scores(self) -> Array:
        return self.table["score"]

    @property
    def classes(self) -> Array:
        return self.table["label"]

    @property
    def rows(self) -> Array:
        """Each track's row in this frame's detections, or -1 if it was carried or filled."""
        return self.table["source"]

    @property
    def origins(self) -> list[str]:
        """For each track, "detected", "carried" or "filled"."""
        origin_indices = self.table["origin"].tolist()
        if origin_indices.count(DETECTED) == len(origin_indices):  # the usual case needs no Python loop
            return [ORIGINS[DETECTED]] * len(origin_indices)
        return [ORIGINS[index] for index in origin_indices]

    @property
    def observations(self) -> FrameObservations | None:
        """The input of the `link` refiner; None in a refiner's output."""
        if self._observations is None or isinstance(self._observations, FrameObservations):
            return self._observations
        start, _, _, block, stop, embeddings, motion, distance_scale, fps = self._observations
        table = block[start:stop]
        if embeddings.size:
            embeddings = gather_embeddings(table, embeddings)
        return FrameObservations(table, embeddings, motion, distance_scale, fps)

    def to_supervision(self) -> supervision.Detections:
        """Return a copy with `xyxy`, `confidence`, `class_id` and `tracker_id`. Requires the supervision package."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.classes.astype(np.int64),
            tracker_id=self.ids.copy(),
        )
