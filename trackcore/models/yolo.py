"""ONNX exports of the YOLO families as detectors."""

import math
from itertools import batched
from pathlib import Path
from typing import NamedTuple, override

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.class_names import PERSON
from trackcore.models.detector import OVERLAPPED_CALL_COUNT, Detector, Size
from trackcore.models.hub import summarize_error
from trackcore.models.runtimes import create_onnx_session, describe_session_device, get_image_input, normalize_images
from trackcore.models.yolo_layouts import Candidates, infer_layout, parse_metadata_value, read_class_names
from trackcore.models.yolox_input import needs_normalized_input
from trackcore.scores import CONFIDENT_SCORE

_LETTERBOX_GREY = 114
_DEFAULT_INPUT_SIZE = (640, 640)
_DEFAULT_STRIDE = 64  # of the coarsest grid that a model without metadata may have


class Letterbox(NamedTuple):
    """Where an image lies in the network's input."""

    input_size: Size
    scale: float  # input pixels per image pixel
    left: int
    top: int


class Prediction(NamedTuple):
    candidates: Candidates  # with boxes in the image's pixels
    prototypes: Array | None  # (count, height, width) mask prototypes over the whole input
    letterbox: Letterbox


class YoloDetector(Detector):
    """The layouts are those of `yolo_layouts`. YOLOX's input is in `yolox_input`; the others take RGB from 0 to 1."""

    max_concurrency = OVERLAPPED_CALL_COUNT

    def __init__(self, path: str, score_threshold: float | None = None) -> None:
        """Raises ModelError if the file cannot be run, or has an unknown layout."""
        self._session = create_onnx_session(Path(path))
        self.device_description = describe_session_device(self._session)
        metadata = self._session.get_modelmeta().custom_metadata_map
        default_size = _DEFAULT_INPUT_SIZE
        match parse_metadata_value(metadata, "imgsz"):
            case [int(height), int(width)]:
                default_size = (width, height)
        self._input_name, self._input_size, self._dtype = get_image_input(self._session, path, default_size)
        batch_size, _, *sides = self._session.get_inputs()[0].shape
        self._fixed_batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else 1
        self._has_dynamic_size = not any(isinstance(side, int) for side in sides)
        stride = parse_metadata_value(metadata, "stride")
        self._stride = stride if isinstance(stride, int) and stride > 0 else _DEFAULT_STRIDE
        try:
            ((output, prototypes),) = self._run_model(np.full((1, 3, *self._input_size[::-1]), 0.5, np.float32))
        except Exception as error:
            raise ModelError(f"cannot run the model {path}: {summarize_error(error)}") from error
        prototype_count = 0 if prototypes is None else len(prototypes)
        self._layout = infer_layout(path, output, prototype_count, self._input_size, metadata)
        class_count = self._layout.class_count
        self._is_yolox = self._layout.family == "yolox"
        self._normalizes = self._is_yolox and needs_normalized_input(path, metadata, class_count, self._input_size)
        if self._is_yolox:
            self.device_description += ", with normalized RGB input" if self._normalizes else ", with BGR input"
        names = read_class_names(metadata) or {0: PERSON}  # as in COCO
        super().__init__(
            {class_id: names.get(class_id, str(class_id)) for class_id in range(class_count)},
            score_threshold or (CONFIDENT_SCORE if self._is_yolox else 0.5),
            max_batch_size=self._fixed_batch_size,
        )

    @property
    def has_masks(self) -> bool:
        return self._layout.prototype_count > 0

    def _run_model(self, inputs: Array) -> list[tuple[Array, Array | None]]:
        """Return the first output and any mask prototypes for each of the (n, 3, height, width) inputs."""
        batch = np.ascontiguousarray(inputs, self._dtype)
        if padding_count := self._fixed_batch_size - len(batch):
            batch = np.pad(batch, ((0, padding_count), (0, 0), (0, 0), (0, 0)))
        outputs = [np.asarray(output, np.float32) for output in self._session.run(None, {self._input_name: batch})]
        rows = next((output for output in outputs if output.ndim == 3), outputs[0])
        # Several four-dimensional outputs are the raw feature maps of the grids.
        feature_maps = [output for output in outputs if output.ndim == 4 and output is not rows]
        prototypes = feature_maps[0] if len(feature_maps) == 1 else None
        return [(rows[index], None if prototypes is None else prototypes[index]) for index in range(len(inputs))]

    @override
    def get_input_size(self, width: int, height: int, short_side: int | None = None) -> Size:
        """A dynamic input is padded only to the next multiple of the stride."""
        if not self._has_dynamic_size:
            return self._input_size
        scale = min(self._input_size[0] / width, self._input_size[1] / height)
        column_count, row_count = (math.ceil(max(round(side * scale), 1) / self._stride) for side in (width, height))
        return column_count * self._stride, row_count * self._stride

    @override
    def predict_candidates(self, images: list[Array], input_size: Size) -> list[tuple[Array, Array]]:
        return [(result.candidates.boxes, result.candidates.scores) for result in self.predict(images, input_size)]

    def predict(self, images: list[Array], input_size: Size) -> list[Prediction]:
        """Run the network on RGB images."""
        predictions = []
        for batch in batched(images, self._fixed_batch_size, strict=False):
            letterboxes = [self._fit_letterbox(image, input_size) for image in batch]
            pixels = np.stack(list(map(_draw_letterbox, batch, letterboxes, strict=True)))
            outputs = self._run_model(self._convert_pixels(pixels))
            for (output, prototypes), letterbox in zip(outputs, letterboxes, strict=True):
                candidates = self._layout.decode_output(output, input_size)
                boxes = (candidates.boxes - (letterbox.left, letterbox.top) * 2) / letterbox.scale
                predictions.append(Prediction(candidates._replace(boxes=boxes), prototypes, letterbox))
        return predictions

    def _fit_letterbox(self, image: Array, input_size: Size) -> Letterbox:
        height, width = image.shape[:2]
        scale = min(self._input_size[0] / width, self._input_size[1] / height)
        if self._is_yolox:
            return Letterbox(input_size, scale, left=0, top=0)
        left = (input_size[0] - max(1, round(width * scale))) // 2
        top = (input_size[1] - max(1, round(height * scale))) // 2
        return Letterbox(input_size, scale, left, top)

    def _convert_pixels(self, pixels: Array) -> Array:
        """Convert (n, height, width, 3) uint8 RGB to the network's (n, 3, height, width) input."""
        if self._normalizes:
            return normalize_images(pixels)
        channels = pixels.transpose(0, 3, 1, 2)
        return channels[:, ::-1] if self._is_yolox else np.ascontiguousarray(channels) / np.float32(255)


def _draw_letterbox(image: Array, letterbox: Letterbox) -> Array:
    input_size, scale, left, top = letterbox
    width, height = (max(1, round(side * scale)) for side in image.shape[1::-1])
    pixels = np.full((*input_size[::-1], 3), _LETTERBOX_GREY, np.uint8)
    pixels[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    return pixels
