"""COCO JSON: a data set with `images`, `annotations` and `categories`, or a list of results."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from producers.detections.class_files import read_class_names
from producers.detections.table import DetectionTable
from producers.sources.base import SourceError
from producers.sources.text_tables import read_text

MAX_JSON_BYTES = 256 << 20
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Number | str
    bbox: tuple[float, float, float, float]  # left, top, width, height
    category_id: _Number = 1
    score: float | None = None
    confidence: float | None = None
    iscrowd: int | bool = 0
    file_name: str = ""
    category_name: str = ""


class _Image(msgspec.Struct, gc=False):
    id: _Number | str
    file_name: str = ""
    width: float = 0
    height: float = 0
    frame_id: _Number | None = None  # as video data sets add


class _Category(msgspec.Struct, gc=False):
    id: _Number
    name: str


class _Dataset(msgspec.Struct):
    annotations: list[_Annotation]
    images: list[_Image] = []
    categories: list[_Category] = []


def read_coco(path: Path) -> DetectionTable:
    """Crowd regions are left out. Raises SourceError if the file is malformed."""
    try:
        content = msgspec.json.decode(read_text(path, MAX_JSON_BYTES), type=_Dataset | list[_Annotation], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SourceError(f"{path} is neither a COCO data set nor a list of COCO results: {error}") from error
    dataset = content if isinstance(content, _Dataset) else _Dataset(content)
    annotations = [annotation for annotation in dataset.annotations if not annotation.iscrowd]
    boxes = np.array([annotation.bbox for annotation in annotations], float).reshape(-1, 4)
    table = DetectionTable(path, np.zeros(0), boxes, "top_left", np.array(list(map(_get_score, annotations)), float))
    table.class_ids = np.array([annotation.category_id for annotation in annotations], float)
    table.class_names = {item.category_id: item.category_name for item in annotations if item.category_name}
    table.class_names |= {category.id: category.name.strip() for category in dataset.categories}
    if (table.class_ids == 0).any():
        table.class_names = table.class_names or read_class_names([path.parent])
    else:
        table.person_class_id = 1
    _add_frames(table, annotations, dataset.images)
    return table


def _get_score(annotation: _Annotation) -> float:
    return next(score for score in (annotation.score, annotation.confidence, 1.0) if score is not None)


def _add_frames(table: DetectionTable, annotations: list[_Annotation], images: list[_Image]) -> None:
    images = images or list({item.image_id: _Image(item.image_id, item.file_name) for item in annotations}.values())
    index_by_id = {str(image.id): index for index, image in enumerate(images)}
    if len(index_by_id) < len(images):
        raise SourceError(f"{table.path}: two of its images have the same id")
    try:
        image_indices = np.array([index_by_id[str(annotation.image_id)] for annotation in annotations], int)
    except KeyError as error:
        raise SourceError(f"{table.path}: an annotation has image_id {error}, which is not among its images") from None
    table.keys = image_indices
    table.key_type = "image"
    table.image_names = [_get_image_name(image) for image in images]
    if images and all(image.width > 0 and image.height > 0 for image in images):
        table.image_sizes = np.array([(image.width, image.height) for image in images])[image_indices]


def _get_image_name(image: _Image) -> str:
    """A file name without a number cannot identify a video's frame."""
    has_number = any(map(str.isdigit, Path(image.file_name).stem))
    if has_number or (image.file_name and image.frame_id is None):
        return image.file_name
    return str(image.id if image.frame_id is None else image.frame_id)
