"""The log of l1's output that lets an interrupted run on files continue. Detection and l1 are most of a run's cost."""

import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from schemas.codec import MAX_EVENT_BYTES, InvalidEventError, decode, encode
from schemas.events import CameraStatus, EndOfStream, Event, FrameHeader, Tracks, get_header_fields
from trackcore.tracks import OBSERVATION_DTYPE

PROGRESS_FILE_NAME = ".trackbus-progress"
_LENGTH = struct.Struct("<I")  # precedes each event
_OWNER_ONLY_MODE = 0o600  # It holds embeddings.


@dataclass
class ResumePoint:
    """How far the interrupted run came with one camera."""

    last_frame: FrameHeader
    previous_frame: FrameHeader | None = None
    next_l1_id: int = 1
    end: EndOfStream | None = None

    @property
    def is_finished(self) -> bool:
        return self.end is not None and self.end.frame_number == self.last_frame.frame_number

    @property
    def last_done_frame(self) -> FrameHeader | None:
        """An unfinished camera repeats its last frame, so that the first stages have a stream to end."""
        return self.last_frame if self.is_finished else self.previous_frame


class ProgressLog:
    """A sink. Its file starts with the job's fingerprint, and is deleted when the run is complete."""

    def __init__(self, directory: Path, fingerprint: bytes, stop: threading.Event) -> None:
        """The ends of streams that follow `stop` are not those of the files, and are not logged."""
        self._path = directory / PROGRESS_FILE_NAME
        self._new_path = directory / f"{PROGRESS_FILE_NAME}-new"
        self._fingerprint = fingerprint
        self._stop = stop
        self._new_path.unlink(missing_ok=True)
        self._file = open(os.open(self._new_path, os.O_WRONLY | os.O_CREAT, _OWNER_ONLY_MODE), "wb")  # noqa: SIM115
        self._file.write(fingerprint)

    def read_resume_points(self) -> dict[str, ResumePoint]:
        """By camera. Empty unless the previous run had the same fingerprint and was interrupted."""
        resume_points: dict[str, ResumePoint] = {}
        ends = {}
        for event in self._read_previous_events():
            if isinstance(event, Tracks):
                header = FrameHeader(**get_header_fields(event))
                if point := resume_points.get(event.camera):
                    point.previous_frame = point.last_frame
                    point.last_frame = header
                else:
                    point = resume_points[event.camera] = ResumePoint(header)
                point.next_l1_id = max(point.next_l1_id, _find_max_l1_id(event) + 1)
            elif isinstance(event, EndOfStream):
                ends[event.camera] = event
        for camera, point in resume_points.items():
            point.end = ends.get(camera)
        return resume_points

    def read_done_events(self, resume_points: dict[str, ResumePoint]) -> Iterator[Event]:
        """The previous run's input to l2 and its camera statuses, up to each camera's `last_done_frame`."""
        for event in self._read_previous_events():
            if isinstance(event, CameraStatus):
                yield event
            elif isinstance(event, Tracks):
                point = resume_points[event.camera]
                if event.frame_number < point.last_frame.frame_number:
                    yield event
                elif point.is_finished and point.end:
                    yield from (event, point.end)

    def replace_previous_log(self) -> None:
        """Call it after the replay. An interruption before then leaves the previous log in force."""
        self._file.flush()
        self._new_path.replace(self._path)

    def write_event(self, event: Event) -> None:
        is_source_state = isinstance(event, CameraStatus | EndOfStream) and not self._stop.is_set()
        if is_source_state or (isinstance(event, Tracks) and event.level == 1):
            data = encode(event)
            self._file.write(_LENGTH.pack(len(data)) + data)
            if isinstance(event, CameraStatus):  # once a second
                self._file.flush()

    def close(self) -> None:
        self._file.close()

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def _read_previous_events(self) -> Iterator[Event]:
        if self._path.exists():
            with self._path.open("rb") as file:
                if file.read(len(self._fingerprint)) == self._fingerprint:
                    yield from _read_events(file)


def _find_max_l1_id(tracks: Tracks) -> int:
    """The observations also hold the tracks that are not yet confirmed."""
    rows = np.frombuffer(tracks.observations.rows if tracks.observations else b"", OBSERVATION_DTYPE)
    return max([int(rows["id"].max(initial=0)), *tracks.ids])


def _read_events(file: BinaryIO) -> Iterator[Event]:
    """Up to the first record that a crash has truncated."""
    while len(prefix := file.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(prefix)
        try:
            yield decode(file.read(min(length, MAX_EVENT_BYTES)))
        except InvalidEventError:
            return
