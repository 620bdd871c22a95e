"""Opens the kind of source that a path or URL names."""

import os
from pathlib import Path

from producers.config import CameraConfig
from producers.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES, expand_pattern, list_suite, select_files
from producers.simulation.source import Simulator
from producers.sources.base import Source, SourceError
from producers.sources.clip_archive import ClipArchive
from producers.sources.decoding import DisplayOptions
from producers.sources.image_directory import ImageDirectory
from producers.sources.mot_sequence import MotSequence
from producers.sources.network_camera import SCHEMES, NetworkCamera
from producers.sources.start_times import read_start_time
from producers.sources.video_file import VideoFile
from producers.urls import get_url_origin, get_url_scheme, redact_missing_path
from trackcore.scores import MIN_SCORE

_MAX_THUMBNAILS_PER_CLIP = 2


def open_source(
    camera: str,
    location: str,
    recorded: bool,
    image_fps: float,
    config: CameraConfig | None = None,
    min_score: float = MIN_SCORE,
) -> Source:
    """Raises SourceError if `location`, a path, a glob pattern or a URL, is invalid or lacks what the detector needs.

    `recorded` asks for the source's own detections, from `min_score` up, unless `config` names a file of detections.
    `image_fps` is for images. `config` has the camera's other keys.
    """
    config = config or CameraConfig(source=location)
    if get_url_scheme(location):
        source = _open_url(camera, location, config)
    else:
        source = _open_path(camera, location, recorded and not config.detections, image_fps, config, min_score)
    if isinstance(source, MotSequence | Simulator) and (config.rotate or config.fps):
        raise SourceError(f"{camera} states its own size and frame rate, so it takes neither rotate nor fps")
    if config.detections:
        return source
    if recorded and not source.has_detections:
        raise SourceError(f"{camera} has no recorded detections: give a MOTChallenge sequence, or --detections FILE")
    if not recorded and not source.has_images:
        raise SourceError(f"{camera} has no pixels for a detector: add --detector recorded to replay its detections")
    return source


def _open_url(camera: str, url: str, config: CameraConfig) -> Source:
    scheme = get_url_scheme(url)
    if scheme == "sim":
        return Simulator(camera, url)
    if scheme in SCHEMES:
        return NetworkCamera(camera, url, config.ca_file, _get_display_options(config))
    raise SourceError(f"cannot read {get_url_origin(url)}: the schemes are sim, {', '.join(SCHEMES)}")


def _get_display_options(config: CameraConfig) -> DisplayOptions:
    """Other programs ignore the pixel aspect ratio, so their detections are in stored pixels."""
    return DisplayOptions(config.rotate, applies_pixel_aspect=config.detections is None)


def _open_path(
    camera: str, location: str, recorded: bool, image_fps: float, config: CameraConfig, min_score: float
) -> Source:
    if location.startswith("/dev/video"):
        return _open_url(camera, f"webcam://{location}", config)
    path = Path(location)
    try:
        if matches := select_files(expand_pattern(location)):
            return _open_files(camera, path, matches, image_fps, config)
        if not os.path.exists(location):
            public_text = redact_missing_path(location)
            hint = ", and a URL starts with a scheme such as rtsp://" if public_text.endswith("...") else ""
            raise SourceError(f"cannot read {public_text}: there is no such file or directory{hint}")
        if (path / "seqinfo.ini").is_file():
            return MotSequence(camera, path, recorded, min_score)
        if list_suite(path):
            raise SourceError(f"{path} holds several MOTChallenge sequences: give each its own camera")
        if path.is_dir():
            return _open_files(camera, path, select_files(path.iterdir()), image_fps, config)
        video = VideoFile(camera, path, _get_display_options(config), config.fps)
    except OSError as error:
        raise SourceError(f"cannot read {error.filename or path}: {error.strerror}") from error
    video.start = read_start_time(config.start_time, config.timezone, path, video.metadata, video.duration_seconds or 0)
    return video


def _open_files(camera: str, location: Path, paths: list[Path], image_fps: float, config: CameraConfig) -> Source:
    """`paths` are the files of a directory or a pattern. Clips may have thumbnails, and images a preview."""
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    clips = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    if len(images) > _MAX_THUMBNAILS_PER_CLIP * len(clips):
        source = ImageDirectory(camera, location, config.fps or image_fps, images, config.rotate)
        source.start = read_start_time(config.start_time, config.timezone, location, metadata={})
        return source
    if not (clips or location.is_dir()):
        clips = paths  # A pattern may name videos with any suffix.
    if not clips:
        raise SourceError(
            f"{location} holds no videos, no images ({', '.join(IMAGE_SUFFIXES)}) and no seqinfo.ini; "
            f"for clips with another suffix or in subdirectories, quote a pattern such as '{location}/**/*.mp4'"
        )
    return ClipArchive(camera, clips, config, _get_display_options(config))
