"""The user's own appearance model: a hub or timm backbone, or an ONNX file such as OSNet's or CLIP-ReID's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.hub import CONFIG_FILE, download_model, load_pretrained, summarize_error
from trackcore.models.runtimes import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Device,
    create_onnx_session,
    describe_session_device,
    get_image_input,
    normalize_images,
)
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH, MIN_EMBEDDING_SCORE, quantize_embeddings
from trackcore.vision.images import crop_image, pad_and_clip_box

_HUB_INPUT_SIZE = (112, 224)  # width, height; a multiple of the usual patch sizes
_ONNX_INPUT_SIZE = (128, 256)
_DEFAULT_BATCH_SIZE = 32


def select_detections(detections: Array, image: Array) -> Array:
    """Return the indices of the detections that are worth a model's time: confident, and partly inside `image`."""
    height, width = image.shape[:2]
    boxes = detections[:, :4].clip(0, [width, height, width, height])
    is_valid = np.isfinite(detections[:, :4]).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return np.flatnonzero(is_valid & (detections[:, 4] >= MIN_EMBEDDING_SCORE))


def crop_detections(image: Array, detections: Array, size: tuple[int, int]) -> Array:
    """Return (n, height, width, 3) crops of `size`, a (width, height)."""
    crops = []
    for detection in detections:
        crop = crop_image(image, pad_and_clip_box(detection, 0, 0, image))
        # Bilinear interpolation aliases when it shrinks by more than half, and area averaging is fast only for halving.
        while len(crop) > 2 * size[1] and crop.shape[1] > 1:
            height, width = (side // 2 for side in crop.shape[:2])
            crop = cv2.resize(crop[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        crops.append(cv2.resize(crop, size))
    return np.stack(crops)


class _CropEmbedder(ABC):
    """Embeds each detection's crop with a model."""

    def __init__(self, name: str, input_size: tuple[int, int], batch_size: int) -> None:
        """Runs the model once, so a subclass calls this last."""
        self.name = name
        self._input_size = input_size
        self._batch_size = batch_size
        try:
            self._length = self._embed_crops(np.zeros((1, *input_size[::-1], 3), np.uint8)).size
        except Exception as error:
            raise ModelError(f"{name} does not turn images into vectors: {summarize_error(error)}") from error
        if self._length > MAX_EMBEDDING_LENGTH:
            raise ModelError(f"{name} gives vectors of {self._length} values; the limit is {MAX_EMBEDDING_LENGTH}")

    @abstractmethod
    def _embed_crops(self, crops: Array) -> Array:
        """Convert (n, height, width, 3) uint8 RGB to (n, ...) floats."""

    def extract_embeddings(self, image: Array, detections: Array, instance_map: Array) -> Array:
        selected_rows = select_detections(detections, image)
        vectors = np.zeros((len(detections), self._length), np.float32)
        for start in range(0, len(selected_rows), self._batch_size):
            rows = selected_rows[start : start + self._batch_size]
            crops = crop_detections(image, detections[rows], self._input_size)
            vectors[rows] = self._embed_crops(crops).reshape(len(rows), -1)
        return quantize_embeddings(vectors)


class OnnxEmbedder(_CropEmbedder):
    """A model from (n, 3, height, width) RGB with ImageNet's normalisation to vectors."""

    def __init__(self, path: str) -> None:
        self._session = create_onnx_session(Path(path))
        self.device_description = describe_session_device(self._session)
        self._input_name, input_size, self._dtype = get_image_input(self._session, path, _ONNX_INPUT_SIZE)
        batch_dimension = self._session.get_inputs()[0].shape[0]
        self._has_fixed_batch = isinstance(batch_dimension, int)
        super().__init__(Path(path).name, input_size, batch_dimension if self._has_fixed_batch else _DEFAULT_BATCH_SIZE)

    def _embed_crops(self, crops: Array) -> Array:
        batch = np.resize(crops, (self._batch_size, *crops.shape[1:])) if self._has_fixed_batch else crops
        outputs = self._session.run(None, {self._input_name: normalize_images(batch).astype(self._dtype)})
        return np.asarray(outputs[0][: len(crops)])


class HubEmbedder(_CropEmbedder):
    """The pooled output of a transformers or timm backbone, or its class token if the pooler has no weights."""

    def __init__(self, model: str) -> None:
        directory = download_model(model)
        network, loading_info = load_pretrained("AutoModel", directory, model, output_loading_info=True)
        # transformers initialises a missing weight at random, differently in each process.
        missing_names = sorted(loading_info["missing_keys"])
        if unusable_names := [name for name in missing_names if not name.startswith("pooler.")]:
            raise ModelError(f"{model} lacks {len(unusable_names)} of its weights, such as {unusable_names[0]}")
        self._uses_class_token = bool(missing_names)
        self._mean, self._std, input_size = _read_preprocessing(directory, model)
        if network.config.model_type == "vit":
            input_size = (network.config.image_size, network.config.image_size)
        self._device = Device()
        self.device_description = self._device.description
        self._network = self._device.move_to_device(network)
        super().__init__(Path(model).name if Path(model).is_dir() else model, input_size, _DEFAULT_BATCH_SIZE)

    def _embed_crops(self, crops: Array) -> Array:
        output = self._device.run(self._network, pixel_values=self._device.upload_images(crops, self._mean, self._std))
        vectors = output.last_hidden_state[:, 0] if self._uses_class_token else output.pooler_output
        return np.asarray(vectors.float().cpu())


def _read_preprocessing(directory: Path, model: str) -> tuple[Sequence[float], Sequence[float], tuple[int, int]]:
    """Return a model's channel means, standard deviations and input size, from timm's or transformers' files."""
    preprocessor_path = directory / "preprocessor_config.json"
    try:
        timm_config = json.loads((directory / CONFIG_FILE).read_bytes()).get("pretrained_cfg") or {}
        preprocessor = json.loads(preprocessor_path.read_bytes()) if preprocessor_path.is_file() else {}
        mean = timm_config.get("mean") or preprocessor.get("image_mean", IMAGENET_MEAN)
        std = timm_config.get("std") or preprocessor.get("image_std", IMAGENET_STD)
        if not preprocessor.get("do_normalize", True):
            mean = 0.0
            std = 1.0
        input_size = _HUB_INPUT_SIZE
        if timm_config.get("fixed_input_size"):
            _, height, width = timm_config["input_size"]
            input_size = (width, height)
        return np.full(3, mean, float).tolist(), np.full(3, std, float).tolist(), input_size
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"cannot read the preprocessing of {model}: {summarize_error(error)}") from error
