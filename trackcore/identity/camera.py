"""What a site knows and learns about each camera."""

import math

import msgspec

from trackcore.identity.messages import TravelTimes
from trackcore.identity.projection import GroundProjector

_MAX_TRIAL_COUNT = 1000.0  # older trials are forgotten
_MIN_OVERLAP_SAMPLE_COUNT = 120.0
_PRIOR_STAY_COUNT = 30.0  # for each switch
_CONTINUITY_DISCOUNT = 2.0  # a tracker switches between people who are close, which is just when its opinion matters


class Frequency(msgspec.Struct, array_like=True, gc=False):
    """How often something has happened in recent trials."""

    event_count: float = 0.0
    trial_count: float = 0.0

    def update(self, event_count: int, trial_count: int) -> None:
        decay = min(1.0, _MAX_TRIAL_COUNT / max(self.trial_count, 1.0))
        self.event_count = decay * self.event_count + event_count
        self.trial_count = decay * self.trial_count + trial_count


class Camera(msgspec.Struct):
    image_size: tuple[int, int]
    last_time: float = 0.0  # the site time of its latest report
    projector: GroundProjector | None = None
    travel_times: TravelTimes = {}
    # How often a track passes to another target: between adjacent slots, and across a gap.
    adjacent_switches: Frequency = msgspec.field(default_factory=Frequency)
    gap_switches: Frequency = msgspec.field(default_factory=Frequency)
    # How often a person is seen by this camera alone where another camera also sees people.
    disagreements: Frequency = msgspec.field(default_factory=Frequency)
    foot_bounds: tuple[float, float, float, float] | None = None  # left, top, right, bottom of all foot points

    def get_disagreement(self) -> float | None:
        """Return the rate of `disagreements`, or None while there are too few samples."""
        if self.disagreements.trial_count < _MIN_OVERLAP_SAMPLE_COUNT:
            return None
        return self.disagreements.event_count / self.disagreements.trial_count


def compute_continuity_gain(switches: Frequency) -> float:
    """Return the log odds that a track stays with its person, from the switches that the ground has revealed."""
    stay_count = switches.trial_count - switches.event_count
    odds = (stay_count + _PRIOR_STAY_COUNT) / (switches.event_count + 1)
    return max(math.log(odds) - _CONTINUITY_DISCOUNT, 0.0)
