"""The default re-identification embedding: ImageNet features of horizontal stripes, and a colour histogram.

Early layers describe texture and colour, which tell clothes apart. Later ones describe the class "person".
"""

import tempfile
from pathlib import Path

import numpy as np

from trackcore.arrays import Array
from trackcore.models.cuda_resnet import CudaResnet
from trackcore.models.hub import download_model
from trackcore.models.reid import crop_detections, select_detections
from trackcore.models.resnet_graph import INPUT_NAME, build_resnet_graph
from trackcore.models.runtimes import create_onnx_session, describe_session_device, normalize_images, uses_cuda_graphs
from trackcore.vision.colour_histogram import BIN_COUNT, STRIPE_COUNT, compute_colour_histograms
from trackcore.vision.embeddings import EMBEDDING_NORM, STRIPE_FEATURES
from trackcore.vision.visibility import compute_visibility

WEIGHTS_MODEL = "timm/resnet18.a1_in1k"

_INPUT_SIZE = (64, 128)  # width, height
_BATCH_SIZE = 16
_STRIPE_COUNTS = (6, 3)  # For layer1 and layer2.
_LENGTH = 64 * _STRIPE_COUNTS[0] + 128 * _STRIPE_COUNTS[1] + STRIPE_COUNT * BIN_COUNT
_COLOUR_NORM = 0.25  # Each layer's part has the norm 1.

# The centres of the feature maps' cells, as ratios of the box.
_CELL_X = (np.arange(8, dtype=np.float32) + 0.5) / 8
_CELL_Y = (np.arange(16, dtype=np.float32) + 0.5) / 16
_BODY_STD = 0.22  # Of the Gaussian weight across the box, in box widths. The sides are mostly background.
_STRIPE_STD = 0.3  # In stripe heights. Soft stripes tolerate a box that is a little too high or low.
_COLUMN_WEIGHTS = np.exp(-np.square((_CELL_X - 0.5) / _BODY_STD) / 2)


class _OnnxResnet:
    def __init__(self, weights_path: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "resnet18.onnx"
            path.write_bytes(build_resnet_graph(weights_path))
            self._session = create_onnx_session(path)
        self.device_description = describe_session_device(self._session)

    def compute_feature_maps(self, crops: Array) -> list[Array]:
        return list(self._session.run(None, {INPUT_NAME: normalize_images(crops)}))


class StripeFeatureExtractor:
    name = STRIPE_FEATURES

    def __init__(self, model: str = WEIGHTS_MODEL, runtime: str = "auto") -> None:
        """Load a timm ResNet-18 from a hub ID or a directory. Raises ModelError if that fails."""
        weights_path = download_model(model) / "model.safetensors"
        network = CudaResnet(weights_path, _BATCH_SIZE) if uses_cuda_graphs(runtime) else _OnnxResnet(weights_path)
        self._compute_feature_maps = network.compute_feature_maps
        self.device_description = network.device_description

    def extract_embeddings(self, image: Array, detections: Array, instance_map: Array) -> Array:
        """See DetectionEmbedder. An embedding's norm, up to EMBEDDING_NORM, says how much of the person is visible."""
        embeddings = np.zeros((len(detections), _LENGTH), np.int8)
        histograms = compute_colour_histograms(image, detections, instance_map).astype(np.float32)
        selected_rows = select_detections(detections, image)
        for start in range(0, len(selected_rows), _BATCH_SIZE):
            rows = selected_rows[start : start + _BATCH_SIZE]
            feature_maps = self._compute_feature_maps(crop_detections(image, detections[rows], _INPUT_SIZE))
            visibility = compute_visibility(image, detections, rows, instance_map, (len(_CELL_Y), len(_CELL_X)))
            cell_weights = visibility * _COLUMN_WEIGHTS
            parts = [
                _pool_stripes(feature_map, cell_weights, stripe_count)
                for feature_map, stripe_count in zip(feature_maps, _STRIPE_COUNTS, strict=True)
            ]
            vectors = _normalize_rows(np.hstack([*parts, _COLOUR_NORM * _normalize_rows(histograms[rows])]))
            visible_ratios = cell_weights.mean(axis=(1, 2)) / _COLUMN_WEIGHTS.mean()
            embeddings[rows] = np.rint(vectors * EMBEDDING_NORM * visible_ratios[:, None]).clip(0, 127)
        return embeddings


def _normalize_rows(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def _pool_stripes(feature_maps: Array, cell_weights: Array, stripe_count: int) -> Array:
    """Pool (n, channels, 16, 8) features with (n, 16, 8) weights into (n, channels * stripe_count) unit vectors."""
    centres = np.arange(stripe_count, dtype=np.float32) + 0.5
    stripe_weights = np.exp(-np.square((_CELL_Y[:, None] * stripe_count - centres) / _STRIPE_STD) / 2)
    sums = np.einsum("ncyx,nyx->ncy", feature_maps, cell_weights) @ stripe_weights
    means = sums / (cell_weights.sum(axis=2) @ stripe_weights)[:, None]
    return _normalize_rows(np.sqrt(means).reshape(len(means), -1))
