"""The inputs and outputs of the multi-camera tracker."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array

NO_PERSON = 0  # the global ID of a track that is not a person, or not yet

# A point is one box. Its time is on the camera's clock, its lengths are in pixels, and a width of 0 is unknown.
BOX_FIELDS = ("foot_x", "foot_y", "height", "width", "score")
POINT_DTYPE = np.dtype([("time", "<f8"), *((name, "<f4") for name in BOX_FIELDS)])

type TravelTimes = dict[str, tuple[float, float]]  # by camera of departure: the minimum and maximum seconds


class TrackReport(NamedTuple):
    """One track in a `CameraReport`."""

    track_id: int
    class_id: int
    point_count: int
    embedding: bytes = b""  # int8
    has_ended: bool = False


class CameraReport(msgspec.Struct, array_like=True):
    """The tracks of one camera since its previous report."""

    camera: str
    time: float  # on the camera's clock; no point is later
    image_size: tuple[int, int]  # width, height
    tracks: list[TrackReport]
    point_data: bytes  # POINT_DTYPE rows: the points of each of `tracks` in turn
    clock_offset: float = 0.0  # site time minus camera time
    homography: list[float] | None = None  # from foot point to ground, row by row
    travel_times: TravelTimes = {}
    embedding_model: str = ""

    @property
    def points(self) -> Array:
        return np.frombuffer(self.point_data, POINT_DTYPE)


def create_points(*columns: ArrayLike) -> Array:
    """Return POINT_DTYPE rows from one column for each field. A value too large for its field becomes infinite."""
    with np.errstate(over="ignore"):
        return np.rec.fromarrays(np.broadcast_arrays(*columns), POINT_DTYPE).view(POINT_DTYPE, np.ndarray)


class TrackAssignment(NamedTuple):
    """From `since` on the camera's clock until its next assignment, the track is this person."""

    camera: str
    track_id: int
    global_id: int  # NO_PERSON withdraws the track's previous ID
    confidence: float
    since: float


class GroundPosition(NamedTuple):
    """A person's position in the homographies' units, at a site time."""

    global_id: int
    x: float
    y: float
    time: float


@dataclass
class IdentityUpdate:
    """The decisions of one step. Everything before `time`, a site time, is final."""

    time: float
    assignments: list[TrackAssignment] = field(default_factory=list)
    merges: list[tuple[int, int]] = field(default_factory=list)  # retired and kept global ID
    positions: list[GroundPosition] = field(default_factory=list)
