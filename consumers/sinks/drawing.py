"""Text, lines and zones on an RGB image, for the annotated video and the heatmaps."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from schemas.events import Point
from trackcore.arrays import Array

type Colour = tuple[int, ...]

_IMAGE_WIDTH_PER_LINE_PIXEL = 900
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_TEXT_COLOUR = (0, 0, 0)
_CAPTION_COLOUR = (255, 255, 255)
_LINE_COLOUR = (255, 220, 0)
_ZONE_COLOUR = (0, 220, 255)
_MAX_NAME_LENGTH = 40


def get_line_thickness(image: Array) -> int:
    return max(1, round(image.shape[1] / _IMAGE_WIDTH_PER_LINE_PIXEL))


def draw_label(image: Array, text: str, left: int, bottom: int, colour: Colour, thickness: int) -> None:
    """Black text on a box of `colour`, moved into the image if need be."""
    font_scale = 0.45 * thickness
    padding = 4 * thickness
    (text_width, text_height), _ = cv2.getTextSize(text, _FONT, font_scale, thickness)
    left = max(min(left, image.shape[1] - text_width - padding), 0)
    bottom = max(min(bottom, image.shape[0]), text_height + padding)
    cv2.rectangle(
        image, (left, bottom - text_height - padding), (left + text_width + padding, bottom), colour, cv2.FILLED
    )
    baseline_start = (left + 2 * thickness, bottom - 3 * thickness)
    cv2.putText(image, text, baseline_start, _FONT, font_scale, _TEXT_COLOUR, thickness, cv2.LINE_AA)


def draw_caption(image: Array, text: str) -> None:
    """In the bottom left corner."""
    draw_label(image, text, 0, image.shape[0], _CAPTION_COLOUR, get_line_thickness(image))


def draw_regions(
    image: Array,
    lines: Mapping[str, Sequence[Point]],
    zones: Mapping[str, Sequence[Point]],
    line_texts: Mapping[str, str] | None = None,
    zone_texts: Mapping[str, str] | None = None,
) -> None:
    """Points are in fractions of the image. Each region is labelled at its first point, with its name and its text."""
    thickness = get_line_thickness(image)
    height, width = image.shape[:2]
    for regions, texts, colour in ((zones, zone_texts or {}, _ZONE_COLOUR), (lines, line_texts or {}, _LINE_COLOUR)):
        for name, points in regions.items():
            vertices = np.multiply(points, (width - 1, height - 1)).round().astype(np.int32)
            cv2.polylines(image, [vertices], isClosed=True, color=colour, thickness=thickness + 1, lineType=cv2.LINE_AA)
            shown_name = "".join(letter if letter.isprintable() else " " for letter in name[:_MAX_NAME_LENGTH])
            label = f"{shown_name}: {texts[name]}" if name in texts else shown_name
            left, bottom = vertices[0].tolist()
            draw_label(image, label, left, bottom, colour, thickness)
