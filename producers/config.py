"""A camera's configuration, from the site file or from a [NAME=]SOURCE argument."""

import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from producers.paths import expand_pattern, get_pattern_name, list_suite
from producers.regions import check_region
from producers.time_fields import Position, StartTime, Timezone
from producers.urls import get_default_camera_name, get_url_scheme, redact_missing_path
from trackcore.errors import InvalidInputError, TrackbusError

MAX_NAME_LENGTH = 200
_MAX_DEFAULT_NAME_LENGTH = 190  # leaves room for a number
_FALLBACK_NAME = "camera"
_MAX_COORDINATE = 1e12
_MIN_LINE_LENGTH = 1e-3  # in fractions of the frame
_MAX_REGION_COUNT = 100

COUNTING_KEYS = frozenset(["lines", "zones", "anchor", "ground_zones"])  # they change no track, and restart no camera


class CameraError(TrackbusError):
    """A source argument or a variable in a source is invalid."""


def _expand_rectangle(region: object) -> object:
    """[left, top, right, bottom] is short for its four corners."""
    if isinstance(region, list) and len(region) == 4 and not isinstance(region[0], list | tuple):
        left, top, right, bottom = region
        return [(left, top), (right, top), (right, bottom), (left, bottom)]
    return region


def _validate_rotation(degrees: int) -> int:
    if degrees % 90:
        raise InvalidInputError("it should be 0, 90, 180 or 270 degrees clockwise")
    return degrees % 360


def _validate_region(region: list[tuple[float, float]]) -> list[tuple[float, float]]:
    check_region(region)
    return region


def _validate_line(line: tuple[tuple[float, float], tuple[float, float]]) -> object:
    if math.dist(*line) < _MIN_LINE_LENGTH:
        raise InvalidInputError("a line has no length")
    return line


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
FrameFraction = Annotated[float, Field(ge=0, le=1)]
Region = Annotated[
    list[tuple[FrameFraction, FrameFraction]],
    Field(min_length=3, max_length=1000),
    BeforeValidator(_expand_rectangle),
    AfterValidator(_validate_region),
]
Coordinate = Annotated[float, Field(ge=-_MAX_COORDINATE, le=_MAX_COORDINATE)]
FramePoint = tuple[FrameFraction, FrameFraction]
Line = Annotated[tuple[FramePoint, FramePoint], AfterValidator(_validate_line)]
GroundRegion = Annotated[
    list[tuple[Coordinate, Coordinate]],
    Field(min_length=3, max_length=1000),
    BeforeValidator(_expand_rectangle),
    AfterValidator(_validate_region),
]
GroundZones = Annotated[dict[Name, GroundRegion], Field(max_length=_MAX_REGION_COUNT)]
MatrixRow = tuple[float, float, float]
Rotation = Annotated[int, AfterValidator(_validate_rotation)]
TravelSeconds = Annotated[float, Field(ge=0, le=600)]


class CameraConfig(BaseModel):
    """Regions are in fractions of the frame's width and height, so they hold at any resolution.

    A file's stream ID hashes the names and order of the fields that are set, so neither may change.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    source: str = Field(min_length=1, repr=False)
    max_fps: float | None = Field(None, gt=0, le=1000)
    max_size: int | None = Field(None, ge=64, le=8192)
    classes: list[Name] = Field([], max_length=1000)
    ignore: list[Region] = Field([], max_length=100)
    privacy: list[Region] = Field([], max_length=100)
    site: Name | None = None
    homography: tuple[MatrixRow, MatrixRow, MatrixRow] | None = None
    points: list[tuple[Coordinate, Coordinate, Coordinate, Coordinate]] = Field([], max_length=1000)  # image, ground
    travel: dict[Name, tuple[TravelSeconds, TravelSeconds]] = {}
    time_offset: float = Field(0.0, ge=-1e10, le=1e10)  # seconds added to its times, for global IDs
    ca_file: Path | None = None  # PEM certificates that replace the system's CA store for this camera
    detections: Path | None = None  # a file or directory of detections that replace the detector's
    rotate: Rotation = 0  # degrees clockwise, after the source's own rotation metadata
    fps: float | None = Field(None, gt=0, le=1000)  # replaces a recording's own timestamps
    start_time: StartTime = "auto"  # of a recording's first frame
    timezone: Timezone = "UTC"  # of dates that have no UTC offset
    since: Position | None = None  # the time range of a recording
    until: Position | None = None
    lines: dict[Name, Line] = Field({}, max_length=_MAX_REGION_COUNT)
    zones: dict[Name, Region] = Field({}, max_length=_MAX_REGION_COUNT)
    anchor: Literal["foot", "centre"] = "foot"  # the point of a box that lines and zones count
    ground_zones: GroundZones = {}  # of its site

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if 0 < len(self.points) < 4 or (self.points and self.homography):
            raise InvalidInputError("give either homography or at least four points")
        for camera, (min_seconds, max_seconds) in self.travel.items():
            if min_seconds > max_seconds:
                raise InvalidInputError(f"travel from {camera!r} is [{min_seconds:g}, {max_seconds:g}], not [min, max]")
        self.compute_homography()
        return self

    def has_same_stream(self, other: CameraConfig) -> bool:
        """Whether the two differ at most in their COUNTING_KEYS."""
        return self.model_copy(update={key: getattr(other, key) for key in COUNTING_KEYS}) == other

    def compute_homography(self) -> np.ndarray | None:
        """The (3, 3) matrix that `points` or `homography` gives, if either is set."""
        if not (self.points or self.homography):
            return None
        from producers.homography import check_homography, fit_homography  # OpenCV would slow down --help

        if self.points:
            return fit_homography(np.array(self.points))
        matrix = np.array(self.homography)
        check_homography(matrix)
        return matrix


def expand_variables(source: str) -> str:
    """Substitute each ${NAME} from the environment. Before a URL's @ it is percent-encoded, so any password works."""

    def get_value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise CameraError(f"the environment variable {match[1]} is not set")
        is_in_userinfo = "://" in source[: match.start()] and "@" in source[match.end() :]
        return quote(os.environ[match[1]], safe="") if is_in_userinfo else os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", get_value, source)


def parse_source_arguments(arguments: list[str], reserved_names: list[str]) -> dict[str, CameraConfig]:
    """Cameras by name, from SOURCE or NAME=SOURCE. Raises CameraError for an invalid or a duplicate name.

    Default names that collide get their directory's name as a prefix, and then a number as a suffix. A directory
    of MOTChallenge sequences gives a camera for each.
    """
    named_sources = [pair for argument in arguments for pair in _expand_suite(*_split_argument(argument))]
    explicit_names = [*reserved_names, *(name for name, _ in named_sources if name is not None)]
    used_names = Counter(name.casefold() for name in explicit_names)
    if duplicates := [name for name, count in used_names.items() if count > 1]:
        raise CameraError(f"two cameras are named {duplicates[0]!r}")
    default_names = Counter(_get_default_name(source).casefold() for name, source in named_sources if name is None)
    cameras = {}
    for name, source in named_sources:
        if name is None:
            name = _get_default_name(source)
            if default_names[name.casefold()] > 1 and os.path.exists(source):
                name = f"{Path(source).resolve().parent.name}-{name}"[-_MAX_DEFAULT_NAME_LENGTH:]
            name = _reserve_unique_name(name, used_names)
        if not (0 < len(name) <= MAX_NAME_LENGTH and source):
            raise CameraError(f"a source is SOURCE or NAME=SOURCE, with a name of 1 to {MAX_NAME_LENGTH} characters")
        cameras[name.encode(errors="replace").decode()] = CameraConfig(source=source)
    return cameras


def _expand_suite(name: str | None, source: str) -> list[tuple[str | None, str]]:
    sequences = list_suite(Path(source)) if source else []
    return [(name and f"{name}-{path.name}", str(path)) for path in sequences] or [(name, source)]


def _split_argument(argument: str) -> tuple[str | None, str]:
    """An = may also belong to a file's name, or to the query of a URL, even of a mistyped one."""
    name, separator, source = argument.partition("=")
    if not separator or "://" in name or os.path.exists(argument) or expand_pattern(argument):
        return None, argument
    has_valid_source = get_url_scheme(source) or os.path.exists(source) or expand_pattern(source)
    url_prefix_pattern = r"/.*[?&;@]|:.*[/@]" if has_valid_source else r"[/:?&;@]"
    return (None, argument) if re.search(url_prefix_pattern, name) else (name, source)


def _get_default_name(source: str) -> str:
    if get_url_scheme(source):
        name = get_default_camera_name(source)
    elif expand_pattern(source):
        name = get_pattern_name(source)
    elif redact_missing_path(source) != source:
        name = None
    else:
        path = Path(os.path.abspath(source))
        name = path.name if os.path.isdir(path) else path.stem
    return (name or _FALLBACK_NAME)[:_MAX_DEFAULT_NAME_LENGTH]


def _reserve_unique_name(stem: str, used_names: Counter[str]) -> str:
    name = stem
    number = 1
    while used_names[name.casefold()]:
        number += 1
        name = f"{stem}-{number}"
    used_names[name.casefold()] += 1
    return name
