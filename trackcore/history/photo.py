"""From a user's photo to a crop of one person."""

import io
import logging
import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.models import registry
from trackcore.models.detector import Detector
from trackcore.scores import CONFIDENT_SCORE
from trackcore.validation import to_image
from trackcore.vision.images import crop_image, pad_and_clip_box, resize_to_max_side

log = logging.getLogger("trackbus")

type Photo = str | os.PathLike[str] | bytes | Array

MAX_PHOTO_BYTES = 64 << 20
MAX_PHOTO_PIXELS = 70_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_BACKGROUND_COLOUR = (128, 128, 128)  # behind transparent pixels
_MIN_CROP_SIDE = 8  # pixels
_MAX_CROP_SIDE = 1024  # pixels; a larger crop is resized

# A photo is a crop if it is small, or if it is narrower than a camera's picture and smaller than a phone's screenshot.
_MAX_SMALL_SIDE = 300
_MIN_NARROW_ASPECT_RATIO = 1.85
_MAX_NARROW_HEIGHT = 1200

_DETECTOR_SHORT_SIDE = 416
_MIN_PERSON_SCORE = 0.4


def load_person_crop(photo: Photo, box: Sequence[float] | None = None) -> Array:
    """Return the person's (height, width, 3) uint8 RGB pixels. See `History.search` for the arguments and errors."""
    cutout_box = None
    if isinstance(photo, str | os.PathLike | bytes):
        image, cutout_box = _decode_photo(photo)
    else:
        image = to_image(photo)
    region = _find_person(image, cutout_box) if box is None else _validate_box(box, image)
    crop = crop_image(image, pad_and_clip_box(region, 0, 0, image))
    if min(crop.shape[:2]) < _MIN_CROP_SIDE:
        size = f"{crop.shape[1]}x{crop.shape[0]}"
        raise InvalidInputError(f"the person has {size} pixels; the minimum is {_MIN_CROP_SIDE} a side")
    return np.ascontiguousarray(resize_to_max_side(crop, _MAX_CROP_SIDE))


def _decode_photo(photo: str | os.PathLike[str] | bytes) -> tuple[Array, Sequence[float] | None]:
    """Return the upright RGB pixels, and the box of those that are not transparent."""
    name = "the photo" if isinstance(photo, bytes) else str(photo)
    data = photo if isinstance(photo, bytes) else _read_file(Path(photo))
    if len(data) > MAX_PHOTO_BYTES:
        raise InvalidInputError(f"{name} is larger than the limit of {MAX_PHOTO_BYTES >> 20} MB")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the size, or about damaged metadata
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PHOTO_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise InvalidInputError(f"{name} exceeds the limit of {MAX_PHOTO_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InvalidInputError(f"{name} is not an image in one of the formats {', '.join(_FORMATS)}") from error
    except Exception as error:  # Pillow's decoders raise many types
        raise InvalidInputError(f"{name} is damaged: {error}") from error
    if image.mode.startswith("I;16"):  # `convert` would clip its values
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB")), None
    foreground = image.convert("RGBA")
    if (cutout_box := foreground.getbbox()) is None:
        raise InvalidInputError(f"{name} is fully transparent")
    background = Image.new("RGB", image.size, _BACKGROUND_COLOUR)
    background.paste(foreground, mask=foreground)
    return np.asarray(background), cutout_box


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_PHOTO_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error


def _validate_box(box: Sequence[float], image: Array) -> Array:
    height, width = image.shape[:2]
    message = f"box must be x1, y1, x2, y2 of an area in the photo's {width}x{height} pixels, not {box!r}"
    try:
        corners = np.array(box, float).reshape(2, 2).clip(0, [width, height])
    except (TypeError, ValueError) as error:
        raise InvalidInputError(message) from error
    if not (corners[0] < corners[1]).all():
        raise InvalidInputError(message)
    return corners.ravel()


def _find_person(image: Array, cutout_box: Sequence[float] | None) -> Array:
    """Return x1, y1, x2, y2 of the largest person inside `cutout_box`, which is the whole image by default."""
    left, top, right, bottom = pad_and_clip_box(cutout_box or (0, 0, np.inf, np.inf), 0, 0, image)
    whole_box = np.array([left, top, right, bottom])
    width = right - left
    height = bottom - top
    is_narrow = _MIN_NARROW_ASPECT_RATIO * width <= height <= _MAX_NARROW_HEIGHT
    if is_narrow or max(width, height) <= _MAX_SMALL_SIDE or min(width, height) < _MIN_CROP_SIDE:
        return whole_box
    detector = _load_detector()
    scene = np.ascontiguousarray(crop_image(image, (left, top, right, bottom)))
    (detections,) = detector.detect([scene], [detector.get_class_ids(["person"])])
    if not len(detections) or detections[0, 4] < _MIN_PERSON_SCORE:
        raise InvalidInputError(
            f"the detector finds no person in the photo: give the person's box, such as {left},{top},{right},{bottom}"
        )
    boxes = detections[detections[:, 4] >= min(CONFIDENT_SCORE, detections[0, 4]), :4] + [left, top, left, top]
    largest_box = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(axis=1).argmax()]
    if len(boxes) > 1:
        corners = ",".join(f"{value:.0f}" for value in largest_box)
        log.warning("the photo shows %d people; searching for the largest, in the box %s", len(boxes), corners)
    return largest_box


@cache
def _load_detector() -> Detector:
    return registry.load_detector(registry.DEFAULT_DETECTOR, _DETECTOR_SHORT_SIDE, score_threshold=None, runtime="auto")
