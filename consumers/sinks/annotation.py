"""Draws boxes, IDs, trails, masks, counts and the time on an image."""

import colorsys
from collections import deque

import cv2
import numpy as np

from consumers.conversion import create_mask_lookup
from consumers.sinks.drawing import draw_caption, draw_label, draw_regions, get_line_thickness
from consumers.sinks.frame_labels import FrameLabels
from schemas.events import Tracks
from schemas.spreadsheet import format_iso_time
from schemas.track_summaries import collect_trails
from schemas.utc import is_utc_time
from trackcore.arrays import Array
from trackcore.masks.mask import MASK_THRESHOLD
from trackcore.models.class_names import is_person_class
from trackcore.vision.images import crop_image

_TRAIL_SECONDS = 1.5
_MAX_TRAIL_FRAME_COUNT = 200
_HUE_STEP = 0.618034  # the golden ratio's fraction, which keeps the hues of consecutive IDs far apart
_UNIDENTIFIED_COLOUR = (190, 190, 190)


def _get_track_colour(track_id: int) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(track_id * _HUE_STEP % 1, 0.7, 1.0))


def _format_time(time: float) -> str:
    if is_utc_time(time):
        return format_iso_time(time)
    minutes, seconds = divmod(round(abs(time), 2), 60)
    return f"{'-' if time < 0 else ''}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:05.2f}"


class TrackAnnotator:
    """For one camera's frames, in order."""

    def __init__(self) -> None:
        self._recent_frames: deque[Tracks] = deque(maxlen=_MAX_TRAIL_FRAME_COUNT)

    def annotate_image(self, image: Array, frame: Tracks, labels: FrameLabels) -> None:
        """Modifies `image` in place."""
        if labels.regions:
            draw_regions(image, labels.regions.lines, labels.regions.zones, labels.line_texts, labels.zone_texts)
        self._draw_tracks(image, frame, labels.numbers)
        draw_caption(image, _format_time(frame.time))

    def _draw_tracks(self, image: Array, frame: Tracks, numbers: list[int | None]) -> None:
        """An interpolated or mask-propagated box has a thin outline and shows its origin."""
        self._recent_frames.append(frame)
        while abs(frame.time - self._recent_frames[0].time) > _TRAIL_SECONDS:
            self._recent_frames.popleft()
        trails = collect_trails(self._recent_frames)
        scale = image.shape[1] / frame.width
        thickness = get_line_thickness(image)
        find_mask = create_mask_lookup(frame.masks)
        for row_index, (track_id, box, origin) in enumerate(zip(frame.ids, frame.boxes, frame.origins, strict=True)):
            number = numbers[row_index]
            colour = _UNIDENTIFIED_COLOUR if number is None else _get_track_colour(number)
            mask = find_mask(row_index, image) if find_mask else None
            if mask:
                patch = crop_image(image, mask.region)
                is_foreground = mask.patch > MASK_THRESHOLD
                patch[is_foreground] = patch[is_foreground] // 2 + np.array(colour, np.uint8) // 2
            trail = (np.array(trails[track_id]) * scale).astype(np.int32)
            cv2.polylines(image, [trail], isClosed=False, color=colour, thickness=thickness, lineType=cv2.LINE_AA)
            is_estimated = origin == "filled" or (origin == "carried" and mask)
            left, top, right, bottom = (round(coordinate * scale) for coordinate in box)
            cv2.rectangle(image, (left, top), (right, bottom), colour, thickness if is_estimated else 2 * thickness)
            words = [] if number is None else [str(number)]
            if frame.class_names and not is_person_class(frame.class_names[row_index]):
                words.insert(0, frame.class_names[row_index])
            if words:
                draw_label(image, " ".join([*words, origin] if is_estimated else words), left, top, colour, thickness)
