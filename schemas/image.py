"""A frame's image: an RGB array, a decoded video frame or a JPEG.

The codecs are imported on first use, so that `trackbus --help` does not wait for them.
"""

import io
import threading
from typing import TYPE_CHECKING

import numpy as np

from schemas.bit_depth import reduce_to_8_bits
from schemas.geometry import Geometry, read_geometry
from trackcore.arrays import Array
from trackcore.errors import InvalidInputError

if TYPE_CHECKING:
    import av

MAX_IMAGE_SIDE = 8192  # pixels


class ImageError(InvalidInputError):
    pass


def check_size(width: int, height: int) -> None:
    if max(width, height) > MAX_IMAGE_SIDE:
        raise ImageError(f"the picture is {width}x{height}; the limit is {MAX_IMAGE_SIDE} pixels a side")


def decode_image(data: bytes, formats: list[str] | None = None) -> Array:
    """Upright 8-bit RGB. The header is read first, so that a huge declared size costs no memory."""
    import cv2
    from PIL import Image

    try:
        header = Image.open(io.BytesIO(data), formats=formats)
    except Image.DecompressionBombError as error:
        raise ImageError(f"the picture is larger than the limit of {MAX_IMAGE_SIDE} pixels a side") from error
    except (OSError, ValueError) as error:
        raise ImageError("the picture is not an image" + (f" in {formats[0]} format" if formats else "")) from error
    check_size(*header.size)
    is_deep_grey = header.mode.startswith(("I", "F"))  # OpenCV cannot expand all of these to colour.
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_GRAYSCALE if is_deep_grey else cv2.IMREAD_COLOR_RGB)
    array = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if array is None:
        raise ImageError("the picture is damaged")
    array = reduce_to_8_bits(array)
    return cv2.cvtColor(array, cv2.COLOR_GRAY2RGB) if is_deep_grey else array


class FrameImage:
    """Converts between its forms on demand, at most once each. Thread-safe.

    `np.asarray(image)` returns upright RGB. It can take milliseconds and, for a JPEG, raise ImageError.
    """

    __slots__ = ("_array", "_grey_by_size", "_jpeg", "_lock", "_video_image")

    def __init__(
        self,
        array: Array | None = None,
        jpeg: bytes | None = None,
        video_frame: av.VideoFrame | None = None,
        geometry: Geometry | None = None,
    ) -> None:
        """`geometry` replaces that of `video_frame`. Raises ImageError if a side of it exceeds MAX_IMAGE_SIDE."""
        self._array = array
        self._jpeg = jpeg
        self._video_image = None
        self._grey_by_size: dict[tuple[int, int], Array] = {}
        self._lock = threading.RLock()
        if video_frame is not None:
            from schemas.video_image import VideoImage

            self._video_image = VideoImage(video_frame, geometry or read_geometry(video_frame))
            check_size(self._video_image.shape[1], self._video_image.shape[0])

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        with self._lock:
            if self._array is None and self._video_image is not None:
                self._array = self._video_image.convert_to_rgb()
            elif self._array is None:
                self._array = decode_image(self._jpeg or b"", ["JPEG"])
            return self._array

    @property
    def is_decoded(self) -> bool:
        """False for a JPEG whose pixels nobody has read."""
        return self._array is not None or self._video_image is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """(height, width, 3). It decodes a JPEG, but converts no video frame."""
        return np.asarray(self).shape if self._video_image is None else self._video_image.shape

    def resize_to_grey(self, size: tuple[int, int]) -> Array:
        """Return a cached, read-only grey image of `size` (width, height). See `images.resize_to_grey`.

        A video frame's is made from its luma plane, whether or not it has been converted to RGB.
        """
        with self._lock:
            if size not in self._grey_by_size:
                if self._video_image is not None and self._video_image.has_luma_plane:
                    grey = self._video_image.resize_luma(size)
                else:
                    from trackcore.vision.images import resize_to_grey

                    grey = resize_to_grey(np.asarray(self), size)
                grey.flags.writeable = False
                self._grey_by_size[size] = grey
            return self._grey_by_size[size]

    def __eq__(self, other: object) -> bool:
        """Whether both would put the same bytes on the wire."""
        return isinstance(other, FrameImage) and self.jpeg() == other.jpeg()

    def jpeg(self, quality: int = 85) -> bytes:
        """`quality` applies only to an image that is not yet a JPEG: none is compressed twice."""
        if self._jpeg is None:
            import cv2

            bgr_array = cv2.cvtColor(np.asarray(self), cv2.COLOR_RGB2BGR)
            self._jpeg = cv2.imencode(".jpg", bgr_array, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
        return self._jpeg
