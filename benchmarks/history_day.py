"""A simulated day of a busy site, written through the history writer in batches of many minutes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from consumers.history.writer import HistoryWriter
from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import Crop, Event, Merge, Tracklet, Tracklets
from trackbus.config.history import resolve_history_config
from trackbus.config.settings import Settings
from trackcore.arrays import Array
from trackcore.vision.embeddings import STRIPE_FEATURES

CAMERA_COUNT = 20
START_TIME = 1_780_012_800  # midnight UTC
TRACKS_PER_CAMERA = 2400
TRACK_SECONDS = 20
CAMERAS_PER_PERSON = 5
HOURS_WITH_CROPS = 1  # the last; a day of them would take most of the time, and no query reads more than a few
TARGET_ID = 4321  # the person who looks like the photo
_POINTS_PER_TRACK = 5 * TRACK_SECONDS
_TRACKS_PER_HOUR = TRACKS_PER_CAMERA // 24
_REPORTS_PER_TRACK = 2  # A real track has one a second, which are averaged into the same row.
_GROUP_COUNT = CAMERA_COUNT // CAMERAS_PER_PERSON  # Each group of cameras has its own people.
_MERGE_INTERVAL = 50  # people


def write_day(path: Path, target_embedding: Array, jpeg: bytes) -> None:
    """It is a dated recording, so nothing expires. Everyone's embedding is `target_embedding` plus differences."""
    random = np.random.default_rng(0)
    differences = random.normal(0, 2.0, (_GROUP_COUNT * TRACKS_PER_CAMERA + 1, len(target_embedding))).astype("f4")
    differences[TARGET_ID] *= 2
    embeddings = target_embedding + differences - differences[TARGET_ID]
    with contextlib.closing(HistoryWriter(path, resolve_history_config(Settings()))) as writer:
        for hour in range(24):
            hour_jpeg = jpeg if hour >= 24 - HOURS_WITH_CROPS else None
            for camera_index in range(CAMERA_COUNT):
                writer.write_events(_generate_hour(hour, camera_index, embeddings, hour_jpeg, random))
        merges = [Merge(global_id + 1, global_id) for global_id in range(2, len(embeddings) - 1, _MERGE_INTERVAL)]
        writer.write_events([SiteStep(site="site", time=START_TIME + 86_400, merges=merges)])


def _generate_hour(
    hour: int, camera_index: int, embeddings: Array, jpeg: bytes | None, random: np.random.Generator
) -> Iterator[Event]:
    camera = {"site": "site", "camera": f"camera-{camera_index}"}
    stream = camera | {"stream": 1, "live": False, "width": 1920, "height": 1080}
    track_ids = 1 + hour * _TRACKS_PER_HOUR + np.arange(_TRACKS_PER_HOUR)
    global_ids = (track_ids - 1) * _GROUP_COUNT + camera_index // CAMERAS_PER_PERSON + 1
    start_times = START_TIME + 3600 * hour + np.sort(random.uniform(0, 3600 - TRACK_SECONDS, _TRACKS_PER_HOUR))
    times = (start_times[:, None] + np.arange(_POINTS_PER_TRACK) / 5).ravel()
    order = np.argsort(times)
    corners = random.uniform(130, 800, (2, len(times)))
    yield GlobalTracks(
        **stream,
        time=START_TIME + 3600 * (hour + 1),
        times=times[order].tolist(),
        ids=track_ids.repeat(_POINTS_PER_TRACK)[order].tolist(),
        global_ids=global_ids.repeat(_POINTS_PER_TRACK)[order].tolist(),
        boxes=list(zip(*corners.tolist(), *(corners + np.array([[80], [200]])).tolist(), strict=True)),
        scores=[0.9] * len(times),
        classes=[0] * len(times),
        positions=list(zip(*(corners / 100).tolist(), strict=True)),
    )
    for track_id, global_id, time in zip(track_ids.tolist(), global_ids.tolist(), start_times.tolist(), strict=True):
        person = camera | {"track_id": track_id, "global_id": global_id}
        end_time = time + TRACK_SECONDS / 2
        yield Crossing(**person, time=time, line="entrance", direction="down")
        yield Visit(**person, time=end_time, zone="queue", start_time=time, end_time=end_time, duration=end_time - time)
        for index in range(_REPORTS_PER_TRACK):
            embedding = embeddings[global_id] + 1.5 * random.standard_normal(embeddings.shape[1], np.float32)
            crops = [Crop(track_id, number, 0.5, jpeg) for number in range(3)] if jpeg and not index else []
            tracklet = Tracklet(track_id, "alive", 0, [], embedding.round().astype(np.int8).tobytes(), crops)
            yield Tracklets(
                **stream, time=time + index, frame_number=1, tracklets=[tracklet], embedding_model=STRIPE_FEATURES
            )
