"""The mask of a recovered track, and its form in a snapshot."""

import zlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from trackcore.masks.mask import Mask
from trackcore.snapshots.tables import decode_table

_MAX_SNAPSHOT_MASK_BYTES = 1 << 26
_Coordinate = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
# Stored by position: track ID, start time, prediction weight, left, top, right, bottom, score, compressed patch.
_StoredMask = tuple[int, float, float, _Coordinate, _Coordinate, _Coordinate, _Coordinate, float, bytes]


@dataclass
class PropagatedMask:
    mask: Mask
    start_time: float
    prediction_weight: float = 0.0  # of the Kalman prediction in the output box
    propagator_state: object = None


def serialize_masks(propagated_by_id: dict[int, PropagatedMask]) -> list[list[object]]:
    """Return the masks in their stored form, which omits the propagator's state."""
    stored_masks: list[list[object]] = []
    for track_id, propagated in propagated_by_id.items():
        mask = propagated.mask
        compressed_patch = zlib.compress(mask.patch.tobytes(), level=1)
        header = [track_id, propagated.start_time, propagated.prediction_weight]
        stored_masks.append([*header, *mask.region, mask.score, compressed_patch])
    return stored_masks


def deserialize_masks(stored_masks: object) -> dict[int, PropagatedMask]:
    """Validate the result of `serialize_masks`, and return the masks by track ID."""
    propagated_by_id = {}
    for stored_mask in msgspec.convert(stored_masks, list[_StoredMask]):
        track_id, start_time, prediction_weight, left, top, right, bottom, score, compressed_patch = stored_mask
        patch_bytes = zlib.decompressobj().decompress(compressed_patch, _MAX_SNAPSHOT_MASK_BYTES)
        patch = decode_table(patch_bytes, np.uint8, bottom - top, right - left)
        propagated_by_id[track_id] = PropagatedMask(Mask(left, top, patch, score), start_time, prediction_weight)
    return propagated_by_id
