"""A transformers detector that was trained on inputs of its own size or padding, and gets them from its processor."""

import inspect
from pathlib import Path
from typing import Any, override

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.kernels.geometry import cxcywh_to_xyxy_batch
from trackcore.models.detector import Detector, Size
from trackcore.models.hub import load_pretrained, summarize_error
from trackcore.models.runtimes import Device
from trackcore.models.transformers_config import DetectorConfig

_CUDA_BATCH_SIZE = 16


class ProcessorDetector(Detector):
    """It runs in torch, since the ONNX export has no input for the padding's mask."""

    def __init__(self, directory: Path, model: str, config: DetectorConfig, score_threshold: float | None) -> None:
        """`model` names the weights in `directory` in a ModelError."""
        self._model_name = model
        self._config = config
        self._device = Device()
        self.device_description = self._device.description
        self._processor = load_pretrained("AutoImageProcessor", directory, model)
        self._network = self._device.move_to_device(load_pretrained("AutoModelForObjectDetection", directory, model))
        self._input_names = set(inspect.signature(self._network.forward).parameters)
        self._resized_sizes: dict[Size, Size] = {}  # by image size
        max_batch_size = _CUDA_BATCH_SIZE if self._device.name == "cuda" else 1
        super().__init__(config.class_names, score_threshold or config.default_score_threshold, max_batch_size)

    @override
    def predict_candidates(self, images: list[Array], input_size: Size) -> list[tuple[Array, Array]]:
        """The images of a batch all have the size `input_size`."""
        inputs = self._run_processor(images)
        if input_size not in self._resized_sizes:
            self._resized_sizes[input_size] = _get_size(self._run_processor(images[:1], do_pad=False))
        outputs = self._device.run(self._run_network, inputs)
        logits, relative_boxes = (tensor.float().cpu().numpy() for tensor in (outputs.logits, outputs.pred_boxes))
        # The processor makes the training boxes relative to the padded input, so the predicted ones are too.
        scale = np.divide(_get_size(inputs), self._resized_sizes[input_size]) * input_size
        return [
            (cxcywh_to_xyxy_batch(boxes) * np.tile(scale, 2), scores)
            for boxes, scores in zip(relative_boxes, self._config.compute_scores(logits), strict=True)
        ]

    def _run_processor(self, images: list[Array], **options: bool) -> Any:
        writable_images = [np.require(image, requirements=["C", "W"]) for image in images]
        try:
            return self._processor(writable_images, return_tensors="pt", input_data_format="channels_last", **options)
        except ValueError as error:
            raise ModelError(f"the processor of {self._model_name} failed: {summarize_error(error)}") from error

    def _run_network(self, inputs: Any) -> Any:
        return self._network(**{name: inputs[name].to(self._device.name) for name in self._input_names & set(inputs)})


def _get_size(inputs: Any) -> Size:
    height, width = inputs["pixel_values"].shape[-2:]
    return width, height
