"""How a stored video picture becomes the one that a player shows."""

import math
import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import av

_MAX_PIXEL_ASPECT = 8.0  # a ratio beyond this, or beyond its inverse, is malformed
_SQUARE_PIXEL_TOLERANCE = 0.02  # scalers declare such ratios when they round a size


class Geometry(NamedTuple):
    """The picture is stretched to square pixels, then mirrored, then rotated."""

    pixel_aspect: float = 1.0  # a stored pixel's width over its height
    is_mirrored: bool = False  # left to right
    quarter_turns: int = 0  # counterclockwise, from 0 to 3

    def compute_stretched_size(self, width: int, height: int) -> tuple[int, int]:
        """(width, height) in square pixels, before the rotation. No side shrinks, so no detail is lost."""
        if self.pixel_aspect >= 1:
            return round(width * self.pixel_aspect), height
        return width, round(height / self.pixel_aspect)

    def compute_display_size(self, width: int, height: int) -> tuple[int, int]:
        """(width, height) as shown, for a stored picture of this size."""
        return self.swap_if_rotated(*self.compute_stretched_size(width, height))

    def swap_if_rotated(self, first_side: int, second_side: int) -> tuple[int, int]:
        return (second_side, first_side) if self.quarter_turns % 2 else (first_side, second_side)


def read_geometry(frame: av.VideoFrame, pixel_aspect: float = 1.0, clockwise_degrees: int = 0) -> Geometry:
    """The geometry of the frame's display matrix, to the nearest quarter turn, followed by `clockwise_degrees`.

    A `pixel_aspect` that is 0, malformed or nearly 1 counts as 1.
    """
    is_valid = 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT
    if not is_valid or abs(pixel_aspect - 1) < _SQUARE_PIXEL_TOLERANCE:
        pixel_aspect = 1.0
    is_mirrored = False
    degrees = 0.0
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # It maps a stored (x, y) to (a x + c y, b x + d y), with y pointing down.
        a, b, _, c, d = struct.unpack_from("=5i", memoryview(matrix))
        is_mirrored = a * d < b * c
        degrees = math.degrees(math.atan2(b, -a) if is_mirrored else math.atan2(-b, a))
    return Geometry(pixel_aspect, is_mirrored, round((degrees - clockwise_degrees) / 90) % 4)
