"""Selecting the implementation of a hub SAM model, and postponing its load."""

import json
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.kernels.geometry import Box
from trackcore.masks.segmentation import EncodedImage, PromptableSegmenter
from trackcore.models.hub import CONFIG_FILE, check_weights, download_model, summarize_error
from trackcore.models.onnx_cache import get_sam2_export
from trackcore.models.runtimes import has_cuda, uses_cuda_graphs
from trackcore.models.sam import HubSam
from trackcore.models.sam2_crops import CudaSam2, OnnxSam2


class LazySegmenter:
    """Calls `load_segmenter` for the first image."""

    def __init__(self, load_segmenter: Callable[[], PromptableSegmenter]) -> None:
        self._load_segmenter = load_segmenter
        self._segmenter: PromptableSegmenter | None = None
        self._lock = threading.Lock()

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        with self._lock:
            if self._segmenter is None:
                self._segmenter = self._load_segmenter()
        return self._segmenter.encode_image(image, box)


def load_hub_segmenter(model: str, runtime: str, *, is_lazy: bool) -> PromptableSegmenter:
    """Load SAM or SAM 2 from a hub ID or a directory.

    Args:
        model: The hub ID or the directory.
        runtime: A value of --runtime. Without a GPU, SAM 2 runs in ONNX Runtime unless this is "torch".
        is_lazy: Download, check and export the model now, but load it for the first image. CUDA graphs ignore it.

    Raises:
        ModelError: The model cannot be loaded, or is not SAM.
    """
    directory = download_model(model)
    model_type = _read_model_type(directory, model)
    check_weights(directory, model)
    load_segmenter: Callable[[], PromptableSegmenter]
    if model_type != "sam" and uses_cuda_graphs(runtime):
        return CudaSam2(directory, model)
    if model_type != "sam" and runtime != "torch" and not has_cuda():
        load_segmenter = partial(OnnxSam2, get_sam2_export(directory, model))
    else:
        load_segmenter = partial(HubSam, directory, model, is_sam2=model_type != "sam")
    return LazySegmenter(load_segmenter) if is_lazy else load_segmenter()


def _read_model_type(directory: Path, model: str) -> str:
    try:
        model_type = json.loads((directory / CONFIG_FILE).read_bytes()).get("model_type", "")
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"cannot read {CONFIG_FILE} of the model {model}: {summarize_error(error)}") from error
    if model_type not in ("sam", "sam2", "sam2_video"):
        raise ModelError(f"{model} is not a SAM or SAM 2 model: its model_type is {model_type!r}")
    return str(model_type)
