"""Migration of version 1 site snapshots. The structs are frozen: their field names are the stored keys."""

import math
from typing import Any

import msgspec
import numpy as np

from trackcore.identity.camera import Camera
from trackcore.identity.gallery import migrate_appearance
from trackcore.identity.messages import NO_PERSON, POINT_DTYPE
from trackcore.identity.samples import POINT_INTERVAL_SECONDS, STEP_SECONDS, create_samples
from trackcore.identity.state import LocalTrack, Person, SiteState, serialize_state

_UNKNOWN_IMAGE_SIZE = (1, 1)  # until the camera's next report
_MAX_POINT_COUNT = 50


class _CameraClockV1(msgspec.Struct):
    offset: float  # site time minus camera time


class _SiteClockV1(msgspec.Struct):
    cameras: dict[str, _CameraClockV1]


class _MemberV1(msgspec.Struct):
    camera: str
    track: int
    label: int
    start: float
    last: float
    person: int
    ended: bool


class _PersonV1(msgspec.Struct):
    label: int
    embedding_model: str = msgspec.field(name="look_model")
    spans: dict[str, list[float]]
    embedding: msgspec.msgpack.Ext = msgspec.field(name="look")


class _SiteV1(msgspec.Struct):
    clock: _SiteClockV1
    next_id: int
    decided: float | None
    members: dict[tuple[str, int], _MemberV1]
    people: dict[int, _PersonV1]


def migrate_version_1(data: bytes) -> dict[str, Any]:
    """Return a `MultiCameraTracker` snapshot with the same global IDs and gallery.

    Raises:
        msgspec.DecodeError: `data` is malformed.
    """
    site = msgspec.msgpack.decode(data, type=_SiteV1)
    state = SiteState(next_id=site.next_id)
    if site.decided is not None:
        state.next_step = math.floor(site.decided / STEP_SECONDS)
    for global_id, person in site.people.items():
        appearance = migrate_appearance(state.gallery, person.embedding_model, bytes(person.embedding.data))
        state.people[global_id] = Person(person.label, person.spans, appearance, has_moved=True)
    for member in site.members.values():
        key = state.allocate_key()
        state.cameras.setdefault(member.camera, Camera(_UNKNOWN_IMAGE_SIZE, last_time=member.last))
        state.tracks[key] = LocalTrack(
            member.camera, member.track, member.label, member.last, member.person, has_ended=member.ended
        )
        if member.person == NO_PERSON:
            clock = site.clock.cameras.get(member.camera)
            _add_undecided_samples(state, key, member, clock.offset if clock else 0.0)
    return serialize_state(state)


def _add_undecided_samples(state: SiteState, key: int, member: _MemberV1, clock_offset: float) -> None:
    """Version 1 stored no boxes, so the samples have only their times. A height of 0 keeps them off the ground."""
    point_count = min(1 + math.ceil(max(member.last - member.start, 0) / POINT_INTERVAL_SECONDS), _MAX_POINT_COUNT)
    points = np.zeros(point_count, POINT_DTYPE)
    points["time"] = np.linspace(member.start, member.last, point_count) - clock_offset
    points["score"] = 1
    state.add_samples(create_samples(np.full(point_count, key), points, clock_offset, state.first_open_slot))
