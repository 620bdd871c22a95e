"""The JSON of the live part of the API, which docs/console.md describes. Bytes are base64."""

# msgspec copies an empty default for each instance

from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.events import Box, Name, Origin, Point, Seconds

MAX_REQUESTED_CAMERA_COUNT = 64

CameraHealth = Literal["waiting", "live", "stale", "offline", "finished"]
Link = Literal["first", "position", "appearance"]


class CameraView(Struct):
    camera: str
    site: str
    status: CameraHealth
    cause: str  # of any status but "live"
    track_count: int


class StageView(Struct):
    name: str
    unit: str  # what `rate` counts
    rate: float | None  # per second
    delay_seconds: float | None = None
    queued: int | None = None  # input records; None without Kafka
    workers: int | None = None
    fault: str = ""


class PipelineView(Struct):
    stages: list[StageView] = []
    is_broker_unreachable: bool = False


class StatusView(Struct):
    pipeline: PipelineView
    cameras: list[CameraView]
    is_finished: bool
    has_history: bool


class CameraRequest(Struct, forbid_unknown_fields=True):
    camera: Name
    max_side: Annotated[int, Meta(ge=16, le=1920)] = 960
    known_key: str = ""  # of the frame that the client already has


class FramesRequest(Struct, forbid_unknown_fields=True):
    cameras: Annotated[list[CameraRequest], Meta(max_length=MAX_REQUESTED_CAMERA_COUNT)]
    level: Literal[1, 2] = 2


class ReplayRequest(Struct, forbid_unknown_fields=True):
    cameras: Annotated[list[CameraRequest], Meta(max_length=MAX_REQUESTED_CAMERA_COUNT)]
    time: Seconds  # on the site's clock


class TrackView(Struct):
    id: int
    global_id: int | None
    box: Box
    trail: list[tuple[int, int]]
    origin: Origin = "detected"
    is_corrected: bool = False  # L2 has recently continued it under another L1 ID
    is_appearance_match: bool = False  # only its appearance ties it to its global ID
    mask_contours: list[list[list[float]]] = []


class RegionView(Struct):
    kind: Literal["line", "zone"]
    name: str
    points: list[Point]  # in fractions of the frame, or on the ground
    totals: dict[str, int]  # by direction, or under "visits"
    occupancy: int | None = None


class FrameView(Struct):
    camera: str
    key: str
    time: float
    width: int
    height: int
    jpeg: bytes | None
    tracks: list[TrackView]
    regions: list[RegionView]


class SegmentView(Struct):
    camera: str
    track_id: int
    start_time: float  # on the site's clock
    end_time: float
    link: Link = "first"  # what ties it to the earlier segments
    confidence: float | None = None
    jpegs: list[bytes] = []


class PersonView(Struct):
    site: str
    global_id: int | None
    segments: list[SegmentView]  # by start time
    path: list[tuple[float, float, float]] = []  # time, ground x, ground y


class CoverageView(Struct):
    camera: str
    polygon: list[Point]
    position: Point  # of the camera, roughly


class PositionView(Struct):
    global_id: int
    x: float
    y: float
    cameras: list[str]


class MapView(Struct):
    site: str
    is_y_up: bool  # whether drawing y upwards shows the ground from above, and not mirrored
    coverages: list[CoverageView]
    zones: list[RegionView]
    people: list[PositionView]


class SeriesView(Struct):
    camera: str | None  # None on the ground
    kind: Literal["line", "zone", "people"]
    name: str
    totals: dict[str, int]
    occupancy: int | None
    bins: dict[str, list[int]]  # by the keys of `totals`, or under "people"


class CountsView(Struct):
    start_time: float
    bin_seconds: float
    series: list[SeriesView]
