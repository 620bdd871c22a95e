"""Finding the files that a directory or a glob pattern names."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".asf", ".wmv", ".ogv", ".mxf", ".dav"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpg", ".mjpeg"),
)
_WILDCARD = re.compile(r"[*?\[]")


def _get_natural_sort_key(path: Path) -> list[int | str]:
    parts = re.split(r"(\d+)", str(path.parent / path.stem).casefold())
    return [int(part) if index % 2 == 1 else part for index, part in enumerate(parts)]


def select_files(paths: Iterable[Path], suffixes: tuple[str, ...] | None = None) -> list[Path]:
    """In natural order, 2.jpg before 10.jpg, and without hidden files such as macOS's ._1.jpg."""
    selected = [
        path
        for path in sorted(paths)
        if (suffixes is None or path.suffix.lower() in suffixes) and not path.name.startswith(".") and path.is_file()
    ]
    return sorted(selected, key=_get_natural_sort_key)


def expand_pattern(pattern: str, base_directory: Path = Path()) -> list[Path]:
    """The matches of a glob pattern in `base_directory`. Empty for an existing path, or one without wildcards."""
    if not _WILDCARD.search(pattern) or os.path.exists(base_directory / pattern):
        return []
    return [base_directory / name for name in glob.glob(pattern, root_dir=base_directory, recursive=True)]


def get_pattern_name(pattern: str) -> str:
    """A camera name: door for clips/door_*.mp4, and clips for clips/*.mp4."""
    prefix = _WILDCARD.split(os.path.basename(pattern), maxsplit=1)[0]
    directory = os.path.dirname(_WILDCARD.split(pattern, maxsplit=1)[0])
    return prefix.rstrip("-_. ") or Path(os.path.abspath(directory)).name


def list_suite(path: Path) -> list[Path]:
    """The MOTChallenge sequences in the directory `path`. Empty if it is a sequence itself, or no directory."""
    if not os.path.isdir(path) or os.path.exists(path / "seqinfo.ini"):
        return []
    return sorted(info_path.parent for info_path in path.glob("*/seqinfo.ini"))
