"""Encoding pictures and masks for the page, and keeping the pictures that it has shown."""

import time
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from schemas.events import Rle
from schemas.image import FrameImage
from trackcore.errors import InvalidInputError
from trackcore.masks import rle
from trackcore.masks.mask import MASK_THRESHOLD
from trackcore.vision.images import resize_to_max_side, try_decode_image

_JPEG_QUALITY = 80
_MAX_STORED_BYTES = 64 << 20
_MIN_STORED_INTERVAL_SECONDS = 0.19
_MAX_TIME_ERROR_SECONDS = 0.6  # between a requested time and the picture that stands for it


class Picture(NamedTuple):
    time: float  # of capture
    jpeg: bytes


class _StoredPicture(NamedTuple):
    camera: str
    picture: Picture
    expiry_time: float  # monotonic


class ShownPictures:
    """The JPEGs that a client has been sent, for replay. Keeping them costs no encoding. Not thread-safe."""

    def __init__(self, retention_seconds: float) -> None:
        self._retention_seconds = retention_seconds
        self._entries: deque[_StoredPicture] = deque()
        self._last_times: dict[str, float] = {}
        self._byte_count = 0

    def add_picture(self, camera: str, picture: Picture) -> None:
        if abs(picture.time - self._last_times.get(camera, 0)) >= _MIN_STORED_INTERVAL_SECONDS:
            self._last_times[camera] = picture.time
            self._entries.append(_StoredPicture(camera, picture, time.monotonic() + self._retention_seconds))
            self._byte_count += len(picture.jpeg)
            self.remove_expired()

    def remove_expired(self) -> None:
        now = time.monotonic()
        while self._entries and (self._byte_count > _MAX_STORED_BYTES or self._entries[0].expiry_time < now):
            self._byte_count -= len(self._entries.popleft().picture.jpeg)

    def find_picture(self, camera: str, capture_time: float) -> Picture | None:
        pictures = (entry.picture for entry in self._entries if entry.camera == camera)
        nearest = min(pictures, key=lambda picture: abs(picture.time - capture_time), default=None)
        return nearest if nearest and abs(nearest.time - capture_time) <= _MAX_TIME_ERROR_SECONDS else None


def encode_for_display(image: FrameImage | None, max_side: int) -> bytes | None:
    """A JPEG of at most `max_side` pixels a side, or None if the image is missing or damaged."""
    array = try_decode_image(image)
    if array is None:
        return None
    array = resize_to_max_side(array, 2 * max_side, cv2.INTER_LINEAR)  # area averaging is fast only at a ratio of 2
    return FrameImage(resize_to_max_side(array, max_side)).jpeg(_JPEG_QUALITY)


def find_contours(encoded_mask: Rle | None, frame_width: int) -> list[list[list[float]]]:
    """The mask's outer contours in the frame's pixels. A malformed mask has none."""
    if encoded_mask is None:
        return []
    try:
        mask = rle.decode(encoded_mask.counts, *encoded_mask.size)
    except InvalidInputError:
        return []
    if not mask.area:
        return []
    is_foreground = mask.patch > MASK_THRESHOLD
    contours, _ = cv2.findContours(is_foreground.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    scale = frame_width / encoded_mask.size[1]
    return [((contour[:, 0] + (mask.left, mask.top)) * scale).round().tolist() for contour in contours]
