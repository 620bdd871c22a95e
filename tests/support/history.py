"""Events for the history writer, and the content of a history."""

import contextlib
import sqlite3

import numpy as np

from consumers.history.writer import HistoryConfig, HistoryWriter
from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import Crop, Merge, Tracklet, Tracklets
from schemas.image import FrameImage
from trackcore import embed_image
from trackcore.history.database import read_snapshot
from trackcore.history.schema import DATA_TABLES, STREAM_TABLES

CONFIG = HistoryConfig(track_retention_seconds=3600, search_retention_seconds=600, keeps_appearance_on_close=False)
_STREAM_FIELDS = {"site": "site", "camera": "door", "stream": 1, "live": False, "width": 640, "height": 480}


def make_tracks(start_time, track_id, global_id, **fields):
    """One second of one track, with five points."""
    return GlobalTracks(
        **_STREAM_FIELDS | fields,
        time=start_time + 1,
        times=[start_time + index / 5 for index in range(5)],
        ids=[track_id] * 5,
        global_ids=[global_id] * 5,
        boxes=[(10.4 + index, 20.6, 50, 120) for index in range(5)],
        scores=[0.9] * 5,
        classes=[0] * 5,
        positions=[(1.5, index) for index in range(5)],
    )


def make_report(start_time, track_id, embedding=b"", jpeg=b"", quality=0.5, **fields):
    crops = [Crop(track_id, frame_number=1, quality=quality, jpeg=jpeg)] if jpeg else []
    tracklet = Tracklet(track_id, "alive", 0, [(start_time, 30, 120, 100)], embedding, crops)
    fields = _STREAM_FIELDS | {"embedding_model": "colour"} | fields
    return Tracklets(**fields, time=start_time + 1, frame_number=1, tracklets=[tracklet])


def make_crossing(time, track_id, global_id, **fields):
    defaults = {"site": "site", "camera": "door", "line": "entrance", "direction": "down"}
    return Crossing(**defaults | fields, time=time, track_id=track_id, global_id=global_id)


def make_visit(start_time, end_time, track_id, global_id, **fields):
    times = {"time": end_time, "start_time": start_time, "end_time": end_time, "duration": end_time - start_time}
    defaults = {"site": "site", "camera": "door", "zone": "queue"}
    return Visit(**defaults | times | fields, track_id=track_id, global_id=global_id)


def make_merge(time, retired_id, kept_id, **fields):
    return SiteStep(**{"site": "site"} | fields, time=time, merges=[Merge(retired_id, kept_id)])


def draw_person(global_id, seed=0):
    """A 40x100 RGB crop in two colours that depend on `global_id`, with noise that depends on `seed`."""
    colours = np.random.default_rng(global_id).uniform(0, 255, (2, 1, 3))
    image = colours.repeat(50, axis=0) + np.random.default_rng(seed).normal(0, 12, (100, 40, 3))
    return image.clip(0, 255).astype(np.uint8)


def make_appearance_events(global_ids, cameras=("door", "till"), start_time=0, **fields):
    """Each camera in turn shows all of these people for three seconds. A track's ID is 100 plus its global ID."""
    events = []
    for index, camera in enumerate(camera for camera in cameras for _ in range(3)):
        for global_id in global_ids:
            image = draw_person(global_id, seed=1 + index)
            embedding = embed_image(image, appearance="colour").tobytes()
            track = {"start_time": start_time + index, "track_id": 100 + global_id, "camera": camera} | fields
            events.append(make_report(**track, embedding=embedding, jpeg=FrameImage(image).jpeg()))
            events.append(make_tracks(**track, global_id=global_id))
    return events


def write_history(path, events, config=CONFIG, **options):
    with contextlib.closing(HistoryWriter(path, config, **options)) as writer:
        writer.write_events(events)
    return path


def select_rows(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def dump_history(path):
    """Every data table's rows, sorted. `stream_id` depends on the order of arrival, so its camera replaces it."""
    with read_snapshot(path) as connection:
        cameras = dict(connection.execute("SELECT stream_id, camera FROM streams"))
        tables = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in DATA_TABLES}
    for table in STREAM_TABLES:
        tables[table] = [(cameras[stream_id], *values) for stream_id, *values in tables[table]]
    return {table: sorted(rows, key=repr) for table, rows in tables.items()}


def read_stored_bytes(path):
    """The database file and its WAL."""
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*") if file.suffix != ".db-shm")
