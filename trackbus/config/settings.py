"""Every setting, once. Flags, TRACKBUS_* variables and the configuration file all come from this class."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from producers.config import Rotation
from producers.time_fields import Position, StartTime, Timezone

# The groups in which `--help` lists the settings.
SOURCES = "Sources"
DETECTION = "Detection"
TRACKING = "Tracking"
OUTPUT = "Output"
KAFKA = "Kafka"
PAGE = "Console"
METRICS = "Metrics"
HISTORY = "History"

# The settings that are passed to `trackcore.create_tracker` under the same names.
TRACKER_PARAMETERS = (
    "high_score_threshold",
    "low_score_threshold",
    "new_track_threshold",
    "match_threshold",
    "max_age",
)

TrackerName = Literal["bytetrackmask", "bytetrack", "ocsort", "botsort", "strongsort", "deepocsort", "hybridsort"]

PRESETS: dict[str, dict[str, Any]] = {
    "bytetrackmask": {"tracker": "bytetrack", "rescue": "flow", "l2": "off", "detect_every": 1, "prompt": "grid"},
    "windowtracker": {
        "tracker": "bytetrack",
        "rescue": "off",
        "l2": "window",
        "l2_tracker": "bytetrack",
        "k": 3,
        "detect_every": 1,
    },
}


def declare_setting(default: object, group: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, title=group, **limits)


def get_choices(annotation: object) -> list[str]:
    """The values of every Literal in a type annotation."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in get_choices(argument)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TRACKBUS_",
        env_ignore_empty=True,
        enable_decoding=False,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    detector: str = declare_setting(
        "facebook/detr-resnet-50",
        SOURCES,
        "A Hugging Face ID, an .onnx file, or 'recorded' for the detections of a MOTChallenge sequence or a simulated"
        " camera.",
    )
    detections: Path | None = declare_setting(
        None,
        SOURCES,
        "A file of detections to track instead of running a detector: CSV, MOT text, COCO JSON or a directory of YOLO"
        " labels. {camera} is replaced by each camera's name.",
    )
    detections_first_frame: int | None = declare_setting(
        None, SOURCES, "The number of the first frame in that file. Default: inferred from the file.", ge=0, le=10**9
    )
    max_size: int | None = declare_setting(
        None,
        SOURCES,
        "The maximum length of an image's longer side, in pixels. Boxes stay in the source's pixels. Default: 3840 if"
        " detect_size and detect_every are 'auto', otherwise 1920.",
        ge=64,
        le=8192,
    )
    image_fps: float = declare_setting(30, SOURCES, "The frame rate of an image directory.", gt=0, le=1000)
    fps: float | None = declare_setting(
        None, SOURCES, "The true frame rate of recordings whose timestamps are missing or wrong.", gt=0, le=1000
    )
    rotate: Rotation = declare_setting(0, SOURCES, "Rotate images clockwise by 90, 180 or 270 degrees.")
    start_time: StartTime = declare_setting(
        "auto",
        SOURCES,
        "When a recording starts: an ISO 8601 date and time, 'name', 'metadata' or 'zero'. "
        "Auto tries the file name, then the metadata.",
    )
    timezone: Timezone = declare_setting("UTC", SOURCES, "The IANA time zone of dates that have no UTC offset.")
    since: Position | None = declare_setting(
        None, SOURCES, "Skip a recording's frames before this date and time, or HH:MM:SS from its start."
    )
    until: Position | None = declare_setting(None, SOURCES, "Skip a recording's frames from this time on.")
    site: str = declare_setting(
        "site", SOURCES, "The site's name. The cameras of one site share global IDs.", min_length=1, max_length=200
    )

    classes: list[str] = declare_setting(
        ["person"], DETECTION, "The classes to track, by name or number, or 'all'.", min_length=1
    )
    detect_every: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] | None = declare_setting(
        None,
        DETECTION,
        "Run the detector on every Nth frame, or as the scene needs with 'auto'. Default: auto, but 1 with recorded "
        "detections or --masks.",
    )
    detect_size: Annotated[int, Field(ge=64, le=2048)] | Literal["auto"] = declare_setting(
        "auto",
        DETECTION,
        "The shorter side of a Hugging Face detector's input, in pixels. 'auto' adapts it to the scene, or is 544 at "
        "a fixed detect_every.",
    )
    sure_score: float | None = declare_setting(
        None,
        DETECTION,
        "The score of your detector or detections that should start a track. Default: depends on the model.",
        gt=0,
        lt=1,
    )
    runtime: Literal["auto", "torch", "onnx", "int8"] = declare_setting(
        "auto",
        DETECTION,
        "What runs Hugging Face models. For DETR and SAM 2, 'auto' is CUDA graphs on a GPU and ONNX Runtime on a CPU.",
    )
    appearance: str = declare_setting(
        "auto",
        DETECTION,
        "The embedding model: 'colour', a Hugging Face ID, an .onnx file, or 'off'. 'auto' is colour histograms, and "
        "a small network for global IDs.",
    )
    masks: Literal["none", "overlapping", "all"] = declare_setting(
        "none", DETECTION, "The detections for which the detect stage computes a mask."
    )

    preset: Literal["bytetrackmask", "windowtracker"] | None = declare_setting(
        None, TRACKING, "Use the settings of the ByteTrackMask or the WindowTracker paper."
    )
    tracker: TrackerName = declare_setting("bytetrackmask", TRACKING, "The frame-to-frame tracker (L1).")
    high_score_threshold: float | None = declare_setting(
        None, TRACKING, "Detections from this score on are matched first. Default: the tracker's.", ge=0, le=1
    )
    low_score_threshold: float | None = declare_setting(
        None,
        TRACKING,
        "Detections below this score are ignored. Default: 0.1, which is the lowest that a source gives.",
        ge=0,
        le=1,
    )
    new_track_threshold: float | None = declare_setting(
        None, TRACKING, "The score that starts a track. Default: the tracker's.", ge=0, le=1
    )
    match_threshold: float | None = declare_setting(
        None,
        TRACKING,
        "The similarity that a match must exceed: 1 minus ByteTrack's match_thresh. Default: the tracker's.",
        ge=0,
        lt=1,
    )
    max_age: float | None = declare_setting(
        None, TRACKING, "Seconds for which an undetected track is kept. Default: the tracker's.", ge=0, le=600
    )
    rescue: Literal["flow", "sam2", "off"] | None = declare_setting(
        None,
        TRACKING,
        "How mask recovery propagates the mask of an undetected person. Default: flow with bytetrackmask, otherwise "
        "off, which also turns off box fitting.",
    )
    segmenter: str | None = declare_setting(
        None,
        TRACKING,
        "The model that computes masks: a Hugging Face ID, a .pth or .onnx file, 'grabcut' or 'off'. Default: SAM 2.1"
        " tiny, but off in l1 with --masks.",
    )
    prompt: Literal["box", "grid"] = declare_setting(
        "box", TRACKING, "How the segmenter is prompted: with the box, or with a grid of points."
    )
    placement: Literal["shift", "recentre", "surround"] = declare_setting(
        "shift", TRACKING, "How mask recovery moves a box with its mask."
    )
    l2: Literal["link", "window", "off"] = declare_setting(
        "link", TRACKING, "The refiner (L2), which corrects tracks using later frames."
    )
    l2_tracker: Literal["bytetrack", "ocsort"] = declare_setting(
        "bytetrack", TRACKING, "The second tracker of --l2 window."
    )
    k: int = declare_setting(3, TRACKING, "The number of frames in a window of the refiner.", ge=1, le=1000)
    lag: float = declare_setting(
        1.0, TRACKING, "The refiner's look-ahead in seconds, by which final tracks are delayed.", ge=0, le=10
    )
    relink_time: float | None = declare_setting(
        None,
        TRACKING,
        "Seconds for which --l2 link can give a lost person their ID back. Default: 5, or max_age if longer.",
        ge=0,
        le=600,
    )
    crops: bool = declare_setting(True, TRACKING, "Attach the best crops of each person to the tracklets.")
    identity: bool = declare_setting(
        True, TRACKING, "Assign global IDs across cameras. Counting and the history need them."
    )
    allowance: float = declare_setting(
        3.0, TRACKING, "Seconds for which the identity stage waits for a site's cameras.", ge=2, le=8
    )
    gallery_retention: float = declare_setting(
        600, TRACKING, "Seconds for which a person who has left can be re-identified.", ge=0, le=86_400
    )

    out: Path = declare_setting(Path("out"), OUTPUT, "The output directory.")
    format: list[Literal["jsonl", "mot", "mp4", "crops", "csv", "heatmap"]] = declare_setting(
        ["jsonl"], OUTPUT, "The files to write. Repeat the option, or separate values with commas."
    )
    resume: bool = declare_setting(True, OUTPUT, "Continue an interrupted run on the same files and settings.")
    history: bool = declare_setting(True, OUTPUT, "Write history.db, for `trackbus query` and `trackbus search`.")

    search_retention: float | None = declare_setting(
        None,
        HISTORY,
        "Seconds for which history keeps the crops and embeddings of live cameras. "
        "Default: pixel_retention, and only while history is being written.",
        ge=0,
        le=1e10,
    )

    bootstrap: str | None = declare_setting(None, KAFKA, "HOST:PORT of a broker, or several with commas.")
    prefix: str = declare_setting(
        "", KAFKA, "The prefix of every topic and consumer group name.", pattern=r"^[A-Za-z0-9._-]{0,100}$"
    )
    partitions: int = declare_setting(
        12, KAFKA, "Partitions of each new topic: the maximum number of workers in a role.", ge=1, le=10_000
    )
    replication: int | None = declare_setting(
        None, KAFKA, "Replicas of each new topic. Default: 3, or all brokers if fewer.", ge=1, le=15
    )
    pixel_retention: float = declare_setting(
        600,
        KAFKA,
        "Seconds for which images, crops and embeddings are kept, in Kafka and in the history.",
        ge=2,
        le=1e9,
    )
    track_retention: float = declare_setting(
        604_800,
        KAFKA,
        "Seconds for which tracks, global IDs and counts are kept, in Kafka and in the history.",
        ge=2,
        le=1e10,
    )
    commit_interval: float = declare_setting(0.05, KAFKA, "Seconds of input in one transaction.", ge=0.001, le=2)
    frame_format: Literal["video", "jpeg"] = declare_setting(
        "video", KAFKA, "'video' sends H.264 and H.265 packets where it can; 'jpeg' sends each frame as a JPEG."
    )
    jpeg_quality: int = declare_setting(
        85, KAFKA, "Quality of the frames that a producer sends as JPEG.", ge=10, le=100
    )
    wait: bool = declare_setting(True, KAFKA, "Make a file's producer wait for the workers, so that no frame expires.")
    security_protocol: Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"] = declare_setting(
        "plaintext", KAFKA, "How to connect to the broker."
    )
    ssl_cafile: Path | None = declare_setting(
        None, KAFKA, "The certificate of the authority that signed the broker's certificate."
    )
    ssl_certfile: Path | None = declare_setting(None, KAFKA, "This client's certificate.")
    ssl_keyfile: Path | None = declare_setting(None, KAFKA, "This client's key.")
    sasl_mechanism: Literal["plain", "scram-sha-256", "scram-sha-512"] = declare_setting(
        "plain", KAFKA, "The SASL mechanism."
    )
    sasl_username: str | None = declare_setting(None, KAFKA, "The SASL user name.")
    sasl_password: SecretStr | None = declare_setting(
        None, KAFKA, "The SASL password. Prefer TRACKBUS_SASL_PASSWORD, because other users can read a command line."
    )

    port: int = declare_setting(8700, PAGE, "The console's port. 0 picks a free one.", ge=0, le=65535)
    host: str = declare_setting("127.0.0.1", PAGE, "The console's address. Any but a loopback address needs --token.")
    token: SecretStr | None = declare_setting(
        None, PAGE, "The console's access token, of 16 characters or more. Prefer TRACKBUS_TOKEN."
    )

    metrics_port: int | None = declare_setting(
        None, METRICS, "Serve /metrics, /healthz and /readyz on this port.", ge=1, le=65535
    )
    metrics_host: str = declare_setting("127.0.0.1", METRICS, "The address on which the metrics are served.")

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_text(cls, value: object, info: ValidationInfo) -> object:
        """A list may be one string with commas, and a choice may be in any letter case."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        has_choices = bool(get_choices(annotation))
        if get_origin(annotation) is list and isinstance(value, str | int | list):
            items = value if isinstance(value, list) else [value]
            parts = [part.strip() for item in items for part in str(item).split(",")]
            return [part.lower() if has_choices else part for part in parts if part]
        return value.strip().lower() if has_choices and isinstance(value, str) else value

    @model_validator(mode="after")
    def _replace_detector(self) -> Self:
        if self.detections is not None:
            self.detector = "recorded"
        return self

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if "crops" in self.format and not (self.identity and self.crops):
            flag = "--no-crops" if self.identity else "--no-identity"
            raise ValueError(f"--format crops saves crops by global ID, so it cannot be used with {flag}")
        if not self.identity and (names := [name for name in self.format if name in ("csv", "heatmap")]):
            raise ValueError(f"--format {names[0]} needs global IDs, so it cannot be used with --no-identity")
        return self
