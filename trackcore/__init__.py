"""Multi-object trackers on one compiled engine, and refiners that correct their tracks using later frames.

tracker = trackcore.create_tracker("bytetrack", fps=30)
refiner = trackcore.create_refiner("link")
final_frames = refiner.update(tracker.update(detections))
"""

import importlib
from typing import TYPE_CHECKING

from trackcore.errors import InvalidInputError, ModelError, SnapshotError, TrackbusError

if TYPE_CHECKING:
    from trackcore.history.reader import History
    from trackcore.history.search import SearchMatch
    from trackcore.image_embedding import embed_image
    from trackcore.masks.mask import Mask
    from trackcore.masks.propagation import MaskPropagator
    from trackcore.models.custom import EmbeddingExtractor, Segmenter
    from trackcore.multi_camera import MultiCameraTracker
    from trackcore.people_counter import PeopleCounter
    from trackcore.refiner import REFINERS, TrackRefiner, create_refiner
    from trackcore.tracker import TRACKERS, Tracker, create_tracker
    from trackcore.tracks import Tracks

__all__ = [
    "REFINERS",
    "TRACKERS",
    "EmbeddingExtractor",
    "History",
    "InvalidInputError",
    "Mask",
    "MaskPropagator",
    "ModelError",
    "MultiCameraTracker",
    "PeopleCounter",
    "SearchMatch",
    "Segmenter",
    "SnapshotError",
    "TrackRefiner",
    "TrackbusError",
    "Tracker",
    "Tracks",
    "create_refiner",
    "create_tracker",
    "embed_image",
]

# These are imported on first use, so that a producer and `trackbus --help` do not load numba.
_MODULE_BY_NAME = {
    "REFINERS": "refiner",
    "TRACKERS": "tracker",
    "EmbeddingExtractor": "models.custom",
    "History": "history.reader",
    "Mask": "masks.mask",
    "MaskPropagator": "masks.propagation",
    "MultiCameraTracker": "multi_camera",
    "PeopleCounter": "people_counter",
    "SearchMatch": "history.search",
    "Segmenter": "models.custom",
    "TrackRefiner": "refiner",
    "Tracker": "tracker",
    "Tracks": "tracks",
    "create_refiner": "refiner",
    "create_tracker": "tracker",
    "embed_image": "image_embedding",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
