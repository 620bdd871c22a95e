"""Deleting rows so that they also leave the disk. SQLite's `secure_delete` overwrites them with zeros."""

import contextlib
import math
import sqlite3
from pathlib import Path

from trackcore.history.database import BUSY_TIMEOUT_SECONDS, HistoryStorageError, connect_writer, translate_errors
from trackcore.history.schema import APPEARANCE_TABLES, DATA_TABLES, STREAM_TABLES

_MAX_CLOCK_LEAD_SECONDS = 60.0  # of a camera's clock; what is stamped later than this would outlive its retention
_MAX_REWRITTEN_ROW_COUNT = 20_000  # A larger table would stall the writer for seconds.
_LIVE_STREAM_IDS = "SELECT stream_id FROM streams WHERE live"


def delete_expired_appearance(connection: sqlite3.Connection, now: float, retention_seconds: float) -> int:
    """Delete live crops and embeddings older than `retention_seconds` at the UTC time `now`. Returns their count."""
    initial_change_count = connection.total_changes
    for table in APPEARANCE_TABLES:
        connection.execute(f"DELETE FROM {table} WHERE live AND time < ?", (now - retention_seconds,))
        connection.execute(f"DELETE FROM {table} WHERE live AND time > ?", (now + _MAX_CLOCK_LEAD_SECONDS,))
    return connection.total_changes - initial_change_count


def delete_live_appearance(connection: sqlite3.Connection) -> int:
    return delete_expired_appearance(connection, math.inf, retention_seconds=0)


def rewrite_appearance(connection: sqlite3.Connection) -> None:
    """Move the crops and embeddings to new pages, inside a transaction, so that the old pages are zeroed.

    When SQLite rebalances a B-tree, it can leave a copy of a row in a page's free space, which no deletion reaches.
    """
    for table in APPEARANCE_TABLES:
        (row_count,) = connection.execute(f"SELECT count(*) FROM {table}").fetchone()
        if row_count <= _MAX_REWRITTEN_ROW_COUNT:
            connection.execute(f"CREATE TABLE retained AS SELECT * FROM {table} ORDER BY rowid")
            connection.execute(f"DELETE FROM {table}")
            connection.execute(f"INSERT INTO {table} SELECT * FROM retained")
            connection.execute("DROP TABLE retained")


def delete_expired_tracks(connection: sqlite3.Connection, expiry_time: float) -> None:
    """Delete what live cameras saw before `expiry_time`. Call `delete_expired_appearance` first."""
    for statement in (
        f"DELETE FROM points WHERE stream_id IN ({_LIVE_STREAM_IDS} AND start_time < :time) AND time < :time",
        f"DELETE FROM segments WHERE end_time < :time AND +stream_id IN ({_LIVE_STREAM_IDS})",
        "DELETE FROM crossings WHERE time < :time AND live",
        "DELETE FROM visits WHERE end_time < :time AND live",
        "DELETE FROM merges WHERE time < :time AND live",
        "DELETE FROM streams WHERE end_time < :time AND live",
    ):
        connection.execute(statement, {"time": expiry_time})


def delete_recording(connection: sqlite3.Connection, camera: str, stream: int) -> None:
    """Delete the rows of one file's stream."""
    streams = connection.execute(
        "SELECT stream_id, site, start_time, end_time FROM streams WHERE camera = ? AND stream = ? AND NOT live",
        (camera, stream),
    )
    for stream_id, site, start_time, end_time in streams.fetchall():
        for table, time_column in (("crossings", "time"), ("visits", "end_time")):
            connection.execute(
                f"""DELETE FROM {table} WHERE site = ? AND camera = ? AND {time_column} BETWEEN ? AND ?
                AND track_id IN (SELECT track_id FROM segments WHERE stream_id = ?)""",
                (site, camera, start_time, end_time, stream_id),
            )
        for table in STREAM_TABLES:
            connection.execute(f"DELETE FROM {table} WHERE stream_id = ?", (stream_id,))


def truncate_wal(connection: sqlite3.Connection, timeout_seconds: float) -> bool:
    """Move all changes into the database file, and empty the WAL. Returns False if a reader still needs old pages."""
    connection.execute(f"PRAGMA busy_timeout = {round(timeout_seconds * 1000)}")
    is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
    return not is_blocked


def purge_history(path: Path, *, deletes_offsets: bool, timeout_seconds: float = BUSY_TIMEOUT_SECONDS) -> None:
    """Delete all data, even while a writer runs. With `deletes_offsets`, the file can then follow other topics.

    Raises:
        InvalidInputError: The file is not a history that this version reads.
        HistoryStorageError: The file cannot be written, or a reader kept the rows on disk for `timeout_seconds`.
    """
    with contextlib.closing(connect_writer(path)) as connection, translate_errors(path):
        statements = [f"DELETE FROM {table};" for table in DATA_TABLES]
        if deletes_offsets:
            statements.append("DELETE FROM offsets; DELETE FROM metadata WHERE name = 'origin';")
        # VACUUM rewrites the file, so zeroing every page first would only fill the WAL.
        connection.executescript(f"PRAGMA secure_delete = OFF; BEGIN IMMEDIATE; {''.join(statements)} COMMIT; VACUUM;")
        if not truncate_wal(connection, timeout_seconds):
            raise HistoryStorageError(f"another program is reading {path}, so its rows are still on disk: purge again")
