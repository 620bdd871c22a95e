"""Checking a camera's report, and storing it until its steps are decided."""

import numpy as np

from trackcore.errors import InvalidInputError
from trackcore.identity.camera import Camera
from trackcore.identity.messages import BOX_FIELDS, CameraReport
from trackcore.identity.projection import GroundProjector
from trackcore.identity.samples import create_samples, get_slots
from trackcore.identity.state import LocalTrack, SiteState
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH

MAX_TRACK_COUNT = 8000  # live tracks in one site
MAX_PIXELS = 1e7

_MAX_TIME_SECONDS = 1e13
_MAX_POINT_AGE_SECONDS = 60.0  # before its report; an older point counts as this old
_MAX_PENDING_EMBEDDING_COUNT = 32  # for one track
_LARGE_SITE_TRACK_COUNT = 1500  # above it, samples cover two slots each, which halves the work
_IGNORED_KEY = 0


def validate_report(report: CameraReport) -> None:
    """Raises InvalidInputError if a number is not finite or exceeds its limit."""
    for name, seconds in (("time", report.time), ("clock_offset", report.clock_offset)):
        if not abs(seconds) < _MAX_TIME_SECONDS:
            raise InvalidInputError(f"{name} must be finite and below {_MAX_TIME_SECONDS:g} seconds, not {seconds}")
    points = report.points
    if len(report.tracks) > MAX_TRACK_COUNT:
        raise InvalidInputError(f"the report has {len(report.tracks)} tracks; a site's limit is {MAX_TRACK_COUNT}")
    for name, limit in (("time", _MAX_TIME_SECONDS), *((name, MAX_PIXELS) for name in BOX_FIELDS)):
        if not (is_valid := np.abs(points[name]) < limit).all():
            raise InvalidInputError(
                f"a point's {name} must be finite and below {limit:g}, not {points[name][~is_valid][0]}"
            )
    embedding_length = max((len(track.embedding) for track in report.tracks), default=0)
    if embedding_length > MAX_EMBEDDING_LENGTH:
        raise InvalidInputError(f"an embedding has {embedding_length} values; the limit is {MAX_EMBEDDING_LENGTH}")


def store_report(state: SiteState, track_keys: dict[tuple[str, int], int], report: CameraReport) -> int:
    """Return how many new tracks were ignored because of MAX_TRACK_COUNT. `track_keys` indexes `state.tracks`."""
    site_time = report.time + report.clock_offset
    _update_camera(state, report, site_time)
    points = report.points.copy()
    points["time"] = points["time"].clip(report.time - _MAX_POINT_AGE_SECONDS, report.time)
    visible = [track for track in report.tracks if track.point_count]
    point_counts = np.array([track.point_count for track in visible], np.int64)
    last_times = points["time"][np.cumsum(point_counts) - 1] + report.clock_offset
    embeddings = state.gallery.encode_embeddings(
        report.camera,
        report.embedding_model,
        [track.track_id for track in visible],
        [track.embedding for track in visible],
        site_time,
    )
    keys = []
    for reported, last_time, embedding in zip(visible, last_times.tolist(), embeddings, strict=True):
        key = track_keys.get((report.camera, reported.track_id), _IGNORED_KEY)
        if key == _IGNORED_KEY and len(state.tracks) < MAX_TRACK_COUNT:
            key = state.allocate_key()
            track_keys[report.camera, reported.track_id] = key
            state.tracks[key] = LocalTrack(report.camera, reported.track_id, reported.class_id, last_time)
        keys.append(key)
        if track := state.tracks.get(key):
            track.last_time = max(track.last_time, last_time)
            if embedding and len(track.embeddings) < _MAX_PENDING_EMBEDDING_COUNT:
                track.embeddings.append((last_time, embedding))
    for reported in report.tracks:
        if reported.has_ended and (ended_key := track_keys.get((report.camera, reported.track_id))):
            state.tracks[ended_key].has_ended = True

    point_keys = np.repeat(np.array(keys, np.int64), point_counts)
    is_kept = point_keys != _IGNORED_KEY
    slot_stride = 2 if len(state.tracks) > _LARGE_SITE_TRACK_COUNT else 1
    state.add_samples(
        create_samples(point_keys[is_kept], points[is_kept], report.clock_offset, state.first_open_slot, slot_stride)
    )
    state.schedule_step(int(get_slots(site_time)))
    return keys.count(_IGNORED_KEY)


def _update_camera(state: SiteState, report: CameraReport, site_time: float) -> None:
    """What was learned about a camera is discarded when its geometry changes."""
    camera = state.cameras.get(report.camera)
    homography = camera.projector.homography if camera and camera.projector else None
    if camera is None or camera.image_size != report.image_size or homography != report.homography:
        camera = Camera(report.image_size)
        if report.homography is not None:
            camera.projector = GroundProjector(report.homography, report.image_size)
        state.cameras[report.camera] = camera
    camera.last_time = site_time
    camera.travel_times = report.travel_times
