"""A MOTChallenge sequence directory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from producers.detections.delimited import read_delimited
from producers.detections.frame_matching import Recording, compute_frame_keys
from producers.detections.replay import RecordedRows
from producers.detections.units import check_scores, convert_boxes
from producers.homography import check_homography
from producers.sources.base import MAX_FPS, Source, SourceError, compute_stream_id, log
from producers.sources.decoding import DisplayOptions
from producers.sources.image_directory import ImageDirectory, list_images
from producers.sources.text_tables import read_table, read_text
from producers.sources.video_file import VideoFile
from schemas.events import Affine, Frame
from schemas.image import MAX_IMAGE_SIDE
from trackcore.errors import InvalidInputError
from trackcore.scores import MIN_SCORE

_MAX_FRAME_COUNT = 10_000_000
_COLUMN_COUNT = 7  # of gmc.txt
_FRAME = 0  # its column
_IDENTITY_AFFINE: Affine = (1, 0, 0, 0, 1, 0)
_INI_ENTRY = re.compile(r"""^[ \t]*(\w+)[ \t]*[=:][ \t]*["']?(.*?)["']?[ \t]*(?:[ \t][;#].*)?$""", re.MULTILINE)


class SequenceInfo:
    """The content of seqinfo.ini."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "seqinfo.ini"
        self._values: dict[str, str] = {}
        for key, value in _INI_ENTRY.findall(read_text(self._path)):
            if self._values.setdefault(key.lower(), value) != value:
                raise SourceError(f"{self._path} gives {key} twice")
        self.fps = self._parse_number("frameRate", minimum=0.001, maximum=MAX_FPS)
        self.length = int(self._parse_number("seqLength", minimum=1, maximum=_MAX_FRAME_COUNT))
        self.width = int(self._parse_number("imWidth", minimum=1, maximum=MAX_IMAGE_SIDE))
        self.height = int(self._parse_number("imHeight", minimum=1, maximum=MAX_IMAGE_SIDE))
        self.image_directory = directory / self._values.get("imdir", "img1")

    def _parse_number(self, key: str, minimum: float, maximum: int) -> float:
        text = self._values.get(key.lower())
        if text is None:
            raise SourceError(f"{self._path} has no {key}")
        if not re.fullmatch(r"\d+(\.\d+)?", text) or not minimum <= float(text) <= maximum:
            raise SourceError(f"{self._path}: {key} must be a number from {minimum:g} to {maximum}, not {text!r}")
        return float(text)


class MotSequence(Source):
    def __init__(self, camera: str, directory: Path, recorded: bool, min_score: float = MIN_SCORE) -> None:
        """det/det.txt and det/embeddings.npy are read only if `recorded`, and without scores below `min_score`."""
        super().__init__(camera)
        info = SequenceInfo(directory)
        self._info = info
        self._image_source = _open_image_source(camera, directory, info)
        rows = _read_detections(directory / "det/det.txt", info, min_score) if recorded else None
        self._detections = rows
        motion_table = np.zeros((0, _COLUMN_COUNT))
        if (directory / "gmc.txt").exists():
            motion_table = _read_frame_table(directory / "gmc.txt", info.length)
        self._motions = {int(row[_FRAME]): cast(Affine, tuple(row[1:])) for row in motion_table.tolist()}
        if (directory / "homography.txt").exists():
            self.homography = _read_homography(directory / "homography.txt")
        self.fps = info.fps
        self.length = info.length
        self.has_images = self._image_source is not None
        self.has_detections = recorded
        self.stream = compute_stream_id(
            repr((info.fps, info.length, self._image_source and self._image_source.stream)).encode(),
            b"" if rows is None else rows.keys.tobytes() + rows.boxes.tobytes(),
            motion_table.tobytes(),
        )
        if rows is not None and rows.embeddings is not None:
            self.stream ^= compute_stream_id(rows.embeddings.tobytes())

    def read_frames(self) -> Iterator[Frame]:
        if self._image_source:
            self._image_source.passes_packets = self.passes_packets
            self._image_source.seek_time = self.seek_time * self.fps / self._image_source.fps
        image_frames = self._image_source.read_frames() if self._image_source else iter(())
        next_image_frame = next(image_frames, None)
        for frame_number in range(1, self._info.length + 1):
            frame = self.create_frame(frame_number, (frame_number - 1) / self.fps, self._info.width, self._info.height)
            if next_image_frame is not None and next_image_frame.frame_number == frame_number:
                frame.image = next_image_frame.image
                next_image_frame = next(image_frames, None)
            if self._motions:
                frame.motion = self._motions.get(frame_number, _IDENTITY_AFFINE)
            if self._detections is not None:
                self._detections.add_to_frame(frame, frame_number)
            if frame.image is not None or self.has_detections or not self.has_images:
                yield frame
        if self._image_source:
            self.damaged_frame_count += self._image_source.damaged_frame_count


def _open_image_source(camera: str, directory: Path, info: SequenceInfo) -> Source | None:
    if info.image_directory.is_dir() and list_images(info.image_directory):
        return ImageDirectory(camera, info.image_directory, info.fps)
    if (directory / "video.mp4").exists():
        return VideoFile(camera, directory / "video.mp4", DisplayOptions(applies_pixel_aspect=False))
    return None


def _read_homography(path: Path) -> np.ndarray:
    homography = read_table(path, 3)
    if homography.shape != (3, 3) or not np.isfinite(homography).all():
        raise SourceError(f"{path} must hold three rows of three finite numbers")
    try:
        check_homography(homography)
    except InvalidInputError as error:
        raise SourceError(f"{path}: {error}") from error
    return homography


def _read_frame_table(path: Path, frame_count: int) -> np.ndarray:
    """An (n, 7) table whose first column holds frame numbers from 1, even if the file counts from 0."""
    table = read_table(path, _COLUMN_COUNT)
    frame_numbers = table[:, _FRAME]
    if not np.all((frame_numbers >= 0) & (frame_numbers == frame_numbers.round())):
        raise SourceError(f"{path}: the first column must hold frame numbers")
    if (frame_numbers == 0).any():
        frame_numbers += 1
    _check_last_frame(path, frame_numbers, frame_count)
    return table


def _check_last_frame(path: Path, frame_numbers: np.ndarray, frame_count: int) -> None:
    if frame_numbers.max(initial=0) > frame_count:
        raise SourceError(f"{path} has rows for frame {frame_numbers.max():.0f}, but seqLength is {frame_count}")


def _read_detections(path: Path, info: SequenceInfo, min_score: float) -> RecordedRows:
    table = read_delimited(path, [path.absolute().parents[1].name], is_sequence_file=True)
    if len(table.keys) == 0:
        log.warning("%s holds no detections", path)
    check_scores(table, min_score)
    keys = compute_frame_keys(table, Recording((), None, info.fps))
    if table.key_type == "seconds":
        keys = (keys * info.fps).round() + 1
    _check_last_frame(path, keys, info.length)
    embeddings_path = path.with_name("embeddings.npy")
    corners = convert_boxes(table, info.width, info.height)
    return RecordedRows(table, keys, corners, min_score, embeddings_path if embeddings_path.exists() else None)
