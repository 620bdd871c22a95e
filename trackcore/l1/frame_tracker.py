"""Tracks one frame with its image: box association, optical flow between detector runs, and mask recovery."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.kernels.geometry import Box, cxcywh_to_xyxy_batch
from trackcore.l1.box_tracker import BoxTracker
from trackcore.l1.mask_recovery import MaskLookup, MaskRecovery
from trackcore.l1.state import CARRIED_INDEX, UNMATCHED_INDEX
from trackcore.tracks import Tracks
from trackcore.vision.guided_flow import shift_boxes_by_guided_flow
from trackcore.vision.images import decode_image_pair, get_image_size
from trackcore.vision.sparse_flow import shift_boxes_by_flow

_PREDICTED_BOX = (math.nan, math.nan, math.nan, math.nan)  # see BoxTracker.propagate_track
_SIZE_COLUMNS = np.array([2, 3, 2, 3])  # of cxcywh, for each value of xyxy
_CORNER_SHIFT_PER_SIZE = np.array([-0.5, -0.5, 0.5, 0.5])


class FrameTracker:
    """An image is an RGB array, an object that decodes to one in `np.asarray`, or None."""

    def __init__(self, box_tracker: BoxTracker, mask_recovery: MaskRecovery | None) -> None:
        self.box_tracker = box_tracker
        self.mask_recovery = mask_recovery
        self.set_previous_frame(None, None)

    def set_previous_frame(self, image: ArrayLike | None, mask_lookup: MaskLookup | None) -> None:
        self._previous_image = image
        self._previous_mask_lookup = mask_lookup

    def step(
        self,
        detections: Array | None,
        embeddings: Array,
        motion: Array,
        timestamp: float,
        image: ArrayLike | None,
        frame_width: int | None = None,
        mask_lookup: MaskLookup | None = None,
        *,
        is_adaptive: bool = False,
    ) -> Tracks:
        """`BoxTracker.step` with an image.

        Args:
            detections: None if the detector did not run on this frame.
            frame_width: The frame's width in the boxes' coordinates, if `image` is a resized copy.
            mask_lookup: Returns the mask that came with a detection, by its index.
            is_adaptive: Whether a detector runs at an adaptive interval. The flow is then guided by the prediction, and
                mask recovery is attempted less often.
        """
        if detections is None:
            tracks = self._propagate_without_detections(motion, timestamp, image, frame_width, is_adaptive=is_adaptive)
        else:
            tracks = self.box_tracker.step(detections, embeddings, motion, timestamp)
        if self.mask_recovery is not None:
            tracks = self.mask_recovery.recover_tracks(
                self.box_tracker,
                tracks,
                self._previous_image,
                image,
                frame_width,
                self._previous_mask_lookup,
                is_adaptive=is_adaptive,
            )
        self.set_previous_frame(image, mask_lookup)
        return tracks

    def _propagate_without_detections(
        self, motion: Array, timestamp: float, image: ArrayLike | None, frame_width: int | None, *, is_adaptive: bool
    ) -> Tracks:
        """Propagate each track that had a box in the previous frame and has no mask, by flow or by prediction."""
        tracks = self.box_tracker.active_tracks
        masked_ids = self.mask_recovery.propagated_ids if self.mask_recovery else set()
        previous_index_by_id = {
            track_id: index
            for index, (track_id, detection_index) in enumerate(
                zip(tracks["id"].tolist(), tracks["detection_index"].tolist(), strict=True)
            )
            if detection_index != UNMATCHED_INDEX and track_id not in masked_ids
        }
        all_positions = tracks["filter"]["position"].copy()
        was_carried = tracks["detection_index"][:, None] == CARRIED_INDEX
        all_boxes = cxcywh_to_xyxy_batch(np.where(was_carried, tracks["propagated_cxcywh"], all_positions))
        self.box_tracker.predict_only(motion, timestamp)
        tracks = self.box_tracker.active_tracks
        track_ids = tracks["id"].tolist()
        track_indices = [index for index, track_id in enumerate(track_ids) if track_id in previous_index_by_id]
        previous_indices = [previous_index_by_id[track_ids[index]] for index in track_indices]
        previous_boxes = all_boxes.take(previous_indices, axis=0)

        boxes: Sequence[Box | None] = [_PREDICTED_BOX] * len(track_indices)
        if boxes and is_adaptive and self._previous_image is not None and image is not None:
            positions = tracks["filter"]["position"].take(track_indices, axis=0)
            changes = positions - all_positions.take(previous_indices, axis=0)
            with contextlib.suppress(InvalidInputError):  # a corrupt image
                boxes = _follow_guided_flow(previous_boxes, changes, self._previous_image, image, frame_width)
        elif boxes and (image_pair := decode_image_pair(self._previous_image, image)):
            scale = image_pair[1].shape[1] / frame_width if frame_width else 1
            boxes = list(map(tuple, (shift_boxes_by_flow(previous_boxes * scale, *image_pair) / scale).tolist()))
        for track_index, box in zip(track_indices, boxes, strict=True):
            if box is not None:
                self.box_tracker.propagate_track(track_index, box)
        return self.box_tracker.get_tracks()


def _follow_guided_flow(
    previous_boxes: Array, changes: Array, previous_image: ArrayLike, image: ArrayLike, frame_width: int | None
) -> list[Box | None]:
    """Return each box in `image`, or None if it has left the frame. `changes` are the predicted ones of cxcywh."""
    shifted = shift_boxes_by_guided_flow(previous_boxes, changes[:, :2], previous_image, image, frame_width)
    boxes = (shifted + changes.take(_SIZE_COLUMNS, axis=1) * _CORNER_SHIFT_PER_SIZE).tolist()
    width, height = get_image_size(image)
    scale = (frame_width or width) / width
    return [None if _has_exited(box, width * scale, height * scale) else tuple(box) for box in boxes]


def _has_exited(box: Box, frame_width: float, frame_height: float) -> bool:
    """Return whether the xyxy box's centre is outside the frame."""
    centre_x = (box[0] + box[2]) / 2
    centre_y = (box[1] + box[3]) / 2
    return centre_x < 0 or centre_y < 0 or centre_x > frame_width or centre_y > frame_height
