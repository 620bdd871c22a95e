"""An instance mask, stored as the patch of the image that it covers."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.kernels.geometry import Box
from trackcore.vision.images import Region

MASK_THRESHOLD = 127  # Patch values above this are foreground.
_MARGIN_THRESHOLD = 16  # Margins with no value above this are trimmed.


@dataclass(frozen=True, eq=False)
class Mask:
    """The pixels of one object. Build it with `Mask.from_array`.

    Attributes:
        left, top: The position of `patch` in the image, in pixels.
        patch: (height, width) uint8; values above 127 are foreground. Soft edges allow sub-pixel motion.
        score: The segmenter's confidence, from 0 to 1.
    """

    left: int
    top: int
    patch: Array
    score: float = 1.0

    @staticmethod
    def from_array(array: ArrayLike, left: int = 0, top: int = 0, score: float = 1.0) -> Mask:
        """Build a mask from a (height, width) boolean array whose top left pixel is at (`left`, `top`).

        Raises:
            InvalidInputError: `array` is not boolean or not two-dimensional.
        """
        array = np.asarray(array)
        if array.dtype != bool or array.ndim != 2:
            raise InvalidInputError(
                f"a mask must be a (height, width) boolean array, but has dtype {array.dtype} and shape {array.shape}"
            )
        return Mask.from_soft_patch(array.astype(np.uint8, order="C") * np.uint8(255), left, top, score)

    @staticmethod
    def from_soft_patch(patch: Array, left: int, top: int, score: float = 1.0) -> Mask:
        """Build a mask from uint8 coverage values, trimming the empty margins."""
        is_covered = (patch > _MARGIN_THRESHOLD).view(np.uint8)
        x, y, width, height = cv2.boundingRect(is_covered) if patch.size else (0, 0, 0, 0)
        return Mask(left + x, top + y, patch[y : y + height, x : x + width].copy(), score)

    def to_array(self, height: int, width: int) -> Array:
        """Return the mask as a boolean array of the size of the whole image."""
        return self.extract_region((0, 0, width, height)) > MASK_THRESHOLD

    @property
    def region(self) -> Region:
        """The extent of `patch` in the image."""
        return self.left, self.top, self.left + self.patch.shape[1], self.top + self.patch.shape[0]

    @cached_property
    def area(self) -> int:
        """The number of foreground pixels."""
        return int(np.count_nonzero(self.patch > MASK_THRESHOLD))

    @cached_property
    def centroid(self) -> tuple[float, float]:
        """The (x, y) centre of mass. The mask must not be empty."""
        moments = cv2.moments(self.patch)
        return self.left + 0.5 + moments["m10"] / moments["m00"], self.top + 0.5 + moments["m01"] / moments["m00"]

    @property
    def box(self) -> Box:
        """The bounding box of the foreground, as (x1, y1, x2, y2)."""
        x, y, width, height = cv2.boundingRect((self.patch > MASK_THRESHOLD).view(np.uint8))
        return self.left + x, self.top + y, self.left + x + width, self.top + y + height

    def extract_region(self, region: Region) -> Array:
        """Return the uint8 values over `region`, with zeros outside the patch."""
        left, top, right, bottom = region
        values = np.zeros((max(bottom - top, 0), max(right - left, 0)), np.uint8)
        x1, y1 = max(self.left, left), max(self.top, top)
        x2, y2 = min(self.region[2], right), min(self.region[3], bottom)
        if x1 < x2 and y1 < y2:
            overlap = self.patch[y1 - self.top : y2 - self.top, x1 - self.left : x2 - self.left]
            values[y1 - top : y2 - top, x1 - left : x2 - left] = overlap
        return values

    def translate(self, dx: float, dy: float) -> Mask:
        """Return a copy moved by (`dx`, `dy`), rounded to whole pixels."""
        return Mask(self.left + round(dx), self.top + round(dy), self.patch, self.score)

    def compute_iou(self, other: Mask) -> float:
        """Return the intersection over union of the two foregrounds."""
        is_in_both = (self.patch > MASK_THRESHOLD) & (other.extract_region(self.region) > MASK_THRESHOLD)
        intersection = int(np.count_nonzero(is_in_both))
        return intersection / max(self.area + other.area - intersection, 1)

    def compute_inside_ratio(self, box: Box) -> float:
        """Return the fraction of the foreground that lies inside `box`."""
        left, top = max(round(box[0]) - self.left, 0), max(round(box[1]) - self.top, 0)
        right, bottom = max(round(box[2]) - self.left, 0), max(round(box[3]) - self.top, 0)
        return int(np.count_nonzero(self.patch[top:bottom, left:right] > MASK_THRESHOLD)) / max(self.area, 1)


EMPTY_MASK = Mask(0, 0, np.zeros((0, 0), np.uint8))


def merge_masks(masks: list[Mask]) -> Mask:
    """Return the union of one or more masks."""
    regions = np.array([mask.region for mask in masks])
    left, top = regions.min(axis=0)[:2].tolist()
    right, bottom = regions.max(axis=0)[2:].tolist()
    return Mask(left, top, np.maximum.reduce([mask.extract_region((left, top, right, bottom)) for mask in masks]))
