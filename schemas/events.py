"""The event types. Each is a MessagePack map with a `type` and a `version`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from schemas.image import MAX_IMAGE_SIDE, FrameImage
from schemas.wire_names import WIRE_NAMES

VERSION = 1
MAX_BOX_COUNT = 10_000
MAX_CLASS_COUNT = 5000
MAX_SECONDS = 1e12
MAX_GROUP_PACKET_COUNT = 1024
MAX_REORDER_DEPTH = 16
MAX_REGION_COUNT = 100
MAX_ERROR_LENGTH = 300

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Side = Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIDE)]
Seconds = Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)]
Box = tuple[float, float, float, float]
Affine = tuple[float, float, float, float, float, float]
Point = tuple[float, float]
Polygon = Annotated[list[Point], Meta(min_length=3, max_length=1000)]
# A class ID as decimal text, because MessagePack readers refuse integer keys by default.
ClassKey = Annotated[str, Meta(pattern=r"^(0|[1-9][0-9]{0,8})$")]
ClassNames = Annotated[dict[ClassKey, Name], Meta(max_length=MAX_CLASS_COUNT)]
Origin = Literal["detected", "carried", "filled"]


class WireStruct(Struct, rename=WIRE_NAMES, gc=False):
    """A struct that is encoded under its released field names."""


class Rle(WireStruct):
    """A mask over the whole picture in COCO's compressed run-length encoding."""

    size: tuple[Side, Side]  # height, width
    counts: str


class CountingRegions(WireStruct, omit_defaults=True):
    """Where people are counted. A camera's own regions are in fractions of its frame."""

    lines: Annotated[dict[Name, tuple[Point, Point]], Meta(max_length=MAX_REGION_COUNT)] = {}
    zones: Annotated[dict[Name, Polygon], Meta(max_length=MAX_REGION_COUNT)] = {}
    ground_zones: Annotated[dict[Name, Polygon], Meta(max_length=MAX_REGION_COUNT)] = {}  # in the homographies' unit
    anchor: Literal["foot", "centre"] = "foot"  # the point of a box that is counted


class CameraCalibration(WireStruct):
    """What ties a camera to the others of its site."""

    site: Name = "site"
    homography: Annotated[list[float], Meta(min_length=9, max_length=9)] | None = (
        None  # foot point to ground, row by row
    )
    travel: dict[Name, tuple[Seconds, Seconds]] = {}  # the least and most seconds to walk here from another camera
    time_offset: Seconds = 0.0  # added to the camera's times to put them on the site's clock
    privacy: Annotated[list[Polygon], Meta(max_length=100)] = []  # in fractions of the frame; no box is centred there
    regions: CountingRegions | None = None


class VideoFormat(WireStruct):
    """What a decoder needs beside the packets. The names and numbers are FFmpeg's."""

    codec: Literal["h264", "hevc"]
    extradata: bytes = b""
    reorder_depth: Annotated[int, Meta(ge=0, le=MAX_REORDER_DEPTH)] = 0  # frames by which the output is delayed
    rotation: Annotated[int, Meta(ge=-360, le=360)] = 0  # degrees counterclockwise that make the picture upright
    colorspace: Annotated[int, Meta(ge=0, le=255)] = 2  # unspecified
    color_range: Annotated[int, Meta(ge=0, le=2)] = 0  # unspecified
    is_mirrored: bool = False  # left to right, before the rotation
    pixel_aspect: Annotated[float, Meta(ge=1 / 8, le=8)] = 1.0  # a stored pixel's width over its height


class VideoChunk(WireStruct, omit_defaults=True):
    """The next packets of a group of pictures, in decoding order. Chunks may overlap."""

    group: Count  # it increases within a stream
    start: Count  # the index of the first of `packets` in the group; the keyframe's is 0
    packets: Annotated[list[bytes], Meta(max_length=MAX_GROUP_PACKET_COUNT)]
    index: Count  # of the packet that holds this frame's picture, which may have come in an earlier chunk
    format: VideoFormat | None = None  # if `start` is 0
    is_complete: bool = False  # the group has no further packets
    max_side: Side = MAX_IMAGE_SIDE  # a larger picture is resized to this


class Event(WireStruct, tag_field="type", kw_only=True):
    version: Literal[1] = 1


class CameraEvent(Event, kw_only=True):
    camera: Name
    stream: Count  # a file's content, or a live connection's start in UTC milliseconds
    frame_number: Count  # of the frame within its stream, from 1


class FrameHeader(CameraEvent, tag="Moment", kw_only=True):
    """What all events about one frame share. Boxes are in pixels of a `width` x `height` frame."""

    time: Seconds  # of capture: UTC if `schemas.utc.is_utc_time`, and else since the start of a recording
    width: Side
    height: Side
    fps: Annotated[float, Meta(gt=0, le=1000)] = 30.0  # nominal
    live: bool = False


class Frame(FrameHeader, tag="frame", kw_only=True):
    """A producer's frame. Its picture may be smaller than `width` x `height`."""

    image: FrameImage | None = None
    recorded: bytes | None = None  # detections that came with the source, laid out as `Detections.boxes`
    recorded_embeddings: bytes = b""  # a little-endian float16 unit vector for each recorded detection, if any
    class_names: ClassNames = {}  # of `recorded`; without any, class 0 is a person and no class is filtered out
    prefers_recorded: bool = False  # `recorded` replaces a stage's detector, and nil means that it rested
    is_simulated: bool = False  # drawn by the simulator, so no default model is loaded for it
    motion: Affine | None = None  # of the camera since the frame before, if the source knows it
    classes: Annotated[list[Name], Meta(max_length=1000)] = []  # to detect, if not the detector's setting
    ignore: Annotated[
        list[Polygon], Meta(max_length=100)
    ] = []  # in shares of the frame; boxes centred there are dropped
    calibration: CameraCalibration | None = None
    video: VideoChunk | None = None  # in place of a JPEG


class ReidEmbeddings(WireStruct):
    """Embeddings for global IDs alone. Tracklets carry these instead of the ones that L1 and L2 use."""

    embedding_model: Name
    embeddings: bytes = b""  # an int8 vector for each box, on a few frames a second


class Detections(FrameHeader, tag="detections", kw_only=True):
    """What `detect` found in a frame."""

    boxes: bytes | None  # little-endian float32 rows of x1, y1, x2, y2, score, class; nil if the detector rested
    embeddings: bytes = b""  # an int8 appearance vector for each box, if any
    embedding_model: str = ""
    masks: Annotated[list[Rle | None], Meta(max_length=MAX_BOX_COUNT)] = []  # for each box, if any
    motion: Affine | None = None  # 2x3, row by row: from the frame before to this one
    image: FrameImage | None = None
    calibration: CameraCalibration | None = None
    reid: ReidEmbeddings | None = None
    class_names: ClassNames = {}
    is_adaptive: bool = False  # a detector runs only when the scene needs it, so L1 propagates over long gaps
    video: VideoChunk | None = None  # in place of a JPEG


class VideoPackets(CameraEvent, tag="packets", kw_only=True):
    """Packets that frame `number` needs, but that its own record does not hold. No stage sees this event."""

    video: VideoChunk


class Crop(WireStruct):
    """A small picture of one person."""

    id: Count  # of the track
    frame_number: Count  # of the frame
    quality: float  # higher for one that is sharp, large and not overlapped
    jpeg: bytes
    mask: Rle | None = None  # over the crop


class Observations(WireStruct):
    """What L1 passes to L2 alone."""

    rows: bytes  # trackcore.tracks.EVIDENCE
    embeddings: bytes = b""
    embedding_model: str = ""
    motion: Affine | None = None
    crops: Annotated[list[Crop], Meta(max_length=100)] = []
    calibration: CameraCalibration | None = None
    reid: ReidEmbeddings | None = None  # for each of `rows`
    class_names: ClassNames = {}


class Tracks(FrameHeader, tag="tracks", kw_only=True):
    """The tracks of one frame, as columns of equal length."""

    level: Literal[1, 2]
    ids: Annotated[list[Count], Meta(max_length=MAX_BOX_COUNT)]
    boxes: list[Box]  # x1, y1, x2, y2
    scores: list[float]
    classes: list[Annotated[int, Meta(ge=-(2**31), lt=2**31)]]
    origins: list[Origin]
    l1_ids: list[int] = []  # at level 2, each track's ID at level 1
    masks: list[Rle | None] = []  # empty if no track has one
    observations: Observations | None = None
    class_names: list[str] = []  # of each track's class; empty if the source names no class

    def __post_init__(self) -> None:
        rows = len(self.ids)
        even = rows == len(self.boxes) == len(self.scores) == len(self.classes) == len(self.origins)
        if not (even and {len(self.masks), len(self.l1_ids), len(self.class_names)} <= {0, rows}):
            raise ValueError(f"the columns differ in length: ids has {rows} items, so each other column must too")


class IdleTick(CameraEvent, tag="tick", kw_only=True):
    """The camera has been silent since frame `number`, and its clock would now read `time`."""

    time: Seconds


class EndOfStream(CameraEvent, tag="end", kw_only=True):
    """Frame `number` was the stream's last."""

    removed: bool = False  # and the camera is gone for good: forget it


class Tracklet(WireStruct):
    """What became of one corrected track since the last report on it."""

    id: Count
    state: Literal["started", "alive", "ended"]
    class_id: int  # its class
    points: Annotated[list[tuple[Seconds, float, float, float]], Meta(max_length=1000)]  # time, foot x, foot y, height
    embedding: bytes = b""  # int8; its length, up to 254, says how much of the person was seen
    crops: list[Crop] = []  # those that have entered its best three
    widths: list[float] = []  # of each point's box; empty if unknown
    scores: list[float] = []  # of each point's box, with 0 for a filled one; empty if unknown
    class_name: str = ""  # empty if unknown


class SiteEvent(Event, kw_only=True):
    site: Name
    time: Seconds


class Tracklets(SiteEvent, tag="tracklets", kw_only=True):
    """One camera's report, up to `time` on its own clock."""

    camera: Name
    stream: Count
    frame_number: Count  # of the last frame covered
    live: bool
    width: Side
    height: Side
    tracklets: Annotated[list[Tracklet], Meta(max_length=MAX_BOX_COUNT)]
    embedding_model: str = ""
    calibration: CameraCalibration | None = None
    is_idle: bool = False  # the stream has ended or gone silent
    removed: bool = False
    is_final: bool = False  # the stream has ended


class CameraProgress(WireStruct):
    """How far a producer has sent one camera."""

    camera: Name
    state: Literal["active", "idle", "drained"]  # drained: idle, and every frame has passed l2
    live: bool
    stream: Count | None = None  # nil before the first frame
    time: Seconds = 0.0  # of the last frame, with the camera's time_offset added
    error: Annotated[str, Meta(max_length=MAX_ERROR_LENGTH)] = ""  # why it cannot be read at present
    is_removed: bool = False  # the producer's last status of this camera


class CameraStatus(SiteEvent, tag="camera_status", kw_only=True):
    """A producer's cameras at one site. It is sent on every change and once a second, at `time` in UTC."""

    cameras: Annotated[list[CameraProgress], Meta(max_length=MAX_BOX_COUNT)]


class Assignment(WireStruct):
    """From `since` on its camera's clock, and until the next assignment, this track is this person.

    A `global_id` of 0 withdraws the track's ID: another track of that camera has turned out to be that person.
    """

    camera: Name
    track: Count
    global_id: Count
    confidence: float
    since: Seconds


class Merge(WireStruct):
    """Two global IDs were one person. `retired` is not used again."""

    retired: Count
    kept: Count


class Position(WireStruct):
    """Where a person was at the site time `time`, in the unit of the site's homographies."""

    global_id: Count
    x: float
    y: float
    time: Seconds


class Identities(SiteEvent, tag="identities", kw_only=True):
    """Everything before `time` is decided."""

    assignments: list[Assignment]
    merges: list[Merge]
    positions: list[Position] = []  # of the people whom a calibrated camera saw in this step


class DeadLetter(Event, tag="dead_letter", kw_only=True):
    """A record that a stage could not use."""

    camera: str
    stage: str
    reason: str
    original: bytes = b""  # its first megabyte


AnyEvent = (
    Frame
    | Detections
    | VideoPackets
    | Tracks
    | IdleTick
    | EndOfStream
    | Tracklets
    | CameraStatus
    | Identities
    | DeadLetter
)


def get_type_name(event_type: type[Event]) -> str:
    """The value of the `type` field."""
    return str(event_type.__struct_config__.tag)


def encode_class_names(name_by_id: dict[int, str]) -> ClassNames:
    """A model's or a file's names, within the limits that a decoder enforces."""
    items = sorted(name_by_id.items())[:MAX_CLASS_COUNT]
    return {str(class_id): name[:200] or str(class_id) for class_id, name in items}


def get_camera(event: Event) -> str | None:
    """None for an event about a whole site."""
    return event.camera if isinstance(event, CameraEvent | Tracklets | DeadLetter) else None


def get_partition_key(event: Event) -> str:
    """The key whose events keep their order: the site for a site event, and else the camera."""
    return event.site if isinstance(event, SiteEvent) else event.camera  # type: ignore[attr-defined]


def get_header_fields(event: FrameHeader) -> dict[str, Any]:
    return {
        "camera": event.camera,
        "stream": event.stream,
        "frame_number": event.frame_number,
        "time": event.time,
        "width": event.width,
        "height": event.height,
        "fps": event.fps,
        "live": event.live,
    }
