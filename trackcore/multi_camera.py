"""The public multi-camera tracker."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.identity import ground_tracker
from trackcore.identity.expiry import remove_expired
from trackcore.identity.gallery import Appearance, Gallery
from trackcore.identity.intake import MAX_PIXELS, store_report, validate_report
from trackcore.identity.messages import (
    NO_PERSON,
    CameraReport,
    IdentityUpdate,
    TrackReport,
    TravelTimes,
    create_points,
)
from trackcore.identity.publication import publish_step
from trackcore.identity.resolver import TargetResolver, assign_image_targets
from trackcore.identity.samples import SLOT_SECONDS, SLOTS_PER_STEP, STEP_SECONDS
from trackcore.identity.state import SiteState, deserialize_state, serialize_state
from trackcore.identity.step import create_step
from trackcore.tracks import FILLED, Tracks
from trackcore.validation import to_embeddings

MAX_LOOKAHEAD_SECONDS = 10.0
_EMBEDDING_INTERVAL_SECONDS = 0.5  # `update` uses one frame's vectors in each; the others are nearly the same
REPORT_INTERVAL_SECONDS = 1.0  # a report may hold points from this long before its time


@dataclass
class _CameraSettings:
    image_size: tuple[int, int]
    homography: list[float] | None
    travel_times: TravelTimes


class MultiCameraTracker:
    """Gives the tracks of a site's cameras one global ID for each person, and a ground position where it can.

    It decides in steps of one second of event time, each once `lookahead_seconds` more have been reported. Results
    depend only on the sequence of inputs, which must be in time order across the cameras.

    Args:
        first_id: the first global ID.
        lookahead_seconds: from 0 to 10. Less gives IDs sooner and makes more mistakes.
        retention_seconds: how long a person who has left can still be recognised.

    Raises:
        InvalidInputError: an argument is out of range.
    """

    def __init__(self, first_id: int = 1, lookahead_seconds: float = 2.0, retention_seconds: float = 600.0) -> None:
        if first_id < 1:
            raise InvalidInputError(f"first_id must be at least 1, not {first_id}")
        if not 0 <= lookahead_seconds <= MAX_LOOKAHEAD_SECONDS:
            raise InvalidInputError(
                f"lookahead_seconds must be from 0 to {MAX_LOOKAHEAD_SECONDS:g}, not {lookahead_seconds}"
            )
        if not retention_seconds >= 0:
            raise InvalidInputError(f"retention_seconds must be at least 0, not {retention_seconds}")
        self._lookahead_slot_count = math.ceil(lookahead_seconds / SLOT_SECONDS)
        self._retention_seconds = retention_seconds
        self.ignored_track_count = 0
        """How often a new track was ignored because the site had `intake.MAX_TRACK_COUNT` live tracks."""
        self._camera_settings: dict[str, _CameraSettings] = {}
        self._set_state(SiteState(next_id=first_id))

    @property
    def next_id(self) -> int:
        """The lowest global ID that has not been used."""
        return self._state.next_id

    @property
    def decided_time(self) -> float | None:
        """The site time before which everything is decided, or None before the first step."""
        return None if self._state.next_step is None else self._state.next_step * STEP_SECONDS

    @property
    def track_count(self) -> int:
        return len(self._state.tracks)

    def set_camera(
        self,
        camera: str,
        image_size: tuple[int, int],
        homography: ArrayLike | None = None,
        travel_times: TravelTimes | None = None,
    ) -> None:
        """Declare a camera for `update`, or change it.

        Args:
            camera: its name.
            image_size: the width and height of its frames, in pixels.
            homography: the 3x3 matrix from a foot point in pixels to the ground, in any unit that all cameras share.
            travel_times: by other camera, the minimum and maximum seconds to walk from there to this one.

        Raises:
            InvalidInputError: `image_size` is not positive, or `homography` is not a finite, invertible 3x3 matrix.
        """
        if len(image_size) != 2 or not all(1 <= side <= MAX_PIXELS for side in image_size):
            raise InvalidInputError(f"image_size must be a positive width and height, not {image_size}")
        width, height = image_size
        values = None if homography is None else _flatten_homography(homography)
        self._camera_settings[camera] = _CameraSettings((int(width), int(height)), values, dict(travel_times or {}))

    def update(
        self, camera: str, tracks: Tracks, timestamp: float, *, vectors: ArrayLike | None = None
    ) -> list[IdentityUpdate]:
        """Add one frame of a camera's tracks, and return the steps that became due before it.

        Args:
            camera: a name that was given to `set_camera`.
            tracks: what that camera's tracker returned.
            timestamp: the frame's capture time in seconds, on a clock that all cameras share.
            vectors: an appearance embedding for each of `tracks`, from the same model for all cameras.

        Raises:
            InvalidInputError: the camera is unknown, `vectors` has the wrong shape, or as for `add_report`.
        """
        settings = self._camera_settings.get(camera)
        if settings is None:
            raise InvalidInputError(f"camera {camera!r} is unknown; call set_camera first")
        embeddings = [b""] * len(tracks)
        if vectors is not None:
            rows = to_embeddings(vectors, len(tracks))
            if self._is_embedding_due(camera, timestamp):
                embeddings = [row.tobytes() for row in rows]
        left, top, right, bottom = tracks.boxes.T
        scores = np.where(tracks.table["origin"] == FILLED, 0.0, tracks.scores)
        points = create_points(timestamp, (left + right) / 2, bottom, bottom - top, right - left, scores)
        reports = [
            TrackReport(track_id, class_id, point_count=1, embedding=embedding)
            for track_id, class_id, embedding in zip(
                tracks.ids.tolist(), tracks.classes.tolist(), embeddings, strict=True
            )
        ]
        report = CameraReport(camera, float(timestamp), settings.image_size, reports, points.tobytes())
        report.homography = settings.homography
        report.travel_times = settings.travel_times
        return self.add_report(report)

    def get_global_ids(self, camera: str, tracks: Tracks) -> Array:
        """Return the latest decided global ID of each of a camera's `tracks`, or 0 for one that has none yet."""
        keys = [self._track_keys.get((camera, track_id)) for track_id in tracks.ids.tolist()]
        return np.array([NO_PERSON if key is None else self._state.tracks[key].global_id for key in keys], np.int64)

    def get_assigned_tracks(self) -> list[tuple[str, int, int]]:
        """Return the camera, the track ID and the latest decided global ID of each live track that has one."""
        tracks = self._state.tracks.values()
        return [(track.camera, track.track_id, track.global_id) for track in tracks if track.global_id != NO_PERSON]

    def get_disagreements(self) -> dict[str, float]:
        """Return, by calibrated camera, the fraction of its people that no other camera sees although one should.

        Near 1, the camera's homography or clock is wrong. Cameras with too few such people are left out.
        """
        rates = {name: camera.get_disagreement() for name, camera in self._state.cameras.items()}
        return {name: rate for name, rate in rates.items() if rate is not None}

    def add_report(self, report: CameraReport) -> list[IdentityUpdate]:
        """Add several frames of a camera at once, and return the steps that became due before the report's time.

        Raises:
            InvalidInputError: a number is not finite or is out of range. The tracker is then unchanged.
        """
        validate_report(report)
        updates = self.advance(report.time + report.clock_offset)
        self.ignored_track_count += store_report(self._state, self._track_keys, report)
        return updates

    def advance(self, watermark: float) -> list[IdentityUpdate]:
        """Return the steps that are due, given that every report before the site time `watermark` has been added."""
        delay_seconds = self._lookahead_slot_count * SLOT_SECONDS + REPORT_INTERVAL_SECONDS
        updates = []
        pending_steps = self._state.pending_steps
        while pending_steps and (pending_steps[0] + 1) * STEP_SECONDS + delay_seconds < watermark:
            updates.append(self._decide_step(pending_steps.pop(0)))
        return updates

    def flush(self) -> list[IdentityUpdate]:
        """Decide everything that has been added. Call it when all cameras have ended."""
        return self.advance(math.inf)

    def clear_embeddings(self) -> None:
        """Forget everyone's appearance. Global IDs and positions stay."""
        self._state.gallery = Gallery()
        for person in self._state.people.values():
            person.appearance = Appearance()
        for track in self._state.tracks.values():
            track.embeddings = []

    def snapshot(self) -> dict[str, Any]:
        """Return the state as plain values that MessagePack can store. It does not include `set_camera`'s settings."""
        return serialize_state(self._state)

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Continue from a `snapshot`.

        Raises:
            SnapshotError: it is malformed or has an unknown version. The tracker is then unchanged.
        """
        self._set_state(deserialize_state(snapshot))

    def _is_embedding_due(self, camera: str, timestamp: float) -> bool:
        known = self._state.cameras.get(camera)
        return (
            known is None or known.last_time // _EMBEDDING_INTERVAL_SECONDS != timestamp // _EMBEDDING_INTERVAL_SECONDS
        )

    def _set_state(self, state: SiteState) -> None:
        self._state = state
        self._track_keys = {(track.camera, track.track_id): key for key, track in state.tracks.items()}

    def _decide_step(self, step_index: int) -> IdentityUpdate:
        state = self._state
        end_slot = (step_index + 1) * SLOTS_PER_STEP
        samples = state.load_samples()
        remove_expired(state, step_index, set(samples["track_key"].tolist()), self._retention_seconds)
        is_in_window = samples["slot"] < end_slot + self._lookahead_slot_count
        step = create_step(state, samples[is_in_window], end_slot)
        update = IdentityUpdate(step.end_time)
        is_on_ground = ground_tracker.track_on_ground(state, step)
        assign_image_targets(state, step, is_on_ground)
        superseded_keys = TargetResolver(state, step, update).resolve_targets()
        publish_step(state, step, update)
        for key in superseded_keys:
            state.targets.pop(key, None)
        state.sample_chunks = [step.samples[~step.is_decided].tobytes(), samples[~is_in_window].tobytes()]
        state.next_step = step_index + 1
        self._set_state(state)
        return update


def _flatten_homography(homography: ArrayLike) -> list[float]:
    try:
        matrix = np.asarray(homography, float).reshape(3, 3)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"homography must be a 3x3 matrix of numbers, not {homography!r}") from error
    if not np.isfinite(matrix).all() or np.linalg.slogdet(matrix).sign == 0:
        raise InvalidInputError(f"homography must be finite and invertible, not {matrix.tolist()}")
    return matrix.ravel().tolist()
