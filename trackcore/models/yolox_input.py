"""Telling YOLOX's two input conventions apart, which its exports do not record.

YOLOX takes BGR from 0 to 255. ByteTrack's one-class fork takes RGB with ImageNet's normalization.
"""

from collections.abc import Mapping

import numpy as np

from trackcore.errors import ModelError
from trackcore.models.detector import Size
from trackcore.models.hub import import_optional

_NORMALIZATION_KEY = "normalization"
_BYTETRACK_INPUT_SIZES = ((1088, 608), (1440, 800), (1600, 896))
# Batch norm gives the first layer's output a spread of about 1. So its gain is about 1 if it was trained on normalized
# input, and about 60 times less on values from 0 to 255.
_MIN_NORMALIZED_GAIN = 0.25


def needs_normalized_input(path: str, metadata: Mapping[str, str], class_count: int, input_size: Size) -> bool:
    """The metadata decides if it can; else a one-class model's first convolution, or else its input size."""
    if (normalization := metadata.get(_NORMALIZATION_KEY)) is not None:
        if normalization not in ("imagenet", "none"):
            raise ModelError(f"{path}: the metadata {_NORMALIZATION_KEY} is {normalization!r}, not imagenet or none")
        return normalization == "imagenet"
    if class_count > 1:
        return False
    gain = compute_stem_gain(path)
    return input_size in _BYTETRACK_INPUT_SIZES if gain is None else gain > _MIN_NORMALIZED_GAIN


def compute_stem_gain(path: str) -> float | None:
    """Return the median norm of the first convolution's filters, with its batch norm; None if it is unknown."""
    onnx = import_optional("onnx")
    graph = onnx.load(path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    first_layer = next((node for node in graph.node if node.op_type == "Conv"), None)
    if first_layer is None or first_layer.input[1] not in tensors:
        return None
    weights = onnx.numpy_helper.to_array(tensors[first_layer.input[1]]).astype(float)
    gains = np.linalg.norm(weights.reshape(len(weights), -1), axis=1)
    for node in graph.node:
        if node.op_type == "BatchNormalization" and node.input[0] == first_layer.output[0]:
            if not {node.input[1], node.input[4]} <= tensors.keys():
                return None
            scale, variance = (onnx.numpy_helper.to_array(tensors[node.input[index]]) for index in (1, 4))
            gains *= np.abs(scale) / np.sqrt(variance.astype(float) + 1e-5)
    return float(np.median(gains))
