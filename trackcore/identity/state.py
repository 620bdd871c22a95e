"""A site's state. Attribute names and the order of array-like structs' fields are stored in snapshots."""

import bisect
from typing import Any

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import SnapshotError
from trackcore.identity.camera import Camera
from trackcore.identity.gallery import Appearance, Gallery
from trackcore.identity.messages import NO_PERSON
from trackcore.identity.samples import SAMPLE_DTYPE, SLOTS_PER_STEP, merge_samples

NO_TARGET = 0
_MAX_CHUNK_COUNT = 500
_SNAPSHOT_VERSION = 2


class Observation(msgspec.Struct, array_like=True, gc=False):
    """Where a camera showed a person."""

    camera: str
    x: float  # of the foot, as a fraction of the image width
    y: float  # of the foot, as a fraction of the image height
    height: float  # of the box, as a fraction of the image width
    aspect_ratio: float  # the image's height over its width


class Person(msgspec.Struct, array_like=True, gc=False):
    """What is known under one global ID."""

    class_id: int
    spans: dict[str, list[float]] = {}  # by camera: the site times of the first and last box
    appearance: Appearance = msgspec.field(default_factory=Appearance)
    first_observation: Observation | None = None
    last_observation: Observation | None = None
    has_moved: bool = False

    @property
    def first_time(self) -> float:
        return min(span[0] for span in self.spans.values())

    @property
    def last_time(self) -> float:
        return max(span[1] for span in self.spans.values())

    def extend_span(self, camera: str, first_time: float, last_time: float) -> None:
        span = self.spans.get(camera)
        if span is None:
            self.spans[camera] = [first_time, last_time]
            return
        if first_time < span[0]:
            span[0] = first_time
        if last_time > span[1]:
            span[1] = last_time

    def copy_with_span(self, camera: str, time: float) -> Person:
        """Return a shallow copy that `camera` has also seen at `time`."""
        first_time, last_time = self.spans.get(camera, (time, time))
        return msgspec.structs.replace(self, spans=self.spans | {camera: [first_time, max(last_time, time)]})

    def overlaps_in_same_camera(self, other: Person) -> bool:
        """Return whether one camera may have shown the two at once."""
        return any(
            first_time <= other.spans[camera][1] and other.spans[camera][0] <= last_time
            for camera, (first_time, last_time) in self.spans.items()
            if camera in other.spans
        )


class LocalTrack(msgspec.Struct, array_like=True, gc=False):
    """One camera's track. Its ID is evidence: its samples may belong to different people."""

    camera: str
    track_id: int
    class_id: int
    last_time: float  # the site time of its latest point
    global_id: int = NO_PERSON  # as last published
    target_key: int = NO_TARGET  # of its last decided sample
    decided_time: float | None = None  # the end of its last decided sample
    has_ended: bool = False
    origin: tuple[float, float] | None = None  # its first foot point, in pixels
    has_moved: bool = False
    embeddings: list[tuple[float, bytes]] = []  # not yet credited to a person, each with the time of its last point


class Target(msgspec.Struct, array_like=True, gc=False):
    """A trajectory on the ground, or one track of a camera without calibration. It may or may not be a person."""

    last_time: float  # the end of its last decided sample
    filter: bytes = b""  # one trajectory.FILTER_DTYPE record, if it is on the ground
    evidence: float = 0.0  # of its decided samples; see samples.compute_evidence
    global_id: int = NO_PERSON


class SiteState(msgspec.Struct):
    next_id: int = 1
    next_key: int = 1  # tracks and targets share this sequence
    next_step: int | None = None  # the first step that is not decided
    pending_steps: list[int] = []  # the undecided steps that have a report or a sample, ascending
    cameras: dict[str, Camera] = {}
    tracks: dict[int, LocalTrack] = {}
    targets: dict[int, Target] = {}
    people: dict[int, Person] = {}
    sample_chunks: list[bytes] = []  # the undecided samples, as SAMPLE_DTYPE tables
    gallery: Gallery = msgspec.field(default_factory=Gallery)

    @property
    def first_open_slot(self) -> int:
        return -(2**62) if self.next_step is None else self.next_step * SLOTS_PER_STEP

    def schedule_step(self, slot: int) -> None:
        """Make sure that the step which contains `slot`, or else the first open one, will be decided."""
        step = max(slot, self.first_open_slot) // SLOTS_PER_STEP
        if step not in self.pending_steps:
            bisect.insort(self.pending_steps, step)

    def allocate_key(self) -> int:
        self.next_key += 1
        return self.next_key - 1

    def add_samples(self, samples: Array) -> None:
        for slot in np.unique(samples["slot"]).tolist():
            self.schedule_step(slot)
        self.sample_chunks.append(samples.tobytes())
        if len(self.sample_chunks) > _MAX_CHUNK_COUNT:
            self.load_samples()

    def load_samples(self) -> Array:
        """Return a copy of the undecided samples, sorted by track and then by slot."""
        samples = merge_samples(np.frombuffer(b"".join(self.sample_chunks), SAMPLE_DTYPE))
        self.sample_chunks = [samples.tobytes()]
        return samples


def serialize_state(state: SiteState) -> dict[str, Any]:
    return {"version": _SNAPSHOT_VERSION, "state": msgspec.msgpack.encode(state)}


def deserialize_state(snapshot: dict[str, Any]) -> SiteState:
    """Raises SnapshotError if `snapshot` is malformed or has another version."""
    if not isinstance(snapshot, dict) or snapshot.get("version") != _SNAPSHOT_VERSION:
        raise SnapshotError(f"snapshot is not a version {_SNAPSHOT_VERSION} snapshot of a MultiCameraTracker")
    try:
        return msgspec.msgpack.decode(snapshot.get("state", b""), type=SiteState)
    except (msgspec.DecodeError, TypeError) as error:
        raise SnapshotError(f"invalid multi-camera snapshot: {error}") from error
