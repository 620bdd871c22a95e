"""The pixels of a decoded video frame, as RGB or as small grey images."""

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from schemas.bit_depth import reduce_to_8_bits
from schemas.geometry import Geometry
from schemas.image import ImageError
from trackcore.arrays import Array

# The first plane of these formats is 8-bit luma. FFmpeg's "yuvj" formats have the full range, whatever their metadata.
_LUMA_FORMATS = frozenset({"nv12", "yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"})
_FULL_RANGE = (0, 255)  # the levels of black and white
_LIMITED_RANGE = (16, 235)


class VideoImage:
    """Every result is as a player would show it: the geometry is applied. Not thread-safe.

    Attributes:
        shape: (height, width, 3) of the RGB image.
        has_luma_plane: Whether `resize_luma` supports the frame's pixel format.
    """

    def __init__(self, frame: av.VideoFrame, geometry: Geometry) -> None:
        self._frame = frame
        self._geometry = geometry
        self._luma_by_level: dict[int, Array] = {}  # Each level has half the width and height of the previous one.
        width, height = geometry.compute_display_size(frame.width, frame.height)
        self.shape = (height, width, 3)
        format_name = frame.format.name
        self.has_luma_plane = format_name in _LUMA_FORMATS
        is_full_range = frame.color_range == ColorRange.JPEG or format_name.startswith("yuvj")
        self._luma_range = _FULL_RANGE if is_full_range else _LIMITED_RANGE

    def convert_to_rgb(self) -> Array:
        pixel_format = self._frame.format
        if pixel_format.name.startswith("gray") and pixel_format.components[0].bits > 8:
            grey = reduce_to_8_bits(self._reformat_frame("gray16le"))
            return self._orient_image(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB))
        return self._orient_image(self._reformat_frame("rgb24"))

    def _reformat_frame(self, pixel_format: str) -> Array:
        width, height = self._geometry.compute_stretched_size(self._frame.width, self._frame.height)
        # Callers convert several frames in parallel, so more threads for one frame would only add their start-up time.
        try:
            return VideoReformatter().reformat(self._frame, width, height, pixel_format, threads=1).to_ndarray()
        except av.FFmpegError as error:
            raise ImageError(f"the picture's colorspace, {self._frame.colorspace}, is not supported") from error

    def resize_luma(self, size: tuple[int, int]) -> Array:
        """Return full-range uint8 grey of `size` (width, height), from the smallest pyramid level that covers it."""
        width, height = self._geometry.swap_if_rotated(*size)
        black_level, white_level = self._luma_range
        if (self._frame.width, self._frame.height) == (4 * width, 4 * height):
            from trackcore.vision.grey_kernels import downsample_by_four  # A producer does not load numba.

            return self._orient_image(downsample_by_four(self._get_luma_rows(), width, height, *self._luma_range))
        level_index = max(min(self._frame.width // width, self._frame.height // height).bit_length() - 1, 0)
        luma = self._get_pyramid_level(level_index)
        if luma.shape != (height, width):
            luma = cv2.resize(luma, (width, height))
        if self._luma_range != _FULL_RANGE:
            gain = 255 / (white_level - black_level)
            luma = cv2.addWeighted(luma, gain, luma, 0, -black_level * gain)
        return self._orient_image(luma)

    def _get_luma_rows(self) -> Array:
        """Return a read-only view of the luma plane, with the padding of its rows."""
        plane = self._frame.planes[0]
        return np.ndarray((plane.height, plane.line_size), np.uint8, memoryview(plane).toreadonly())

    def _get_pyramid_level(self, level_index: int) -> Array:
        if level_index not in self._luma_by_level:
            self._luma_by_level[level_index] = self._create_pyramid_level(level_index)
        return self._luma_by_level[level_index]

    def _create_pyramid_level(self, level_index: int) -> Array:
        width = self._frame.width >> level_index
        height = self._frame.height >> level_index
        if level_index == 0:
            return self._get_luma_rows()[:, :width]
        return cv2.resize(self._get_pyramid_level(level_index - 1), (width, height))

    def _orient_image(self, image: Array) -> Array:
        if self._geometry.is_mirrored:
            image = image[:, ::-1]
        if self._geometry.quarter_turns:
            image = np.rot90(image, self._geometry.quarter_turns)
        return np.ascontiguousarray(image)
