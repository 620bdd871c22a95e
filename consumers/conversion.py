"""Converts between event fields and trackcore's arrays. Sizes are checked here, before compiled code sees them."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np

from schemas.codec import InvalidEventError
from schemas.events import MAX_BOX_COUNT, Affine, ClassNames, FrameHeader, Rle, Tracks
from trackcore import tracks as core
from trackcore.arrays import Array
from trackcore.kernels.jit import compile_unchecked
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION
from trackcore.l1.mask_recovery import MaskLookup
from trackcore.masks import rle
from trackcore.masks.mask import Mask
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH, get_distance_scale

_DETECTION_DTYPE = np.dtype(("<f4", 6))
_AFFINE_FORMAT = struct.Struct("6d")
_FLOAT64 = np.dtype(np.float64)
_MAX_TRACK_COORDINATE_PIXELS = 1e7
_MAX_L1_ID = 2**48  # The `off` refiner continues from the highest one, and a snapshot holds IDs only up to 2**62.
_NO_TRACKS: Array = np.zeros(0, core.TRACKS_DTYPE)


def decode_rows(data: bytes, dtype: np.dtype[np.generic] = _DETECTION_DTYPE) -> Array:
    row_count, remainder = divmod(len(data), dtype.itemsize)
    if remainder or row_count > MAX_BOX_COUNT:
        raise InvalidEventError(f"{len(data)} bytes are not up to {MAX_BOX_COUNT} rows of {dtype.itemsize} bytes")
    return np.ndarray(row_count, dtype, bytearray(data))


def decode_embeddings(data: bytes, row_count: int) -> Array:
    if not data:
        return NO_EMBEDDINGS
    if row_count == 0 or len(data) % row_count or len(data) > row_count * MAX_EMBEDDING_LENGTH:
        raise InvalidEventError(
            f"{len(data)} bytes are not {row_count} embeddings of up to {MAX_EMBEDDING_LENGTH} values"
        )
    return np.frombuffer(bytearray(data), np.int8).reshape(row_count, -1)


def decode_affine(affine: Affine | None) -> Array:
    """Packing the values takes half the time of `np.array`, which would inspect the type of each."""
    return NO_MOTION if affine is None else np.ndarray((2, 3), _FLOAT64, bytearray(_AFFINE_FORMAT.pack(*affine)))


def encode_mask(mask: Mask, height: int, width: int) -> Rle:
    return Rle((height, width), rle.encode(mask, height, width))


def create_mask_lookup(masks: list[Rle | None]) -> MaskLookup | None:
    """A mask that does not decode, or that belongs to an image of another size, counts as absent."""
    if not masks:
        return None

    def decode_mask(index: int, image: Array) -> Mask | None:
        encoded = masks[index] if index < len(masks) else None
        if encoded is None or encoded.size != image.shape[:2]:
            return None
        try:
            return rle.decode(encoded.counts, *encoded.size)
        except ValueError:
            return None

    return decode_mask


@cache
def _compile_round_tracks() -> Callable[[Array], None]:
    return compile_unchecked(core.round_tracks, _NO_TRACKS)


def get_class_name(class_names: ClassNames, class_id: int) -> str:
    """A class without a name is called by its number."""
    return class_names.get(str(class_id)) or str(class_id)


def _list_class_names(class_names: ClassNames, class_ids: list[int]) -> list[str]:
    if class_ids and class_ids.count(class_ids[0]) == len(class_ids):  # most sources have one class
        return [get_class_name(class_names, class_ids[0])] * len(class_ids)
    return [get_class_name(class_names, class_id) for class_id in class_ids]


def create_tracks_event(
    frame: FrameHeader, level: Literal[1, 2], tracks: core.Tracks, class_names: ClassNames | None = None
) -> Tracks:
    """Also rounds `tracks` in place."""
    table = tracks.table
    class_ids = table["label"].tolist()
    _compile_round_tracks()(table)
    return Tracks(
        camera=frame.camera,
        stream=frame.stream,
        frame_number=frame.frame_number,
        time=frame.time,
        width=frame.width,
        height=frame.height,
        fps=frame.fps,
        live=frame.live,
        level=level,
        ids=table["id"].tolist(),
        boxes=table["box"].tolist(),
        scores=table["score"].tolist(),
        classes=class_ids,
        class_names=_list_class_names(class_names, class_ids) if class_names else [],
        origins=tracks.origins,  # type: ignore[arg-type]
        l1_ids=tracks.l1_ids.tolist() if level == 2 else [],
    )


def decode_tracks(event: Tracks) -> core.Tracks:
    """Return the event's columns, without its observations. `frame_index` is the event's frame number."""
    table = np.zeros(len(event.ids), core.TRACKS_DTYPE)
    if event.ids:
        if max(event.ids) > _MAX_L1_ID:
            raise InvalidEventError(f"a track has the ID {max(event.ids)}; the limit is {_MAX_L1_ID}")
        table["id"] = event.ids
        table["box"] = event.boxes
        table["score"] = event.scores
        table["label"] = event.classes
        table["origin"] = [core.ORIGINS.index(origin) for origin in event.origins]
        table["source"] = -1
    if not np.all(np.abs(table["box"]) < _MAX_TRACK_COORDINATE_PIXELS):
        raise InvalidEventError(f"boxes must be finite and within {_MAX_TRACK_COORDINATE_PIXELS:g} pixels")
    if not np.all((table["score"] >= 0) & (table["score"] <= 1)):
        raise InvalidEventError("scores must lie between 0 and 1")
    return core.Tracks(table, event.frame_number, event.time)


def decode_observations(event: Tracks) -> core.Tracks:
    """Return the event's observations, without its columns. `frame_index` is the event's frame number."""
    encoded = event.observations
    if encoded is None:
        raise InvalidEventError("--l2 link needs the observations that l1 attaches to its tracks, in `evidence`")
    table = decode_rows(encoded.rows, core.OBSERVATION_DTYPE)
    observations = core.FrameObservations(
        table,
        decode_embeddings(encoded.embeddings, len(table)),
        decode_affine(encoded.motion),
        get_distance_scale(encoded.embedding_model),
        event.fps,
        (event.width, event.height),
    )
    return core.Tracks(_NO_TRACKS, event.frame_number, event.time, observations)
