"""The output directory: one run's files, the rotation of live files, and the archive of earlier runs."""

import contextlib
import hashlib
import itertools
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from filelock import FileLock, Timeout

from consumers.sinks.run_journal import RunJournal
from trackcore.errors import TrackbusError

log = logging.getLogger("trackbus")

ROTATION_SECONDS = 3600.0
_MAX_NAME_BYTES = 180  # leaves room for suffixes within the usual limit of 255


class OutputError(TrackbusError):
    """The output directory cannot be used."""


def escape_file_name(camera: str) -> str:
    """Distinct for distinct names, and never a path or a hidden file."""
    name = re.sub(r"^\.|[^\w .+,=()-]", lambda match: quote(match[0], safe="").replace(".", "%2E"), camera)
    if len(name.encode()) > _MAX_NAME_BYTES:
        prefix = name.encode()[: _MAX_NAME_BYTES - 20].decode(errors="ignore")
        return f"{prefix}-{hashlib.sha256(camera.encode()).hexdigest()[:12]}"
    return name


@dataclass(frozen=True)
class _StartTime:
    utc: time.struct_time
    monotonic: float


class OutputDirectory:
    """Nothing in it is overwritten or deleted: a file that conflicts with an output moves to earlier/<n>/.

    A `name` is a path relative to the directory.
    """

    def __init__(self, path: Path, sources: list[Path]) -> None:
        """The files and directories in `sources` are never moved."""
        self.path = path
        self._sources = {source.resolve() for source in sources}
        self._journal: RunJournal | None = None
        self._archive_directory: Path | None = None
        self._start_times: dict[str, _StartTime] = {}
        path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def start_run(self) -> Iterator[RunJournal]:
        """Lock the directory, and archive all files of the previous run. Create the sinks inside this block.

        Raises OutputError if another run is writing here.
        """
        lock = FileLock(self.path / ".trackbus-lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise OutputError(f"another run is writing to {self.path}: choose another --out") from None
        try:
            journal = RunJournal(self.path / ".trackbus-journal")
            for name in journal.previous_outputs:
                self._archive_previous_output(name)
            journal.start_run()
            self._journal = journal
            yield journal
        finally:
            lock.release()

    def check_not_source(self, name: str) -> None:
        """Raises OutputError if an output with this name would displace a source."""
        if self._contains_source(name):
            raise OutputError(f"{self.path / name} is a source, and would be an output too: choose another --out")

    def reserve_path(self, name: str) -> Path:
        """The path for a new output file or directory. It does not exist, but its parent does."""
        self.check_not_source(name)
        self._archive(name)
        if self._journal:
            self._journal.record_output(name)
        self._start_times[name] = _StartTime(time.gmtime(), time.monotonic())
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def is_rotation_due(self, name: str) -> bool:
        return time.monotonic() - self._start_times[name].monotonic >= ROTATION_SECONDS

    def rotate_file(self, name: str) -> None:
        """Move a closed file into rotated/, with its UTC start time before its suffix."""
        stem, _, suffix = name.rpartition(".")
        start_time = time.strftime("%Y%m%dT%H%M%SZ", self._start_times.pop(name).utc)
        rotated_name = f"rotated/{stem}.{start_time}.{suffix}"
        with contextlib.suppress(FileNotFoundError):  # the user has moved or deleted it
            (self.path / name).rename(self.reserve_path(rotated_name))
        del self._start_times[rotated_name]

    def _contains_source(self, name: str) -> bool:
        path = (self.path / name).resolve()
        return any(source.is_relative_to(path) for source in self._sources)

    def _archive_previous_output(self, name: str) -> None:
        if self._contains_source(name):
            return
        self._archive(name)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # it is not empty
                (self.path / parent).rmdir()

    def _archive(self, name: str) -> None:
        path = self.path / name
        if not path.exists(follow_symlinks=False):
            return
        if self._archive_directory is None or (self._archive_directory / name).exists(follow_symlinks=False):
            candidates = (self.path / "earlier" / str(number) for number in itertools.count(1))
            self._archive_directory = next(candidate for candidate in candidates if not candidate.exists())
            log.info("earlier results move to %s", self._archive_directory)
        (self._archive_directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(self._archive_directory / name)


class PerCameraFiles:
    """A text file for each camera, opened on first use."""

    def __init__(self, output_directory: OutputDirectory, name_pattern: str) -> None:
        """`name_pattern` has {} in place of the camera's name."""
        self._output_directory = output_directory
        self._name_pattern = name_pattern
        self._open_files: dict[str, tuple[str, BinaryIO]] = {}  # the name and the file, by camera

    def write_lines(self, camera: str, lines: bytes, *, is_live: bool) -> None:
        """A live file is rotated, and flushed after each call, so that a crash leaves only whole lines."""
        name, file = self._open_files.get(camera) or self._open_file(camera)
        if is_live and self._output_directory.is_rotation_due(name):
            file.close()
            self._output_directory.rotate_file(name)
            name, file = self._open_file(camera)
        file.write(lines)
        if is_live:
            file.flush()

    def close(self) -> None:
        for _, file in self._open_files.values():
            file.close()

    def _open_file(self, camera: str) -> tuple[str, BinaryIO]:
        name = self._name_pattern.format(escape_file_name(camera))
        self._open_files[camera] = (name, self._output_directory.reserve_path(name).open("xb"))
        return self._open_files[camera]
