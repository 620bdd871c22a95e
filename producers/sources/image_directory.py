"""A directory of images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from producers.paths import IMAGE_SUFFIXES, select_files
from producers.sources.base import Source, SourceError, compute_stream_id
from schemas.events import Frame
from schemas.image import FrameImage, ImageError, decode_image

_MAX_FILE_BYTES = 256 << 20
_HASHED_BYTES = 1 << 20  # of the first image, for the stream ID


def list_images(directory: Path) -> list[Path]:
    return select_files(directory.iterdir(), IMAGE_SUFFIXES)


class ImageDirectory(Source):
    """A frame's number is its image's position in the directory, so a damaged image leaves a gap."""

    def __init__(
        self, camera: str, directory: Path, fps: float, paths: list[Path] | None = None, rotation: int = 0
    ) -> None:
        """`paths` replace the directory's own images. `rotation` is in degrees clockwise, after an image's EXIF one."""
        super().__init__(camera)
        self._directory = directory
        self._paths = paths or list_images(directory)
        self._rotation = rotation
        if not self._paths:
            raise SourceError(f"{directory} holds no images ({', '.join(IMAGE_SUFFIXES)}) and no seqinfo.ini")
        self.fps = fps
        self.length = len(self._paths)
        listing = repr([(path.name, path.stat().st_size) for path in self._paths]).encode()
        with self._paths[0].open("rb") as first_file:
            self.stream = compute_stream_id(first_file.read(_HASHED_BYTES), listing)

    def read_frames(self) -> Iterator[Frame]:
        first_index = int(max(self.seek_time, 0) * self.fps)
        for frame_number, path in enumerate(self._paths[first_index:], first_index + 1):
            try:
                if path.stat().st_size > _MAX_FILE_BYTES:
                    raise ImageError(f"the file is larger than {_MAX_FILE_BYTES >> 20} MB")
                image = np.ascontiguousarray(np.rot90(decode_image(path.read_bytes()), -self._rotation // 90))
            except (ImageError, OSError) as error:
                self.report_damage(f"skipped {path}: {error}")
            else:
                yield self.create_image_frame(frame_number, (frame_number - 1) / self.fps, FrameImage(image))
        if self.damaged_frame_count == len(self._paths):
            raise SourceError(f"none of the images in {self._directory} can be read")
