"""Choosing the regions and input sizes of one frame's detector passes, by expected recall against input pixels."""

import math
from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.vision.images import Region

# The network's input shapes. There are few, so that a GPU can batch the passes of different cameras.
SHORT_SIDES = (256, 320, 384, 448, 544)  # of a whole image or a tile
WINDOW_SHAPES = ((448, 320), (640, 320), (640, 448))  # width, height; DETR displaces boxes in a lower input
_WINDOW_SCALES = (1.0, 0.7, 0.5, 0.35, 0.25)  # input pixels per image pixel; enlarging finds mostly false positives
_WINDOW_STEP = 16  # pixels between two positions of a window

_HALF_RECALL_HEIGHT = 35  # the height in input pixels at which half of the people are detected
_COST_PER_MEGAPIXEL = 1.1  # in units of the recall of a lone person
_MAX_WINDOW_COUNT = 2  # in addition to the pass that covers all changes
_MAX_TARGET_COUNT = 64
_BOX_MARGINS = np.array([-0.3, -0.15, 0.3, 0.15])  # in box heights: motion until the next run, and context

_MIN_SCAN_SCALE = 0.45
_MIN_SCAN_SHORT_SIDE = 384
_TILE_OVERLAP = 128  # pixels


class DetectionPass(NamedTuple):
    """One input of the detector."""

    region: Region  # of the image
    short_side: int | None  # to which the region is resized; None is the detector's own size

    @property
    def scale(self) -> float:
        """Input pixels per image pixel; infinite at the detector's own size, which nothing finer replaces."""
        left, top, right, bottom = self.region
        return math.inf if self.short_side is None else self.short_side / min(right - left, bottom - top)


def add_margins(boxes: Array, image_size: tuple[int, int]) -> Array:
    """Return the (n, 4) regions in which the (n, 4+) boxes are expected on the next run."""
    heights = boxes[:, 3:4] - boxes[:, 1:2]
    return np.asarray((boxes[:, :4] + heights * _BOX_MARGINS).clip(0, image_size * 2))


def compute_bounds(boxes: Array) -> Array:
    """Return the xyxy bounding box of at least one (n, 4+) box."""
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:4].max(axis=0)])


def compute_containment(regions: Array, boxes: Array) -> Array:
    """Return (len(regions), len(boxes)) booleans: whether the xyxy region contains the xyxy box."""
    left, top, right, bottom = regions.T[:, :, None]
    return np.asarray((left <= boxes[:, 0]) & (top <= boxes[:, 1]) & (right >= boxes[:, 2]) & (bottom >= boxes[:, 3]))


def choose_passes(
    bounds: Array, targets: Array, image_size: tuple[int, int], *, is_scan: bool = False
) -> list[DetectionPass]:
    """Return the passes with the highest expected recall less cost. The first one covers `bounds`.

    Args:
        bounds: The xyxy box that must be covered, inside the image.
        targets: (n, 5+) earlier detections of the people to detect again, by descending score.
        image_size: The image's width and height.
        is_scan: Also cover `bounds` finely enough to find small people who are not among `targets`.
    """
    targets = targets[:_MAX_TARGET_COUNT]
    target_regions = add_margins(targets, image_size)
    regions, short_sides = _list_candidates(np.vstack([bounds, target_regions]), image_size)
    sizes = regions[:, 2:] - regions[:, :2]
    scales = short_sides / sizes.min(axis=1)
    costs = _COST_PER_MEGAPIXEL * sizes.prod(axis=1) * scales**2 / 1e6
    gains = _estimate_gains(scales, targets) * compute_containment(regions, target_regions)

    is_cover = compute_containment(regions, bounds[None])[:, 0]
    tiles = []
    if is_scan:
        is_fine = scales >= min(1, max(_MIN_SCAN_SCALE, _MIN_SCAN_SHORT_SIDE / min(image_size)))
        if np.any(is_cover & is_fine):
            is_cover &= is_fine
        else:
            tiles = _create_tiles(bounds, image_size)
    indices = _select_candidates(gains, costs, np.flatnonzero(is_cover))
    return [DetectionPass(tuple(regions[index].tolist()), int(short_sides[index])) for index in indices] + tiles


def _estimate_gains(scales: Array, targets: Array) -> Array:
    """Return the weighted recall of each target at each scale, as (len(scales), len(targets))."""
    squared_heights = np.outer(scales, targets[:, 3] - targets[:, 1]) ** 2
    scores = targets[:, 4].astype(float)
    weights = 2 * scores / (1 + scores)  # twice the odds: a finer pass raises a weak detection's score
    # The total weight grows as the square root of the count: a crowd is worth more pixels, but not in proportion.
    weights /= math.sqrt(max(1.0, weights.sum()))
    return np.asarray(weights * squared_heights / (squared_heights + _HALF_RECALL_HEIGHT**2))


def _list_candidates(anchors: Array, image_size: tuple[int, int]) -> tuple[Array, Array]:
    """Return the (m, 4) regions and (m,) short sides of the whole image, and of windows centred on each xyxy anchor."""
    shapes = np.repeat(WINDOW_SHAPES, len(_WINDOW_SCALES), axis=0)
    scales = np.tile(_WINDOW_SCALES, len(WINDOW_SHAPES))
    sizes = np.rint(shapes / scales[:, None]).astype(int)
    fits = (sizes <= image_size).all(axis=1)
    sizes = sizes[fits, None]  # (window count, 1, 2)
    centres = (anchors[:, :2] + anchors[:, 2:]) / 2
    origins = np.rint((centres - sizes / 2) / _WINDOW_STEP).astype(int) * _WINDOW_STEP
    origins = origins.clip(0, np.subtract(image_size, sizes))
    windows = np.concatenate([origins, origins + sizes], axis=2).reshape(-1, 4)
    regions = np.vstack([[(0, 0, *image_size)] * len(SHORT_SIDES), windows])
    return regions, np.concatenate([SHORT_SIDES, shapes[fits, 1].repeat(len(anchors))])


def _select_candidates(gains: Array, costs: Array, cover_indices: Array) -> list[int]:
    """Return one of `cover_indices`, then the windows that gain more than they cost. A target counts once."""

    def select_cover(window_indices: list[int]) -> int:
        window_gains = gains[window_indices].max(axis=0, initial=0)
        values = np.maximum(gains[cover_indices], window_gains).sum(axis=1) - costs[cover_indices]
        return int(cover_indices[values.argmax()])

    def select_windows(cover_index: int) -> list[int]:
        indices = [cover_index]
        for _ in range(_MAX_WINDOW_COUNT):
            values = np.maximum(gains - gains[indices].max(axis=0), 0).sum(axis=1) - costs
            values[cover_indices] = 0
            if values.max() <= 0:
                break
            indices.append(int(values.argmax()))
        return indices[1:]

    # Greedy selection from two starts: a fine cover can make windows needless, and windows a fine cover.
    selections = []
    for cover_index in (select_cover([]), int(cover_indices[costs[cover_indices].argmin()])):
        window_indices = select_windows(cover_index)
        selections.append([select_cover(window_indices), *window_indices])
    return max(selections, key=lambda indices: gains[indices].max(axis=0).sum() - costs[indices].sum())


def _create_tiles(bounds: Array, image_size: tuple[int, int]) -> list[DetectionPass]:
    """Split the image into overlapping tiles of its own shape, and return those that intersect `bounds`."""
    overlap_ratio = _TILE_OVERLAP / min(image_size)
    max_tile_ratio = SHORT_SIDES[-1] / _MIN_SCAN_SCALE / min(image_size)
    count_per_side = math.ceil((1 - overlap_ratio) / (max_tile_ratio - overlap_ratio))
    tile_ratio = overlap_ratio + (1 - overlap_ratio) / count_per_side
    width, height = (round(side * tile_ratio) for side in image_size)
    short_side = next((side for side in SHORT_SIDES if side >= _MIN_SCAN_SCALE * min(width, height)), SHORT_SIDES[-1])
    return [
        DetectionPass((left, top, left + width, top + height), short_side)
        for top in np.linspace(0, image_size[1] - height, count_per_side).astype(int).tolist()
        for left in np.linspace(0, image_size[0] - width, count_per_side).astype(int).tolist()
        if left < bounds[2] and top < bounds[3] and left + width > bounds[0] and top + height > bounds[1]
    ]
