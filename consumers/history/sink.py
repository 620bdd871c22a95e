"""The history of a local run."""

import contextlib
import time

from consumers.history.deletion import delete_live_appearance, rewrite_appearance
from consumers.history.writer import EVENT_TYPES, HistoryConfig, HistoryWriter
from consumers.sinks.output_directory import OutputDirectory
from schemas.analytics import GlobalTracks
from schemas.events import Event, Tracklets
from trackcore.errors import InvalidInputError
from trackcore.history.database import connect_writer, translate_errors
from trackcore.history.schema import FILE_NAME

_COMMIT_INTERVAL_SECONDS = 0.9  # below the interval of camera statuses, which arrive even while no frame does


class HistorySink:
    """With live cameras, IDs continue from run to run, and so does the history. Any other run starts a new one."""

    def __init__(self, output_directory: OutputDirectory, config: HistoryConfig, *, has_live_sources: bool) -> None:
        """Raises InvalidInputError if the history to continue is not one that this version's `run` can write."""
        if not has_live_sources:
            _archive_history(output_directory)
        self._writer = HistoryWriter(output_directory.path / FILE_NAME, config)
        self._events: list[Event] = []
        self._file_streams: set[tuple[str, int]] = set()  # camera and stream
        self._last_commit_time = time.monotonic()

    def write_event(self, event: Event) -> None:
        if isinstance(event, EVENT_TYPES):
            if isinstance(event, GlobalTracks | Tracklets) and not event.live:
                self._replace_recording(event.camera, event.stream)
            self._events.append(event)
        if time.monotonic() - self._last_commit_time >= _COMMIT_INTERVAL_SECONDS:
            self._commit_events()

    def close(self) -> None:
        with contextlib.closing(self._writer):
            self._commit_events()

    def _replace_recording(self, camera: str, stream: int) -> None:
        """A continued history may hold this file from an earlier run."""
        if (camera, stream) not in self._file_streams:
            self._file_streams.add((camera, stream))
            self._writer.delete_recording(camera, stream)

    def _commit_events(self) -> None:
        self._writer.write_events(self._events)
        self._events = []
        self._last_commit_time = time.monotonic()


def _archive_history(output_directory: OutputDirectory) -> None:
    """Nothing expires in the archive, so the crops and embeddings of live cameras are deleted first."""
    path = output_directory.path / FILE_NAME
    if path.is_file():
        with (
            contextlib.suppress(InvalidInputError),  # another program's file moves as it is
            contextlib.closing(connect_writer(path)) as connection,
            translate_errors(path),
        ):
            connection.execute("BEGIN IMMEDIATE")
            if delete_live_appearance(connection):
                rewrite_appearance(connection)
            connection.commit()
    for suffix in ("", "-wal", "-shm"):  # SQLite leaves the last two after a crash, or while a reader is open
        output_directory.reserve_path(FILE_NAME + suffix)
