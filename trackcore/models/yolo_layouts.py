"""Recognizing and decoding the outputs of the YOLO families' ONNX exports."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.kernels.geometry import cxcywh_to_xyxy_batch
from trackcore.models.detector import Size

type Family = Literal["yolov8", "yolov5", "yolox", "end_to_end"]

_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_YOLOV5_ANCHORS_PER_CELL = 3
_COCO_CLASS_COUNT = 80
_COCO_KEYPOINT_VALUE_COUNT = 17 * 3
_SUPPORTED_TASKS = ("detect", "segment", "pose")


class Candidates(NamedTuple):
    boxes: Array  # (n, 4) x1, y1, x2, y2
    scores: Array  # (n, classes)
    mask_coefficients: Array  # (n, prototypes), which may be 0


@dataclass(frozen=True)
class YoloLayout:
    """The columns of a candidate, before any keypoints or mask coefficients.

    yolov8: centre x, centre y, width, height, class scores.
    yolov5 and yolox: centre x, centre y, width, height, objectness, class scores.
    end_to_end: x1, y1, x2, y2, score, class.
    """

    family: Family
    class_count: int
    prototype_count: int = 0
    is_transposed: bool = False  # the output is (columns, candidates)
    offset_strides: tuple[int, ...] = ()  # if boxes are offsets from the cells of these grids

    def decode_output(self, output: Array, input_size: Size) -> Candidates:
        """Convert one image's output to candidates in the input's pixels."""
        rows = output.T if self.is_transposed else output
        coefficients = rows[:, rows.shape[1] - self.prototype_count :]
        if self.family == "end_to_end":
            return Candidates(rows[:, :4], rows[:, 4:5] * (rows[:, 5:6] == np.arange(self.class_count)), coefficients)
        if self.family == "yolov8":
            scores = rows[:, 4 : 4 + self.class_count]
        else:
            scores = rows[:, 4:5] * rows[:, 5 : 5 + self.class_count]
        cxcywh = rows[:, :4]
        if self.offset_strides:
            cells = _create_cells(input_size, self.offset_strides)
            cxcywh = np.hstack([cxcywh[:, :2] + cells[:, :2], np.exp(cxcywh[:, 2:].clip(max=20))]) * cells[:, 2:]
        return Candidates(cxcywh_to_xyxy_batch(cxcywh), scores, coefficients)


@lru_cache(maxsize=32)
def _create_cells(input_size: Size, strides: tuple[int, ...]) -> Array:
    """Return the (n, 3) x, y and stride of each grid cell, in the output's order."""
    width, height = input_size
    return np.array(
        [
            (x, y, stride)
            for stride in strides
            for y in range(math.ceil(height / stride))
            for x in range(math.ceil(width / stride))
        ]
    )


def parse_metadata_value(metadata: Mapping[str, str], key: str) -> object:
    """Exporters store Python literals. Return None if the value is missing or is none."""
    try:
        return ast.literal_eval(metadata.get(key, ""))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


def read_class_names(metadata: Mapping[str, str]) -> dict[int, str]:
    """Return the names by class ID, or nothing if the metadata has none."""
    names = parse_metadata_value(metadata, "names")
    items = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list | tuple) else ())
    return {int(key): str(name) for key, name in items if str(key).isdecimal()}


def infer_layout(
    path: str, output: Array, prototype_count: int, input_size: Size, metadata: Mapping[str, str]
) -> YoloLayout:
    """Recognize a model by its metadata and by `output`, its first output for one image of `input_size`.

    Raises:
        ModelError: It has none of the layouts. `path` names the model.
    """
    task = metadata.get("task", "detect")
    is_rtdetr = "detr" in f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")
    if task not in _SUPPORTED_TASKS or is_rtdetr:
        kind = "an RT-DETR" if is_rtdetr else f"a {task!r}"
        raise ModelError(f"{path} is {kind} export, but only YOLO's {', '.join(_SUPPORTED_TASKS)} exports are read")
    name_count = max(read_class_names(metadata), default=-1) + 1
    layout = None
    if output.ndim == 2:
        arguments = parse_metadata_value(metadata, "args")
        is_end_to_end = metadata.get("end2end") == "True" or (isinstance(arguments, dict) and arguments.get("nms"))
        if not is_end_to_end:
            layout = _match_dense_layout(output, prototype_count, input_size, name_count)
        if layout is None and _has_final_rows(output, prototype_count, is_pose=task == "pose"):
            layout = YoloLayout("end_to_end", name_count or _COCO_CLASS_COUNT, prototype_count)
    if layout is None:
        raise ModelError(
            f"{path} has no known YOLO layout: its output has shape {output.shape} for a "
            f"{input_size[0]}x{input_size[1]} input, or holds scores outside 0-1"
        )
    return layout


def _has_final_rows(output: Array, prototype_count: int, *, is_pose: bool) -> bool:
    extra_count = output.shape[1] - 6 - prototype_count
    if not (extra_count in (0, _COCO_KEYPOINT_VALUE_COUNT) or (is_pose and extra_count > 0)):
        return False
    return bool((output[:, 5] % 1 == 0).all()) and _count_score_columns(output[:, 4:5]) == 1


def _count_score_columns(columns: Array) -> int:
    """Return how many of the leading columns hold only probabilities. Keypoints are in pixels."""
    is_score = ~((columns < -1e-3) | (columns > 1 + 1e-3)).any(axis=0)
    return int(np.argmin([*is_score, False]))


def _match_dense_layout(output: Array, prototype_count: int, input_size: Size, name_count: int) -> YoloLayout | None:
    """A dense output has a candidate for each anchor of each grid cell."""
    strides_by_count = {len(_create_cells(input_size, strides)): strides for strides in _STRIDE_SETS}
    is_transposed = len(output) not in strides_by_count and output.shape[1] in strides_by_count
    rows = output.T if is_transposed else output
    value_count = rows.shape[1] - 4 - prototype_count
    family: Family
    if is_transposed or (len(rows) in strides_by_count and value_count == name_count):
        family = "yolov8"
    elif len(rows) in strides_by_count:
        family = "yolov5" if (rows[:, 4:5] == 1).all() else "yolox"  # YOLOv6 has YOLOv5's input, and no objectness.
    elif len(rows) / _YOLOV5_ANCHORS_PER_CELL in strides_by_count:
        family = "yolov5"
    else:
        return None
    objectness_count = 0 if family == "yolov8" else 1
    class_count = _count_score_columns(rows[:, 4 : 4 + max(value_count, 0)]) - objectness_count
    if class_count < 1:
        return None
    has_offsets = family == "yolox" and rows[:, 0].mean() <= input_size[0] / 4
    offset_strides = strides_by_count[len(rows)] if has_offsets else ()
    return YoloLayout(
        family, min(class_count, name_count or class_count), prototype_count, is_transposed, offset_strides
    )
