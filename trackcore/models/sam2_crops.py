"""SAM 2 on a square crop around each box, as one network call: an ONNX session on a CPU, a CUDA graph on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box
from trackcore.masks.mask import Mask
from trackcore.masks.segmentation import Point
from trackcore.models.cuda_graphs import GraphedFunction, convert_to_float16, pad_batch
from trackcore.models.dynamic_batching import DynamicBatcher
from trackcore.models.runtimes import Device, create_onnx_session, describe_session_device
from trackcore.models.sam import CROP_INPUT_SIDE, SquareCrop, load_sam2_network

# From (crops, side, side, 3) uint8 pixels, (crops, prompts, n, 2) float32 points and (crops, prompts, n) int64 labels,
# to (crops, prompts, 3, side / 4, side / 4) mask logits and (crops, prompts, 3) scores.
type Sam2Network = Callable[[Array, Array, Array], list[Array]]

INPUT_NAMES = ("crops", "points", "labels")
BOX_LABELS = (2, 3)  # SAM's labels of a box's top-left and bottom-right corners
_POINT_LABELS = (1,)  # foreground
_CUDA_PROMPT_COUNT = 9  # a lost track and its neighbours, or a point grid
_CUDA_CROP_COUNT = 8


def predict_masks(network: Any, pixel_values: Any, points: Any, labels: Any) -> tuple[Any, Any]:
    """Run a transformers.Sam2Model on normalized crops. See Sam2Network for the shapes."""
    outputs = network(pixel_values=pixel_values, input_points=points, input_labels=labels, multimask_output=True)
    return outputs.pred_masks.float(), outputs.iou_scores.float()


@dataclass(eq=False)
class _PromptableCrop:
    """The network runs when prompts arrive, since most crops get one set of them."""

    run_network: Sam2Network
    image: Array
    crop: SquareCrop

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        return self._segment_prompts(self.crop.transform_prompts(boxes), BOX_LABELS)

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        return self._segment_prompts(self.crop.transform_prompts(points), _POINT_LABELS)

    def _segment_prompts(self, prompts: Array, labels: tuple[int, ...]) -> list[list[Mask]]:
        pixels = self.crop.extract_input(self.image)[None]
        logits, scores = self.run_network(pixels, *format_prompts(prompts[None], labels))
        return self.crop.decode_candidates(logits[0], scores[0], self.image)


def format_prompts(prompts: Array, labels: tuple[int, ...]) -> tuple[Array, Array]:
    """Convert (crops, prompts, 2 * len(labels)) coordinates to the network's points and labels."""
    points = prompts.reshape(*prompts.shape[:2], len(labels), 2)
    return points, np.full(points.shape[:3], labels, np.int64)


class OnnxSam2:
    def __init__(self, path: Path) -> None:
        """`path` is the result of `onnx_cache.get_sam2_export`."""
        self._session = create_onnx_session(path)
        self.device_description = describe_session_device(self._session)

    def encode_image(self, image: Array, box: Box) -> _PromptableCrop:
        return _PromptableCrop(self._run_network, image, SquareCrop.from_box(box, CROP_INPUT_SIDE))

    def _run_network(self, *inputs: Array) -> list[Array]:
        return list(self._session.run(None, dict(zip(INPUT_NAMES, inputs, strict=True))))


class CudaSam2:
    def __init__(self, directory: Path, model: str) -> None:
        """`model` names the weights in `directory` in a ModelError."""
        device = Device()
        self.device_description = device.description
        network = convert_to_float16(device, load_sam2_network(directory, model))
        normalize_pixels = device.create_normalizer()
        self._run_graph = GraphedFunction(
            device, lambda crops, points, labels: predict_masks(network, normalize_pixels(crops), points, labels)
        )
        self._run_batched = DynamicBatcher(self._run_on_padded_crops, _CUDA_CROP_COUNT)

    def encode_image(self, image: Array, box: Box) -> _PromptableCrop:
        return _PromptableCrop(self._run_on_one_crop, image, SquareCrop.from_box(box, CROP_INPUT_SIDE))

    def _run_on_one_crop(self, pixels: Array, points: Array, labels: Array) -> list[Array]:
        prompt_count = points.shape[1]
        padded_count = -(-prompt_count // _CUDA_PROMPT_COUNT) * _CUDA_PROMPT_COUNT
        prompts = [pad_batch(array[0], padded_count)[None] for array in (points, labels)]
        return [array[:, :prompt_count] for array in self._run_graph(pixels, *prompts)]

    def _run_on_padded_crops(self, *inputs: Array) -> list[Array]:
        return self._run_graph(*(pad_batch(array, _CUDA_CROP_COUNT) for array in inputs))

    def segment_each_box(self, image: Array, boxes: list[Box]) -> list[Mask]:
        """See BatchSegmenter."""
        masks = []
        for batch in batched(boxes, _CUDA_CROP_COUNT, strict=False):
            crops = [SquareCrop.from_box(box, CROP_INPUT_SIDE) for box in batch]
            pixels = np.stack([crop.extract_input(image) for crop in crops])
            prompts = np.stack([crop.transform_prompts([box]) for crop, box in zip(crops, batch, strict=True)])
            logits, scores = self._run_batched(pixels, *format_prompts(prompts, BOX_LABELS))
            for index, crop in enumerate(crops):
                best_index = scores[index, 0].argmax()
                masks.append(crop.decode_mask(logits[index, 0, best_index], float(scores[index, 0, best_index]), image))
        return masks
