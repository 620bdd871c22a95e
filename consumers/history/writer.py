"""The writer that both runners share. It keeps no state outside the database, so batching changes no row."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from consumers.history import deletion
from consumers.history.appearance import insert_appearance, trim_samples
from consumers.history.tracks import apply_merges, insert_crossing, insert_tracks, insert_visit
from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import Event, Tracklets
from trackcore.errors import InvalidInputError
from trackcore.history.database import connect_writer, read_metadata, translate_errors

type Offsets = Mapping[tuple[str, int], int]  # the next offset, by topic and partition

LOCAL_ORIGIN = "run"
EVENT_TYPES = (GlobalTracks, SiteStep, Crossing, Visit, Tracklets)
_EXPIRY_INTERVAL_SECONDS = 2.0
_CHECKPOINT_TIMEOUT_SECONDS = 0.05  # for readers; the next expiry tries again
_FINAL_CHECKPOINT_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class HistoryConfig:
    """Retention applies to live cameras alone."""

    track_retention_seconds: float
    search_retention_seconds: float  # of crops and embeddings
    keeps_appearance_on_close: bool  # although nothing then deletes it in time
    timezone: str = "UTC"  # the default of queries


class HistoryWriter:
    """Its methods raise HistoryStorageError if the file cannot be written."""

    def __init__(
        self, path: Path, config: HistoryConfig, origin: str = LOCAL_ORIGIN, clock: Callable[[], float] = time.time
    ) -> None:
        """Create or continue a history. `origin` names the source of its IDs, and `clock` returns UTC seconds.

        Raises:
            InvalidInputError: The file is not a history that this version reads, or has another origin.
        """
        self._path = path
        self._config = config
        self._clock = clock
        self._appearance_retention_seconds = min(config.search_retention_seconds, config.track_retention_seconds)
        self._last_expiry_time = 0.0
        self._rewrite_time = math.inf  # when the next `rewrite_appearance` is due
        self._connection = connect_writer(path)
        with self._begin_transaction() as connection:
            stored_origin = read_metadata(connection).get("origin", origin)
            if stored_origin == origin:
                metadata = {
                    "origin": origin,
                    "search_retention": self._appearance_retention_seconds,
                    "timezone": config.timezone,
                }
                connection.executemany("REPLACE INTO metadata VALUES (?, ?)", metadata.items())
        if stored_origin != origin:
            self._connection.close()
            raise InvalidInputError(
                f"{path} holds the IDs of {stored_origin!r}, which would collide with those of {origin!r}: "
                "choose another --out, or empty it with `trackbus purge --state`"
            )
        self.write_events([])

    def read_offsets(self) -> Offsets:
        with translate_errors(self._path):
            rows = self._connection.execute("SELECT topic, partition_index, next_offset FROM offsets")
            return {(topic, partition): offset for topic, partition, offset in rows}

    def write_events(self, events: Iterable[Event], offsets: Offsets | None = None) -> None:
        """Commit the events of EVENT_TYPES and `offsets` in one transaction. Call it every second, even with none."""
        now = self._clock()
        is_expiry_due = abs(now - self._last_expiry_time) >= _EXPIRY_INTERVAL_SECONDS
        with self._begin_transaction() as connection:
            _insert_events(connection, events, now - self._appearance_retention_seconds)
            offset_rows = [(*partition, offset) for partition, offset in (offsets or {}).items()]
            connection.executemany("REPLACE INTO offsets VALUES (?, ?, ?)", offset_rows)
            if is_expiry_due:
                self._delete_expired_rows(now)
        if is_expiry_due:
            self._last_expiry_time = now
            with translate_errors(self._path):
                deletion.truncate_wal(self._connection, _CHECKPOINT_TIMEOUT_SECONDS)

    def delete_recording(self, camera: str, stream: int) -> None:
        with self._begin_transaction() as connection:
            deletion.delete_recording(connection, camera, stream)

    def close(self) -> None:
        with contextlib.closing(self._connection), translate_errors(self._path):
            with self._begin_transaction() as connection:
                keeps_appearance = self._config.keeps_appearance_on_close
                deleted_count = 0 if keeps_appearance else deletion.delete_live_appearance(connection)
                if deleted_count or self._rewrite_time < math.inf:
                    deletion.rewrite_appearance(connection)
            deletion.truncate_wal(self._connection, _FINAL_CHECKPOINT_TIMEOUT_SECONDS)
            # Out of WAL mode, it is one file that opens in a read-only directory. An open reader prevents the change.
            self._connection.execute("PRAGMA busy_timeout = 0")
            with contextlib.suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA journal_mode = DELETE")

    def _delete_expired_rows(self, now: float) -> None:
        if deletion.delete_expired_appearance(self._connection, now, self._appearance_retention_seconds):
            self._rewrite_time = min(self._rewrite_time, now + self._appearance_retention_seconds / 2)
        if now >= self._rewrite_time:
            self._rewrite_time = math.inf
            deletion.rewrite_appearance(self._connection)
        deletion.delete_expired_tracks(self._connection, now - self._config.track_retention_seconds)

    @contextlib.contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with translate_errors(self._path), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection


def _insert_events(connection: sqlite3.Connection, events: Iterable[Event], appearance_expiry_time: float) -> None:
    reporting_cameras = set()
    for event in events:
        match event:
            case GlobalTracks():
                insert_tracks(connection, event)
            case SiteStep():
                apply_merges(connection, event)
            case Crossing():
                insert_crossing(connection, event)
            case Visit():
                insert_visit(connection, event)
            case Tracklets():
                insert_appearance(connection, event, appearance_expiry_time)
                reporting_cameras.add(event.camera)
    for camera in reporting_cameras:
        trim_samples(connection, camera)
