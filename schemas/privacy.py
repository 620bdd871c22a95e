"""Removes the boxes that are centred in a privacy region.

Detections are removed before tracking. Tracks are filtered too, because prediction and interpolation also make boxes.
"""

import itertools

import cv2
import msgspec
import numpy as np

from schemas.events import FrameHeader, Polygon, Tracks

_EDGE_MARGIN_PIXELS = 0.5


def find_public_boxes(boxes: np.ndarray, frame: FrameHeader, regions: list[Polygon]) -> np.ndarray:
    """For (n, 4 or more) rows of x1, y1, x2, y2 in the frame's pixels, an (n,) mask of those outside all regions.

    A centre beyond the frame counts as on its edge, where a region may end.
    """
    frame_size = np.array([frame.width, frame.height])
    centres = np.nan_to_num(boxes[:, :2] / 2 + boxes[:, 2:4] / 2)
    centres = centres.clip(_EDGE_MARGIN_PIXELS, frame_size - _EDGE_MARGIN_PIXELS).tolist()
    is_public = np.ones(len(boxes), bool)
    for region in regions:
        contour = (np.clip(region, 0, 1) * frame_size).astype(np.float32)
        is_public &= np.array(
            [cv2.pointPolygonTest(contour, centre, measureDist=False) <= 0 for centre in centres], bool
        )
    return is_public


def remove_private_tracks(event: Tracks, regions: list[Polygon]) -> Tracks:
    if not (regions and event.ids):
        return event
    is_public = find_public_boxes(np.array(event.boxes), event, regions)
    columns = ("ids", "boxes", "scores", "classes", "origins", "l1_ids", "masks", "class_names")
    return msgspec.structs.replace(
        event, **{name: list(itertools.compress(getattr(event, name), is_public)) for name in columns}
    )
