"""Detection models of the transformers library: DETR and its descendants."""

from typing import override

import cv2
import numpy as np
from PIL import Image

from trackcore.arrays import Array
from trackcore.kernels.geometry import cxcywh_to_xyxy_batch
from trackcore.models.cuda_detr import CudaDetr
from trackcore.models.detector import MAX_BILINEAR_RATIO, OVERLAPPED_CALL_COUNT, Detector, Size
from trackcore.models.edge_bias import BIASED_MODEL, correct_edge_bias
from trackcore.models.hub import download_model, load_pretrained
from trackcore.models.onnx_cache import DETECTOR_INPUT_NAME, DetectorExport, get_detector_export
from trackcore.models.processor_detector import ProcessorDetector
from trackcore.models.runtimes import (
    Device,
    create_onnx_session,
    describe_session_device,
    has_cuda,
    normalize_images,
    uses_cuda_graphs,
)
from trackcore.models.transformers_config import PREPROCESSOR_FILE, DetectorConfig

_DEFAULT_SHORT_SIDE = 544
_INT8_MODEL_TYPES = ("detr",)  # Their accuracy survives quantization.
_STRIDE = 32
_MAX_ASPECT_RATIO = 3  # The input's long side is at most this many times `input_short_side`.
_CUDA_BATCH_SIZE = 16


class TransformersDetector(Detector):
    def __init__(
        self, model: str, input_short_side: int, score_threshold: float | None = None, runtime: str = "auto"
    ) -> None:
        """`input_short_side` is ignored if the model has a fixed input size. `runtime` is a value of --runtime."""
        directory = download_model(model, required_files=[PREPROCESSOR_FILE])
        config = DetectorConfig(directory, model)
        self._config = config
        self._has_edge_bias = model == BIASED_MODEL
        self._input_short_side = input_short_side
        self._fixed_size = config.fixed_size
        self._normalization = config.normalization
        has_graphs = config.model_type == "detr" and uses_cuda_graphs(runtime)
        if runtime == "auto":
            runtime = "int8" if config.model_type in _INT8_MODEL_TYPES and not has_cuda() else "torch"
        self._session = None
        self._cuda_detr = None
        max_batch_size = 1
        if runtime == "torch":
            self._device = Device()
            self.device_description = self._device.description
            network = load_pretrained("AutoModelForObjectDetection", directory, model)
            if self._device.name == "cuda":
                max_batch_size = _CUDA_BATCH_SIZE
            if has_graphs:
                self._cuda_detr = CudaDetr(self._device, network, self._normalization)
            else:
                self._model = self._device.move_to_device(network)
        else:
            export = DetectorExport(self._fixed_size, self._normalization, int8=runtime == "int8")
            self._session = create_onnx_session(get_detector_export(directory, model, export))
            self.device_description = describe_session_device(self._session)
        if self._session is not None or self._cuda_detr is not None:
            self.max_concurrency = OVERLAPPED_CALL_COUNT
        super().__init__(config.class_names, score_threshold or config.default_score_threshold, max_batch_size)

    @property
    @override
    def has_variable_input_size(self) -> bool:
        return self._fixed_size is None

    @override
    def get_input_size(self, width: int, height: int, short_side: int | None = None) -> Size:
        if self._fixed_size:
            return self._fixed_size
        short_side = short_side or self._input_short_side
        scale = min(short_side / min(width, height), _MAX_ASPECT_RATIO * short_side / max(width, height))
        cells_per_pixel = scale / _STRIDE
        return max(2, round(width * cells_per_pixel)) * _STRIDE, max(2, round(height * cells_per_pixel)) * _STRIDE

    @override
    def predict_candidates(self, images: list[Array], input_size: Size) -> list[tuple[Array, Array]]:
        if self._cuda_detr is not None:
            scores, relative_boxes = self._cuda_detr.predict_batch(images, input_size, self.batch_size)
        else:
            pixels = np.stack([self._resize_image(image, input_size) for image in images])
            logits, relative_boxes = self._run_model(pixels)
            scores = self._config.compute_scores(logits)
        boxes = cxcywh_to_xyxy_batch(relative_boxes.reshape(-1, 4))
        if self._has_edge_bias:
            boxes = correct_edge_bias(boxes, input_size)
        image_sizes = np.array([[image.shape[1::-1] * 2] for image in images])
        return list(zip(boxes.reshape(relative_boxes.shape) * image_sizes, scores, strict=True))

    def _resize_image(self, image: Array, size: Size) -> Array:
        if self._fixed_size:  # with the processor's own filter
            return np.asarray(Image.fromarray(image).resize(size, self._config.resample))
        interpolation = cv2.INTER_AREA if image.shape[1] > MAX_BILINEAR_RATIO * size[0] else cv2.INTER_LINEAR
        return cv2.resize(image, size, interpolation=interpolation)

    def _run_model(self, images: Array) -> list[Array]:
        """Return the logits, and the cxcywh boxes in fractions of the image."""
        if self._session is not None:
            return list(self._session.run(None, {DETECTOR_INPUT_NAME: normalize_images(images, *self._normalization)}))
        outputs = self._device.run(self._model, pixel_values=self._device.upload_images(images, *self._normalization))
        return [tensor.float().cpu().numpy() for tensor in (outputs.logits, outputs.pred_boxes)]


def load_transformers_detector(
    model: str, input_short_side: int | None, score_threshold: float | None, runtime: str
) -> Detector:
    """Load a hub ID or a directory. See `registry.load_detector`."""
    directory = download_model(model, required_files=[PREPROCESSOR_FILE])
    config = DetectorConfig(directory, model)
    if config.needs_processor(has_requested_size=input_short_side is not None):
        return ProcessorDetector(directory, model, config, score_threshold)
    return TransformersDetector(model, input_short_side or _DEFAULT_SHORT_SIDE, score_threshold, runtime)
