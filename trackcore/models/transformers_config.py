"""What a transformers detector's configuration files say about its inputs and outputs."""

import json
from pathlib import Path

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.detector import Size
from trackcore.models.hub import CONFIG_FILE
from trackcore.models.runtimes import IMAGENET_MEAN, IMAGENET_STD, Normalization

PREPROCESSOR_FILE = "preprocessor_config.json"
_SOFTMAX_MODEL_TYPES = ("detr", "table-transformer", "yolos")  # Their scores are far higher than sigmoid scores.
_MULTI_SCALE_EDGES = (800, 1333)  # of DETR's recipe, which trains at many sizes


class DetectorConfig:
    """The content of config.json and preprocessor_config.json.

    Attributes:
        fixed_size: The size to which the processor stretches every image, if it does.
        normalization: For pixels from 0 to 1, with the processor's own rescaling folded in.
    """

    def __init__(self, directory: Path, model: str) -> None:
        """Raises ModelError if the files in `directory` are not a detector's. `model` names it."""
        try:
            config = json.loads((directory / CONFIG_FILE).read_text())
            self._preprocessor = json.loads((directory / PREPROCESSOR_FILE).read_text())
            self.class_names = {int(class_id): str(name) for class_id, name in config["id2label"].items()}
        except (OSError, ValueError, KeyError) as error:
            raise ModelError(f"{model} is not an object detection model of the transformers library") from error
        self.model_type = config.get("model_type")
        self.default_score_threshold = 0.95 if self.model_type in _SOFTMAX_MODEL_TYPES else 0.5
        self.resample: int = self._preprocessor.get("resample", 2)  # Pillow's number; 2 is bilinear
        size = self._preprocessor.get("size") or {}
        if isinstance(size, int):
            size = {"shortest_edge": size, "longest_edge": self._preprocessor.get("max_size")}
        elif isinstance(size, list):
            size = dict(zip(("height", "width"), size, strict=False))
        self._size = {key: value for key, value in size.items() if value is not None}
        self.fixed_size: Size | None = (size["width"], size["height"]) if "height" in self._size else None
        self.normalization = self._compute_normalization()

    def _compute_normalization(self) -> Normalization:
        preprocessor = self._preprocessor
        mean, std = preprocessor.get("image_mean", IMAGENET_MEAN), preprocessor.get("image_std", IMAGENET_STD)
        if not preprocessor.get("do_normalize", True):
            mean, std = 0, 1
        gain = 255 * (preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1)
        return (np.broadcast_to(mean, 3) / gain).tolist(), (np.broadcast_to(std, 3) / gain).tolist()

    def needs_processor(self, *, has_requested_size: bool) -> bool:
        """Whether the input is more than the image at `fixed_size`, or at a size that the caller is free to choose."""
        preprocessor = self._preprocessor
        is_padded = preprocessor.get("pad_size") and preprocessor.get("do_pad") is not False
        if is_padded or preprocessor.get("do_resize") is False or "max_height" in self._size:
            return True
        edges = (self._size.get("shortest_edge"), self._size.get("longest_edge"))
        return edges not in (_MULTI_SCALE_EDGES, (None, None)) and not has_requested_size

    def compute_scores(self, logits: Array) -> Array:
        """Convert (..., classes) logits to probabilities."""
        if self.model_type not in _SOFTMAX_MODEL_TYPES:
            return np.exp(-np.logaddexp(0, -logits))  # the sigmoid
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return (odds / odds.sum(axis=-1, keepdims=True))[..., :-1]  # The last class is "no object".
