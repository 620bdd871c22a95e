"""The rows for tracks, merges, crossings and visits. Every `global_id` in the database is the ID after all merges.

Topics may interleave in any order: a merge rewrites the rows before it, and later rows look their ID up in `merges`.
"""

import itertools
import sqlite3

from msgspec.structs import asdict

from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import Tracklets
from schemas.id_map import NO_GLOBAL_ID

_MERGED_ID = f"""coalesce(
    (SELECT kept_id FROM merges WHERE retired_id = :global_id AND site = :site), nullif(:global_id, {NO_GLOBAL_ID}))"""


def upsert_stream(connection: sqlite3.Connection, event: GlobalTracks | Tracklets, start_time: float) -> int:
    """Extend the stream's times to `start_time` and the event's, and return its `stream_id`."""
    (stream_id,) = connection.execute(
        """INSERT INTO streams (site, camera, stream, live, width, height, start_time, end_time)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT DO UPDATE
        SET start_time = min(start_time, excluded.start_time), end_time = max(end_time, excluded.end_time)
        RETURNING stream_id""",
        (event.site, event.camera, event.stream, event.live, event.width, event.height, start_time, event.time),
    ).fetchone()
    return stream_id


def insert_tracks(connection: sqlite3.Connection, event: GlobalTracks) -> None:
    stream_id = upsert_stream(connection, event, min(event.times, default=event.time))
    keys = list(zip(event.ids, event.global_ids, strict=True))
    positions = event.positions or itertools.repeat(None)
    # SQLite stores a NaN as NULL, and its CAST saturates.
    connection.executemany(
        f"INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?, {'CAST(? + 0.5 AS INTEGER), ' * 4}?, ?)",
        (
            (stream_id, time, *key, *box, *(position or (None, None)))
            for time, key, box, position in zip(event.times, keys, event.boxes, positions, strict=False)
        ),
    )
    start_times = dict(zip(reversed(keys), reversed(event.times), strict=True))
    last_rows = {key: row for row, key in enumerate(keys)}
    connection.executemany(
        f"""INSERT INTO segments
        VALUES (:stream_id, :track_id, :global_id, {_MERGED_ID}, :class_name, :start_time, :end_time)
        ON CONFLICT DO UPDATE
        SET start_time = min(start_time, excluded.start_time), end_time = max(end_time, excluded.end_time)""",
        (
            {
                "stream_id": stream_id,
                "site": event.site,
                "track_id": key[0],
                "global_id": key[1],
                "class_name": event.get_class_name(row),
                "start_time": start_times[key],
                "end_time": event.times[row],
            }
            for key, row in last_rows.items()
        ),
    )


def apply_merges(connection: sqlite3.Connection, step: SiteStep) -> None:
    for merge in step.merges:
        parameters = {"site": step.site, "retired_id": merge.retired, "global_id": merge.kept}
        for statement in (
            f"INSERT OR IGNORE INTO merges VALUES (:retired_id, :site, coalesce({_MERGED_ID}, 0), :time, :live)",
            f"UPDATE merges SET kept_id = coalesce({_MERGED_ID}, 0) WHERE kept_id = :retired_id AND site = :site",
            f"UPDATE crossings SET global_id = {_MERGED_ID} WHERE global_id = :retired_id AND site = :site",
            f"UPDATE visits SET global_id = {_MERGED_ID} WHERE global_id = :retired_id AND site = :site",
            f"""UPDATE segments SET global_id = {_MERGED_ID} WHERE global_id = :retired_id
            AND (SELECT site FROM streams WHERE stream_id = segments.stream_id) = :site""",
        ):
            connection.execute(statement, parameters | {"time": step.time, "live": step.live})


def insert_crossing(connection: sqlite3.Connection, crossing: Crossing) -> None:
    connection.execute(
        f"INSERT INTO crossings VALUES (:site, :camera, :line, :direction, :track_id, {_MERGED_ID}, :time, :live)",
        asdict(crossing),
    )


def insert_visit(connection: sqlite3.Connection, visit: Visit) -> None:
    connection.execute(
        f"INSERT INTO visits VALUES (:site, :camera, :zone, :track_id, {_MERGED_ID}, :start_time, :end_time, :live)",
        asdict(visit),
    )
