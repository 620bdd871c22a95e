"""ByteTrackMask's third pass: segment an unmatched track, propagate its mask, validate it, and move its box."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box, compute_intersection, compute_iou, cxcywh_to_xyxy_batch
from trackcore.l1.box_tracker import BoxTracker
from trackcore.l1.state import UNMATCHED_INDEX
from trackcore.masks.box_fitting import BoxFitter
from trackcore.masks.mask import Mask
from trackcore.masks.propagated_mask import PropagatedMask, deserialize_masks, serialize_masks
from trackcore.masks.propagation import MaskPropagator
from trackcore.masks.recovery_checks import (
    RejectionReason,
    is_stalled,
    to_float_box,
    validate_candidate,
    validate_propagation,
)
from trackcore.masks.recovery_config import PAPER_MASK_RECOVERY, MaskRecoveryConfig
from trackcore.masks.segmentation import PromptableSegmenter, create_point_grid, get_best_mask, select_mask
from trackcore.models import registry
from trackcore.models.custom import Segmenter
from trackcore.snapshots.tables import deserialize_table, serialize_table
from trackcore.tracks import TRACKS_DTYPE, Tracks
from trackcore.vision.images import decode_image_pair

__all__ = [
    "PAPER_MASK_RECOVERY",
    "FramePair",
    "LostTrack",
    "MaskLookup",
    "MaskRecovery",
    "MaskRecoveryConfig",
    "PropagatedMask",
    "create_mask_recovery_factory",
]

type MaskLookup = Callable[[int, Array], Mask | None]  # (detection index, image) to that detection's mask

_NO_TRACKS: Array = np.zeros(0, TRACKS_DTYPE)
_MAX_NEIGHBOUR_COUNT = 8
_UNDETECTED_PREDICTION_WEIGHT = 0.6  # for a mask that was prompted with a box that no detection confirmed


@dataclass
class FramePair:
    previous_image: Array
    image: Array
    scale: float  # image pixels per track-box pixel
    previous_mask_lookup: MaskLookup | None
    remaining_segmentations: int
    is_adaptive: bool


@dataclass
class LostTrack:
    """A track that was output on the previous frame and is unmatched on this one."""

    track_id: int
    track_index: int  # in BoxTracker.active_tracks
    previous_index: int  # in the previous frame's Tracks
    previous_box: Box  # in image pixels
    propagated: PropagatedMask | None  # if it was recovered on the previous frame too


class MaskRecovery:
    """One camera's mask pass. Masks are in image pixels.

    Attributes:
        outcomes: The number of recovery attempts by result: "kept", or a RejectionReason.
    """

    def __init__(
        self, config: MaskRecoveryConfig, propagator: MaskPropagator, segmenter: PromptableSegmenter | None
    ) -> None:
        self._config = config
        self._propagator = propagator
        self._segmenter = segmenter
        self._propagated_by_id: dict[int, PropagatedMask] = {}
        self._previous_tracks = _NO_TRACKS
        self._next_segmentation_time = 0.0  # on the tracker's clock, while the detector's interval adapts
        self._box_fitter = BoxFitter()
        self.outcomes: Counter[str] = Counter()

    @property
    def propagated_ids(self) -> set[int]:
        """The IDs of the tracks that were recovered on the last frame."""
        return set(self._propagated_by_id)

    def recover_tracks(
        self,
        tracker: BoxTracker,
        tracks: Tracks,
        previous_image: ArrayLike | None,
        image: ArrayLike | None,
        frame_width: int | None,
        previous_mask_lookup: MaskLookup | None,
        *,
        is_adaptive: bool = False,
    ) -> Tracks:
        """Return `tracks`, which `tracker` has just output, with the recovered tracks added.

        The images are decoded only when needed. `frame_width` is their width in track-box pixels, if that
        differs. `previous_mask_lookup` gives the masks of the previous frame's detections. `is_adaptive` says that
        a detector runs at an adaptive interval; the boxes are then also fitted to their colour masks.
        """
        if image is None:
            self._propagated_by_id = {}
            self._previous_tracks = _NO_TRACKS
            return tracks
        previously_propagated = self._propagated_by_id
        self._propagated_by_id = {}
        config = self._config
        lost_indices = self._find_lost_tracks(tracker)
        images = decode_image_pair(previous_image, image) if lost_indices else None
        if images is not None:
            scale = images[1].shape[1] / frame_width if frame_width else 1
            is_rate_limited = is_adaptive and tracker.now < self._next_segmentation_time
            segmentation_count = 0 if is_rate_limited else config.max_segmentations_per_frame
            frames = FramePair(*images, scale, previous_mask_lookup, segmentation_count, is_adaptive)
            for track_index, previous_index in lost_indices:
                track_id = int(self._previous_tracks["id"][previous_index])
                box = to_float_box(self._previous_tracks["box"][previous_index], scale)
                lost = LostTrack(track_id, track_index, previous_index, box, previously_propagated.get(track_id))
                outcome = self._recover_track(tracker, tracks, lost, frames)
                self.outcomes[outcome] += 1
        if self._propagated_by_id:
            tracks = tracker.get_tracks()
            tracks.masks = {track_id: propagated.mask for track_id, propagated in self._propagated_by_id.items()}
        self._previous_tracks = tracks.table.copy()
        if is_adaptive and config.adaptive_fits_boxes:
            self._box_fitter.fit_boxes(tracks, image, frame_width)
        return tracks

    def _find_lost_tracks(self, tracker: BoxTracker) -> list[tuple[int, int]]:
        """Return (track_index, previous_index) of each lost track that qualifies, by descending score."""
        active = tracker.active_tracks
        if UNMATCHED_INDEX not in active["detection_index"].tolist():
            return []
        previous_index_by_id = {track_id: index for index, track_id in enumerate(self._previous_tracks["id"].tolist())}
        is_unmatched = active["detection_index"] == UNMATCHED_INDEX
        is_confident = active["score"] >= self._config.min_track_score
        is_established = active["last_update_time"] - active["start_time"] >= self._config.min_track_age_seconds
        track_indices = np.flatnonzero(is_unmatched & is_confident & is_established)
        track_indices = track_indices[np.argsort(-active["score"][track_indices], kind="stable")]
        return [
            (track_index, previous_index_by_id[track_id])
            for track_index, track_id in zip(track_indices.tolist(), active["id"][track_indices].tolist(), strict=True)
            if track_id in previous_index_by_id
        ]

    def _recover_track(self, tracker: BoxTracker, tracks: Tracks, lost: LostTrack, frames: FramePair) -> str:
        """Return "kept" or a RejectionReason."""
        config = self._config
        if lost.propagated and tracker.now - lost.propagated.start_time > config.max_propagation_seconds:
            return "too_long"
        tracked_boxes = tracks.boxes * frames.scale
        reason = validate_candidate(
            lost.previous_box, tracked_boxes, frames.image, config, is_adaptive=frames.is_adaptive
        )
        if reason:
            return reason
        result = self.propagate_track(tracker, lost, frames)
        if isinstance(result, str):
            return result
        self._propagated_by_id[lost.track_id] = result
        return "kept"

    def propagate_track(
        self, tracker: BoxTracker, lost: LostTrack, frames: FramePair
    ) -> PropagatedMask | RejectionReason:
        """Move a lost track to the current frame in `tracker`. A subclass may override how."""
        previous = lost.propagated or self._initialize_mask(lost, frames, tracker.now)
        if isinstance(previous, str):
            return previous
        mask, state = self._propagator.propagate_mask(
            previous.mask, frames.previous_image, frames.image, previous.propagator_state
        )
        moved_box = validate_propagation(lost.previous_box, previous.mask, mask, self._config)
        if isinstance(moved_box, str):
            return moved_box
        index = lost.track_index
        predicted_box = cxcywh_to_xyxy_batch(tracker.active_tracks["filter"]["position"][index : index + 1])[0]
        is_new_mask = lost.propagated is None  # Later, the prediction follows the mask.
        if is_new_mask and is_stalled(lost.previous_box, moved_box, predicted_box * frames.scale, self._config):
            return "mask_changed"
        weight = previous.prediction_weight
        output_box = np.multiply(moved_box, (1 - weight) / frames.scale) + weight * predicted_box
        tracker.propagate_track(index, to_float_box(output_box))
        return PropagatedMask(mask, previous.start_time, weight, state)

    def _initialize_mask(self, lost: LostTrack, frames: FramePair, now: float) -> PropagatedMask | RejectionReason:
        """Get the track's mask in the previous image: its detection's if there is one, or else the segmenter's."""
        detection_index = int(self._previous_tracks["source"][lost.previous_index])
        was_detected = detection_index >= 0
        mask = None
        if was_detected and frames.previous_mask_lookup:
            mask = frames.previous_mask_lookup(detection_index, frames.previous_image)
        if mask is None and self._segmenter is not None:
            if frames.remaining_segmentations <= 0:
                return "over_budget"
            frames.remaining_segmentations -= 1
            self._next_segmentation_time = now + self._config.adaptive_segmentation_interval_seconds
            mask = self._segment_track(self._segmenter, lost, frames)
        if mask is None or mask.area == 0 or mask.score < self._config.min_mask_score:
            return "no_mask"
        return PropagatedMask(mask, now, 0.0 if was_detected else _UNDETECTED_PREDICTION_WEIGHT)

    def _segment_track(self, segmenter: PromptableSegmenter, lost: LostTrack, frames: FramePair) -> Mask | None:
        config = self._config
        other_boxes = [to_float_box(box, frames.scale) for box in self._previous_tracks["box"].tolist()]
        box = other_boxes.pop(lost.previous_index)
        neighbour_boxes = [other for other in other_boxes if compute_intersection(box, other) > 0]
        neighbour_boxes.sort(key=lambda other: -compute_iou(box, other))
        encoded_image = segmenter.encode_image(frames.previous_image, box)
        candidates, *neighbour_candidates = encoded_image.segment_boxes([box, *neighbour_boxes[:_MAX_NEIGHBOUR_COUNT]])
        if config.prompt == "grid":
            points = create_point_grid(box, config.grid_points_per_side)
            candidates = [mask for masks in encoded_image.segment_points(points) for mask in masks]
        neighbour_masks = [get_best_mask(masks) for masks in neighbour_candidates]
        return select_mask(candidates, box, neighbour_masks, config.max_neighbour_iou, config.min_inside_ratio)

    def snapshot(self) -> dict[str, Any]:
        return {
            "last": serialize_table(self._previous_tracks),
            "carries": serialize_masks(self._propagated_by_id),
            "next_segmentation_time": self._next_segmentation_time,
            "box_fits": self._box_fitter.snapshot(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._previous_tracks = deserialize_table(snapshot["last"], TRACKS_DTYPE)
        self._next_segmentation_time = msgspec.convert(snapshot.get("next_segmentation_time", 0), float)
        self._propagated_by_id = deserialize_masks(snapshot["carries"])
        if "box_fits" in snapshot:  # not in format version 1
            self._box_fitter.restore(snapshot["box_fits"])


def create_mask_recovery_factory(
    rescue: str | MaskPropagator,
    segmenter: str | Segmenter,
    config: MaskRecoveryConfig | None = None,
    *,
    runtime: str = "torch",
    is_lazy: bool = False,
) -> Callable[[], MaskRecovery | None]:
    """Load the models once, and return a function that creates a camera's MaskRecovery, or None if `rescue` is "off".

    See `registry.load_mask_propagator` and `registry.load_segmenter` for the arguments and errors.
    """
    propagator = registry.load_mask_propagator(rescue, segmenter)
    if propagator is None:
        return lambda: None
    loaded_segmenter = registry.load_segmenter(segmenter, runtime, is_lazy=is_lazy)
    return lambda: MaskRecovery(config or MaskRecoveryConfig(), propagator, loaded_segmenter)
