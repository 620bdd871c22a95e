"""The pipeline's shape, declared once: its topics, its stages, and the topic to which each output goes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from schemas.analytics import GlobalTracks, SiteStep
from schemas.events import (
    CameraStatus,
    DeadLetter,
    Detections,
    EndOfStream,
    Event,
    Frame,
    IdleTick,
    Tracklets,
    Tracks,
)


@dataclass(frozen=True)
class TopicSpec:
    name: str  # without the prefix
    retention_setting: Literal["pixel_retention", "track_retention"]  # pixel_retention if its events can show people
    partition_count: int | None = None  # None takes the `partitions` setting
    is_optional: bool = False  # a worker that may not write it leaves those events out


@dataclass(frozen=True)
class Routes:
    default_topic: str
    topic_by_type: Mapping[type[Event], str] = field(default_factory=dict)

    def get_topic(self, event: Event) -> str:
        if isinstance(event, DeadLetter):
            return DEAD_LETTER_TOPIC
        return self.topic_by_type.get(type(event), self.default_topic)


@dataclass(frozen=True)
class StageSpec:
    role: str
    input_topic: str
    input_types: tuple[type[Event], ...]
    routes: Routes
    reads_images: bool = False  # so it loads models
    has_kernels: bool = True  # so its worker warms up


DEAD_LETTER_TOPIC = "dead-letters"

TOPICS = {
    topic.name: topic
    for topic in (
        TopicSpec("frames", "pixel_retention"),
        TopicSpec("detections", "pixel_retention"),
        TopicSpec("tracks.l1", "pixel_retention"),
        TopicSpec("tracklets", "pixel_retention"),
        TopicSpec(DEAD_LETTER_TOPIC, "pixel_retention", partition_count=1),
        TopicSpec("tracks", "track_retention"),
        TopicSpec("identities", "track_retention"),
        TopicSpec("tracks.global", "track_retention", is_optional=True),
        TopicSpec("counts", "track_retention"),
    )
}

PRODUCER_ROUTES = Routes("frames", {CameraStatus: "tracklets"})

_CONTROL_EVENTS = (IdleTick, EndOfStream)
_IDENTITY_ROUTES = Routes("identities", {GlobalTracks: "tracks.global", SiteStep: "tracks.global"})

# In order of the data flow.
STAGES = {
    stage.role: stage
    for stage in (
        StageSpec("detect", "frames", (Frame, *_CONTROL_EVENTS), Routes("detections"), reads_images=True),
        StageSpec("l1", "detections", (Detections, *_CONTROL_EVENTS), Routes("tracks.l1"), reads_images=True),
        StageSpec("l2", "tracks.l1", (Tracks, *_CONTROL_EVENTS), Routes("tracks", {Tracklets: "tracklets"})),
        StageSpec("identity", "tracklets", (Tracklets, CameraStatus), _IDENTITY_ROUTES),
        StageSpec("analytics", "tracks.global", (GlobalTracks, SiteStep), Routes("counts"), has_kernels=False),
    )
}

# The roles that track. Their input expires within minutes, so a file's producer follows it through them, and they limit
# the rate of live cameras. `analytics` is optional: it reads a long-lived topic, and no other process waits for it.
ROLES = ("detect", "l1", "l2", "identity")


def get_roles_through(last_role: str) -> tuple[str, ...]:
    """`last_role` and the roles upstream of it."""
    roles = tuple(STAGES)
    return roles[: roles.index(last_role) + 1]
