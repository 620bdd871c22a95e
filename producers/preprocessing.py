"""The rate cap, privacy masks, resizing and encoding, applied before a frame leaves the producer."""

import math

import cv2
import numpy as np

from producers.config import COUNTING_KEYS, CameraConfig
from producers.reencoding import FrameEncoder
from producers.sources.base import Source, compute_stream_id
from schemas.events import CameraCalibration, CountingRegions, Frame
from schemas.image import FrameImage
from schemas.packet_image import PacketImage, limit_image_size
from schemas.privacy import find_public_boxes
from trackcore.vision.images import resize_to_working_size

_UNHASHED_KEYS = {"source", "ca_file", "detections", *COUNTING_KEYS}  # paths, and keys that change no track
_MASK_COLOUR = (0, 0, 0)
_MASK_OUTLINE_PIXELS = 5  # covers what the camera's own compression has blurred across the region's edge
_FROZEN_SAMPLE_STRIDE = 8  # pixels, at half the image's size
# A packet whose blocks are all skipped, so that it repeats the previous picture, is within this size.
_FROZEN_PACKET_HEADER_BYTES = 48
_FROZEN_PIXELS_PER_BYTE = 20_000


class FramePreprocessor:
    def __init__(
        self,
        camera: CameraConfig,
        source: Source,
        max_size: int,
        site: str,
        jpeg_quality: int | None,
        encoder: FrameEncoder | None = None,
    ) -> None:
        """With an `encoder` or a `jpeg_quality`, decoded images are encoded here, on the source's thread."""
        self._encoder = encoder
        self._camera = camera
        self._max_size = camera.max_size or max_size
        self._jpeg_quality = jpeg_quality
        self.site = camera.site or site
        self._homography = _get_homography(camera, source)
        self.set_counting_regions(camera)
        self._stream_salt = 0 if source.live else _compute_stream_salt(camera)
        self._next_due_time = -math.inf
        self._previous_sample = b""
        self.is_frozen = False  # whether the last live image equalled the previous one

    def set_counting_regions(self, camera: CameraConfig) -> None:
        """Later frames carry these. Any thread may call it, with a camera that differs only in its COUNTING_KEYS."""
        calibration = CameraCalibration(self.site, self._homography, camera.travel, camera.time_offset, camera.privacy)
        if camera.lines or camera.zones or camera.ground_zones:
            calibration.regions = CountingRegions(camera.lines, camera.zones, camera.ground_zones, camera.anchor)
        self._calibration = None if calibration == CameraCalibration() else calibration

    def is_over_rate_cap(self, frame: Frame) -> bool:
        """Whether to drop the frame for `max_fps`. Call it once for each frame, in order."""
        max_fps = self._camera.max_fps
        if not max_fps:
            return False
        period = 1 / max_fps
        jitter_tolerance = 0.25 / max(frame.fps, max_fps)
        if self._next_due_time - 2 * period < frame.time < self._next_due_time - jitter_tolerance:
            return True
        is_on_schedule = abs(frame.time - self._next_due_time) < period
        self._next_due_time = (self._next_due_time if is_on_schedule else frame.time) + period
        return False

    def preprocess_frame(self, frame: Frame) -> None:
        """Modifies `frame` in place."""
        camera = self._camera
        if camera.max_fps:
            frame.fps = min(frame.fps, camera.max_fps)
            frame.motion = None  # it is relative to a frame that may have been dropped
        frame.stream ^= self._stream_salt
        frame.classes = camera.classes
        frame.ignore = camera.ignore
        frame.calibration = self._calibration
        if camera.privacy and frame.recorded:
            self._remove_private_detections(frame)
        if frame.image is None:
            return
        if camera.privacy:  # Mask first: resizing and encoding would blur a region's content across its edge.
            frame.image = FrameImage(self._apply_privacy_masks(np.asarray(frame.image)))
        if isinstance(frame.image, PacketImage):
            self._preprocess_packet_image(frame, frame.image)
            return
        frame.image = limit_image_size(frame.image, self._max_size)
        if frame.live:
            sample = _sample_pixels(frame.image)
            self.is_frozen = sample == self._previous_sample
            self._previous_sample = sample
        if self._encoder:
            frame.image = self._encoder.encode_image(frame, np.asarray(frame.image))
        elif self._jpeg_quality:
            frame.image = FrameImage(jpeg=frame.image.jpeg(self._jpeg_quality))
        elif frame.image.is_decoded:  # The stages run in this process, and the pixels are still in this core's cache.
            resize_to_working_size(frame.image)

    def _preprocess_packet_image(self, frame: Frame, image: PacketImage) -> None:
        """Consumers resize it. A keyframe's size says nothing about change, so it leaves `is_frozen` as it is."""
        image.max_side = self._max_size
        if frame.live and image.group is not None and image.index > 0:
            max_bytes = _FROZEN_PACKET_HEADER_BYTES + frame.width * frame.height / _FROZEN_PIXELS_PER_BYTE
            self.is_frozen = len(image.group.packets[image.index]) <= max_bytes

    def _remove_private_detections(self, frame: Frame) -> None:
        detections = np.frombuffer(frame.recorded or b"", "<f4").reshape(-1, 6)
        embeddings = np.frombuffer(frame.recorded_embeddings, "<f2").reshape(len(detections), -1)
        is_public = find_public_boxes(detections, frame, self._camera.privacy)
        frame.recorded = detections[is_public].tobytes()
        frame.recorded_embeddings = embeddings[is_public].tobytes()

    def _apply_privacy_masks(self, image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        for region in self._camera.privacy:
            polygons = [np.multiply(region, (width, height)).round().astype(np.int32)]
            image = np.require(image, requirements=["C", "W"])
            cv2.fillPoly(image, polygons, _MASK_COLOUR)
            cv2.polylines(image, polygons, isClosed=True, color=_MASK_COLOUR, thickness=_MASK_OUTLINE_PIXELS)
        return image


def _sample_pixels(image: FrameImage) -> bytes:
    """Sample the half-size grey image: it keeps the sensor's noise, and needs no conversion to RGB."""
    height, width = image.shape[:2]
    grey = image.resize_to_grey((max(width // 2, 1), max(height // 2, 1)))
    return grey[::_FROZEN_SAMPLE_STRIDE, ::_FROZEN_SAMPLE_STRIDE].tobytes()


def _compute_stream_salt(camera: CameraConfig) -> int:
    """A file with other camera settings is another stream. This hashes the key names, so they must not change."""
    overrides = camera.model_dump_json(exclude=_UNHASHED_KEYS, exclude_defaults=True).encode()
    return 0 if overrides == b"{}" else compute_stream_id(overrides)


def _get_homography(camera: CameraConfig, source: Source) -> list[float] | None:
    """Row by row. The camera's configuration overrides the source's own."""
    matrix = camera.compute_homography()
    if matrix is None:
        matrix = source.homography
    return None if matrix is None else list(matrix.ravel().tolist())
