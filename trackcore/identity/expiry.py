"""Keeping a site's state bounded."""

import heapq

from trackcore.identity.samples import STEP_SECONDS
from trackcore.identity.state import SiteState

_MAX_TARGET_AGE_SECONDS = 6.0  # unseen on the ground; after that, only the gallery can restore an ID
_MAX_TRACK_AGE_SECONDS = 60.0  # unseen, for a track that was never reported as ended
_MAX_STATIONARY_COUNT = 500


def remove_expired(state: SiteState, step_index: int, pending_track_keys: set[int], retention_seconds: float) -> None:
    """Remove what has expired by the start of a step. `pending_track_keys` are the tracks with undecided samples."""
    time = step_index * STEP_SECONDS
    state.tracks = {
        key: track
        for key, track in state.tracks.items()
        if key in pending_track_keys or (not track.has_ended and time - track.last_time <= _MAX_TRACK_AGE_SECONDS)
    }
    # A target that is not on the ground has its track's key.
    state.targets = {
        key: target
        for key, target in state.targets.items()
        if key in state.tracks or (target.filter and time - target.last_time <= _MAX_TARGET_AGE_SECONDS)
    }
    active_ids = {track.global_id for track in state.tracks.values()}
    active_ids.update(target.global_id for target in state.targets.values())
    # A stationary object is recognised by its position, so it is kept even without an appearance.
    stationary = [
        (person.last_time, global_id)
        for global_id, person in state.people.items()
        if not person.has_moved and global_id not in active_ids and time - person.last_time <= retention_seconds
    ]
    active_ids.update(global_id for _, global_id in heapq.nlargest(_MAX_STATIONARY_COUNT, stationary))
    state.gallery.remove_expired(state.people, active_ids, time, retention_seconds)
    max_camera_age = max(retention_seconds, _MAX_TRACK_AGE_SECONDS)
    used_cameras = {track.camera for track in state.tracks.values()}
    state.cameras = {
        name: camera
        for name, camera in state.cameras.items()
        if name in used_cameras or time - camera.last_time <= max_camera_age
    }
