"""Draws the simulated scene."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from producers.simulation.world import SHIRT_COLOUR, SKIN_TONE, TROUSERS_COLOUR

_TILE_METRES = 1.5
_SUBPIXEL_BITS = 4
_HEAD_ANGLES = np.arange(12) * np.pi / 6
_HEAD_OUTLINE = (0.5, 0.085) + (0.19, 0.075) * np.array([(np.cos(angle), np.sin(angle)) for angle in _HEAD_ANGLES])
_SHIRT_OUTLINE = [(0.2, 0.16), (0.8, 0.16), (0.95, 0.24), (0.9, 0.55), (0.1, 0.55), (0.05, 0.24)]
_STRIPE_OUTLINE = [(0.1, 0.3), (0.9, 0.3), (0.9, 0.34), (0.1, 0.34)]


def render_floor(homography: np.ndarray, width: int, height: int) -> np.ndarray:
    """A chequered floor, as a (height, width, 3) RGB image."""
    x, y, w = np.tensordot(homography, [*np.mgrid[:height, :width][::-1], np.ones((height, width))], 1)
    tile_parity = (np.floor(x / w / _TILE_METRES) + np.floor(y / w / _TILE_METRES)) % 2
    return cv2.blur((tile_parity[..., None] * 12 + (186, 184, 178)).astype(np.uint8), (3, 3))


def draw_pillar(image: np.ndarray, box: list[float]) -> None:
    _fill_polygon(image, box, [(0, 0), (1, 0), (1, 1), (0, 1)], (128, 130, 138))
    _fill_polygon(image, box, [(0.7, 0), (1, 0), (1, 1), (0.7, 1)], (104, 106, 114))


def draw_person(image: np.ndarray, box: list[float], attributes: np.ndarray, time: float) -> None:
    shirt_colour = 20 + 225 * attributes[SHIRT_COLOUR]
    trousers_colour = 15 + 120 * attributes[TROUSERS_COLOUR]
    skin_colour = np.array([236, 196, 168]) * (0.45 + 0.55 * attributes[SKIN_TONE])
    stride = 0.06 * np.sin(6 * time + 6 * attributes[SKIN_TONE])  # the attribute doubles as the gait's phase
    for hip_x, foot_x in ((0.19, 0.16 + stride), (0.51, 0.54 - stride)):
        leg_outline = [(hip_x, 0.5), (hip_x + 0.3, 0.5), (foot_x + 0.28, 0.99), (foot_x, 0.99)]
        _fill_polygon(image, box, leg_outline, trousers_colour.tolist())
    _fill_polygon(image, box, _SHIRT_OUTLINE, shirt_colour.tolist())
    _fill_polygon(image, box, _STRIPE_OUTLINE, (0.6 * shirt_colour).tolist())
    _fill_polygon(image, box, _HEAD_OUTLINE, skin_colour.tolist())


def _fill_polygon(image: np.ndarray, box: list[float], outline: ArrayLike, colour: Sequence[float]) -> None:
    """`outline` is in fractions of the box's width and height."""
    points = (np.multiply(outline, (box[2] - box[0], box[3] - box[1])) + box[:2]) * 2**_SUBPIXEL_BITS
    cv2.fillConvexPoly(image, points.astype(np.int32), colour, cv2.LINE_AA, shift=_SUBPIXEL_BITS)
