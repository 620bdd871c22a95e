"""The events of the `tracks.global` and `counts` topics. All are keyed by site.

A time is on the camera's clock, as in its `tracks` events, or on the site's clock if the event has no camera.
"""

# ruff: noqa: RUF012  # msgspec copies an empty default for each instance

from typing import Literal

from schemas.events import Box, Count, CountingRegions, Merge, Name, Position, Seconds, Side, SiteEvent

Direction = Literal["down", "up", "right", "left"]


class GlobalTracks(SiteEvent, tag="global_tracks", kw_only=True):
    """One camera's final tracks since its previous event, up to `time`, with global IDs and ground positions.

    The lists are columns with a row for each point, in time order. A track has about five points a second.
    """

    camera: Name
    stream: Count
    width: Side
    height: Side
    live: bool = False
    time_offset: float = 0.0  # added to its times to put them on the site's clock
    times: list[Seconds] = []
    ids: list[Count] = []
    global_ids: list[Count] = []  # 0 for a track that is not a person
    boxes: list[Box] = []
    scores: list[float] = []  # 0 for a box that L2 filled in
    classes: list[int] = []
    class_names: list[str] = []  # empty if the source names none
    positions: list[tuple[float, float] | None] = []  # of the person on the ground; empty if no row has one
    regions: CountingRegions | None = None
    is_final: bool = False  # the stream has ended

    def __post_init__(self) -> None:
        lengths = {len(column) for column in (self.ids, self.global_ids, self.boxes, self.scores, self.classes)}
        if lengths != {len(self.times)} or {len(self.class_names), len(self.positions)} - {0, len(self.times)}:
            raise ValueError(f"the columns differ in length: times has {len(self.times)} items, so each other must too")

    def get_class_name(self, row: int) -> str:
        """A source that names no class has only people."""
        return self.class_names[row] if self.class_names else "person"


class SiteStep(SiteEvent, tag="site_step", kw_only=True):
    """It follows the `GlobalTracks` of all cameras for the second before `time`."""

    live: bool = False
    merges: list[Merge] = []  # earlier events may hold `retired`; this second's and later ones do not
    positions: list[Position] = []  # one for each person whom a calibrated camera saw in this second
    is_idle: bool = False  # every camera has ended or is silent, and nothing is held back


class Crossing(SiteEvent, tag="crossing", kw_only=True):
    """Someone crossed a line at `time`."""

    camera: Name
    line: Name
    direction: Direction  # in the image
    track_id: Count
    global_id: Count  # 0 if the track has none
    live: bool = False


class Visit(SiteEvent, tag="visit", kw_only=True):
    """Someone was in a zone. It is published once the visit is over; `time` equals `end_time`."""

    camera: Name | None  # nil for a zone on the ground
    zone: Name
    track_id: Count | None  # the person's last track in the zone; nil on the ground
    global_id: Count  # 0 if the track has none
    start_time: Seconds
    end_time: Seconds
    duration: float
    live: bool = False


class Occupancy(SiteEvent, tag="occupancy", kw_only=True):
    """The people present at `time`. It is sent every second, after that second's crossings and visits."""

    camera: Name | None  # nil for the whole site
    people: Count  # in the camera's view, or in any view of the site
    zones: dict[Name, Count] = {}  # the camera's zones, or the zones on the ground
    live: bool = False


AnalyticsEvent = GlobalTracks | SiteStep | Crossing | Visit | Occupancy
