"""The work on a frame's pixels that follows detection: masks, embeddings and camera motion."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from consumers.conversion import encode_mask
from schemas.events import Detections, ReidEmbeddings
from schemas.image import FrameImage
from trackcore.arrays import Array
from trackcore.masks.detection_masks import build_instance_map, segment_detections
from trackcore.masks.segmentation import PromptableSegmenter
from trackcore.vision.camera_motion import DENSE_FEATURES, SPARSE_FEATURES, estimate_camera_motion
from trackcore.vision.embeddings import NO_INSTANCE_MAP, DetectionEmbedder


@dataclass
class AppearanceRequest:
    """A model that is None does not run on this frame."""

    detections: Array  # (n, 6), in the frame's pixels
    segmenter: PromptableSegmenter | None
    segments_all: bool  # or only the detections that overlap
    embedding_extractor: DetectionEmbedder | None = None
    reid_extractor: DetectionEmbedder | None = None


@dataclass
class MotionRequest:
    previous_image: FrameImage
    foreground_boxes: Array  # (n, 6), in the frame's pixels
    matches_library: bool  # whether to estimate exactly as `trackcore.Tracker` does, which costs more


@dataclass
class FeatureTask:
    """It reads no camera state, so any thread can run it."""

    event: Detections
    image: FrameImage
    appearance: AppearanceRequest | None = None
    motion: MotionRequest | None = None

    def extract_features(self) -> None:
        """Add the requested masks, embeddings and camera motion to `event`."""
        if self.appearance is not None:
            self._add_appearance(self.appearance)
        if self.motion is not None:
            self._add_motion(self.motion)

    def _add_appearance(self, request: AppearanceRequest) -> None:
        if not (request.segmenter or request.embedding_extractor or request.reid_extractor):
            return
        event = self.event
        image = np.asarray(self.image)
        detections = scale_boxes(request.detections, image.shape[1] / event.width)
        instance_map = NO_INSTANCE_MAP
        if request.segmenter is not None:
            masks = segment_detections(request.segmenter, image, detections, request.segments_all)
            event.masks = [encode_mask(mask, *image.shape[:2]) if mask else None for mask in masks]
            instance_map = build_instance_map(masks, detections, image)
        if (extractor := request.embedding_extractor) is not None:
            event.embeddings = extractor.extract_embeddings(image, detections, instance_map).tobytes()
            event.embedding_model = extractor.name
        if (extractor := request.reid_extractor) is not None:
            embeddings = extractor.extract_embeddings(image, detections, instance_map)
            event.reid = ReidEmbeddings(extractor.name, embeddings.tobytes())

    def _add_motion(self, request: MotionRequest) -> None:
        previous_image: ArrayLike = request.previous_image
        image: ArrayLike = self.image
        features = SPARSE_FEATURES
        if request.matches_library:  # It has RGB arrays, and no luma plane.
            previous_image = np.asarray(previous_image)
            image = np.asarray(image)
            features = DENSE_FEATURES
        affine = estimate_camera_motion(previous_image, image, request.foreground_boxes, self.event.width, features)
        self.event.motion = None if affine is None else tuple(affine.ravel().tolist())


def scale_boxes(detections: Array, scale: float) -> Array:
    return detections if scale == 1 else detections * np.array([scale] * 4 + [1, 1], np.float32)
