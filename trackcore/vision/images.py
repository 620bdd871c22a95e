"""Cropping, resizing and deferred decoding of images. This module does not load numba."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError

WORKING_WIDTH = 480  # pixels, of the grey image in which motion is measured
_MIN_WORKING_HEIGHT = 24

type Region = tuple[int, int, int, int]  # left, top, right, bottom, in whole pixels


@runtime_checkable
class LazyImage(Protocol):
    """An image that converts to RGB in `__array__`, and gives its shape and grey copies more cheaply."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def resize_to_grey(self, size: tuple[int, int]) -> Array: ...


def get_image_size(image: ArrayLike) -> tuple[int, int]:
    """Return the (width, height) of an RGB array or a LazyImage. Raises InvalidInputError if it is corrupt."""
    height, width = np.shape(image)[:2]
    return width, height


def resize_to_grey(image: ArrayLike, size: tuple[int, int]) -> Array:
    """Return an RGB array or a LazyImage as uint8 grey from 0 to 255, resized to `size` (width, height).

    The result may be shared, and must not be modified. Raises InvalidInputError if the image is corrupt.
    """
    if isinstance(image, LazyImage):
        return image.resize_to_grey(size)
    return cv2.cvtColor(cv2.resize(np.asarray(image), size), cv2.COLOR_RGB2GRAY)


def resize_to_working_size(image: ArrayLike) -> Array:
    """Return `resize_to_grey` at WORKING_WIDTH. A LazyImage caches it."""
    width, height = get_image_size(image)
    working_height = min(max(_MIN_WORKING_HEIGHT, round(height * WORKING_WIDTH / width)), 4 * WORKING_WIDTH)
    return resize_to_grey(image, (WORKING_WIDTH, working_height))


def pad_and_clip_box(box: Sequence[float] | Array, pad_x: float, pad_y: float, image: Array) -> Region:
    """Pad an (x1, y1, x2, y2) box on every side and clip it to `image`. The result holds at least one pixel."""
    height, width = image.shape[:2]
    left = int(min(max(box[0] - pad_x, 0), width - 1))
    top = int(min(max(box[1] - pad_y, 0), height - 1))
    right = int(min(max(box[2] + pad_x, left + 1), width))
    bottom = int(min(max(box[3] + pad_y, top + 1), height))
    return left, top, right, bottom


def crop_image(image: Array, region: Region) -> Array:
    """Return a view of `region`, which must lie inside `image`."""
    left, top, right, bottom = region
    return image[top:bottom, left:right]


def resize_to_max_side(image: Array, max_side: int, interpolation: int | None = None) -> Array:
    """Downscale `image` to at most `max_side` pixels a side. An image that already fits is returned as it is.

    `interpolation` is a `cv2.INTER_*` flag. The default is bilinear, which is faster, unless the image shrinks to
    half its size or less, where only area averaging avoids aliasing.
    """
    height, width = image.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return image
    if interpolation is None:
        interpolation = cv2.INTER_LINEAR if scale > 0.5 else cv2.INTER_AREA
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(image, size, interpolation=interpolation)


def try_decode_image(image: ArrayLike | None) -> Array | None:
    """Return the pixels of an image that may decode lazily in `__array__`, or None if it is absent or corrupt."""
    if image is None:
        return None
    try:
        return np.asarray(image)
    except InvalidInputError:
        return None


def decode_image_pair(previous_image: ArrayLike | None, image: ArrayLike | None) -> tuple[Array, Array] | None:
    """Return the pixels of both images, or None unless both decode and have the same shape."""
    previous_array = try_decode_image(previous_image)
    array = try_decode_image(image)
    if previous_array is None or array is None or previous_array.shape != array.shape:
        return None
    return previous_array, array
