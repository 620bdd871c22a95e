"""The inputs and outputs of the counter."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

NO_GLOBAL_ID = 0  # of a track that is not a person, or not yet

type Direction = Literal["down", "up", "right", "left"]


class PathPoint(NamedTuple):
    """Where a track was at one time."""

    time: float
    track_id: int
    global_id: int  # or NO_GLOBAL_ID
    x: float
    y: float
    size: float  # the person's height in the unit of x and y; it scales the hysteresis


class LineCrossing(NamedTuple):
    time: float
    line: str
    direction: Direction
    track_id: int
    global_id: int


class ZoneVisit(NamedTuple):
    zone: str
    track_id: int  # the last one inside the zone
    global_id: int
    start_time: float
    end_time: float

    @property
    def duration(self) -> float:
        return self.end_time - self.start_time


@dataclass
class CountUpdate:
    """The crossings that were confirmed, and the visits that ended. Each is reported once."""

    crossings: list[LineCrossing] = field(default_factory=list)
    visits: list[ZoneVisit] = field(default_factory=list)
