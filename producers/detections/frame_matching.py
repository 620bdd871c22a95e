"""Deciding which frame of a source each row of a table belongs to."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np

from producers.detections.table import DetectionTable
from producers.sources.base import SourceError, log
from trackcore.arrays import Array

_FILE_SUFFIX = re.compile(r"(_(jpe?g|png)\.rf\.\w+)?(\.(jpe?g|png|bmp|webp|tiff?|txt))*$", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>\d{1,15})\D*")
_LENGTH_TOLERANCE = 1.02  # A container's frame count may be an estimate.


@dataclass(frozen=True)
class Recording:
    """What is known of a source before its first frame."""

    names: Collection[str]  # of the camera, and of its file without the suffix
    frame_count: int | None
    fps: float
    image_names: Sequence[str] = ()  # of its frames, if they are files
    first_frame: int | None = None  # the number that the user says the table gives the first frame


def compute_frame_keys(table: DetectionTable, recording: Recording) -> Array:
    """Return each row's frame number from 1, or its seconds if the table has times. NaN marks another camera's row.

    Raises:
        SourceError: The table does not fit the recording.
    """
    if len(table.keys) == 0:
        return np.zeros(0)
    if table.key_type == "seconds":
        duration = (recording.frame_count or np.inf) / recording.fps
        if not (table.keys.min() >= 0 and table.keys.max() <= _LENGTH_TOLERANCE * duration + 1):
            raise SourceError(
                f"{table.path}: times run from {table.keys.min():g} to {table.keys.max():g}, but must be seconds "
                f"from the start of a recording of {duration:.1f} s. Name a column of milliseconds time_ms"
            )
        return table.keys
    if table.key_type == "number":
        return _count_from_one(table, table.keys, table.first_frame, recording)
    return _number_images(table, recording)[table.keys]


def _get_stem(name: str) -> str:
    return _FILE_SUFFIX.sub("", PureWindowsPath(name).name)  # This class splits at both kinds of slash.


def _number_images(table: DetectionTable, recording: Recording) -> Array:
    stems = [_get_stem(name) for name in table.image_names]
    number_by_stem = {_get_stem(name): number for number, name in enumerate(recording.image_names, 1)}
    if all(stem in number_by_stem for stem in stems) and len(set(stems)) == len(stems):
        return np.array([number_by_stem[stem] for stem in stems], float)
    if number_by_stem and not all(stem.isdecimal() for stem in stems):
        unknown_stems = [stem for stem in stems if stem not in number_by_stem]
        if unknown_stems:
            raise SourceError(f"{table.path} names the image {unknown_stems[0]!r}, which the source does not have")
    matches = [_NUMBERED_NAME.fullmatch(stem) for stem in stems]
    if None in matches:
        raise SourceError(f"{table.path}: the name {table.image_names[matches.index(None)]!r} has no frame number")
    prefixes = np.array([match["prefix"].rstrip("_- ") for match in matches if match])
    numbers = np.array([float(match["number"]) for match in matches if match])
    is_named_after_video = np.isin(prefixes, list(recording.names))
    if len(set(prefixes)) > 1 and not is_named_after_video.any():
        raise SourceError(
            f"{table.path} holds the frames of several videos ({', '.join(sorted(set(prefixes)))[:200]}), "
            "and none has this source's name"
        )
    is_selected = is_named_after_video | (len(set(prefixes)) == 1)
    if len(set(numbers[is_selected])) < np.count_nonzero(is_selected):
        raise SourceError(f"{table.path}: several of its images have the same frame number")
    # Ultralytics writes VIDEO_1.txt for a video's first frame.
    is_ultralytics = table.path.is_dir() and is_named_after_video.any()
    frame_numbers = np.full(len(numbers), np.nan)
    frame_numbers[is_selected] = _count_from_one(table, numbers[is_selected], 1 if is_ultralytics else None, recording)
    return frame_numbers


def _count_from_one(table: DetectionTable, numbers: Array, default_first: int | None, recording: Recording) -> Array:
    is_valid = (numbers >= 0) & (numbers == numbers.round()) & np.isfinite(numbers)
    if not is_valid.all():
        raise SourceError(f"{table.path}: {numbers[~is_valid][0]:g} is not one of the frame numbers 0, 1, 2, ...")
    frame_count = recording.frame_count
    first_frame = recording.first_frame
    if first_frame is None:
        first_frame = 0 if numbers.min() == 0 else 1
        is_certain = first_frame == 0 or default_first is not None or numbers.max() >= (frame_count or np.inf)
        if not is_certain:
            log.warning(
                "%s has neither a frame 0 nor the last frame, so it may count frames from 0 or from 1. "
                "Assuming 1; --detections-first-frame says which",
                table.path,
            )
    if numbers.min() < first_frame:
        raise SourceError(f"{table.path} has frame {numbers.min():.0f}, but the first frame is set to {first_frame}")
    frame_numbers: Array = numbers - first_frame + 1
    if frame_count and frame_numbers.max() > _LENGTH_TOLERANCE * frame_count + 1:
        raise SourceError(
            f"{table.path} has rows for frame {numbers.max():.0f}, but the source has {frame_count} frames. "
            "Check the file, or set --detections-first-frame"
        )
    return frame_numbers
