"""Resolves a model's name, or a caller's own object, to a backend. Heavy imports wait until one is selected."""

import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from trackcore.errors import InvalidInputError, ModelError
from trackcore.models.hub import MissingExtraError
from trackcore.vision.colour_histogram import ColourHistogramExtractor
from trackcore.vision.embeddings import AUTO, COLOUR, STRIPE_FEATURES, DetectionEmbedder

if TYPE_CHECKING:
    from trackcore.masks.propagation import MaskPropagator
    from trackcore.masks.segmentation import PromptableSegmenter
    from trackcore.models.custom import EmbeddingExtractor, Segmenter
    from trackcore.models.detector import Detector

log = logging.getLogger("trackbus")

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
RESCUES = ("flow", "sam2", "off")


def get_rescue_mode(tracker: str) -> str:
    """Return the default mask propagator of the tracker with this name."""
    return "flow" if tracker == "bytetrackmask" else "off"


def load_detector(name: str, input_short_side: int | None, score_threshold: float | None, runtime: str) -> Detector:
    """Load a hub ID, a model directory or a YOLO .onnx file. Raises ModelError if that fails.

    `input_short_side` applies to a hub model that is not tied to one input size; None lets the model choose.
    """
    if name.lower().endswith(".onnx"):
        from trackcore.models.yolo import YoloDetector

        return YoloDetector(name, score_threshold)
    from trackcore.models.transformers_detector import load_transformers_detector

    return load_transformers_detector(name, input_short_side, score_threshold, runtime)


def load_embedding_extractor(appearance: str | EmbeddingExtractor, runtime: str = "auto") -> DetectionEmbedder | None:
    """Load "colour", "resnet18-stripes", "auto", a hub ID, an .onnx file or the caller's object; "off" gives None.

    Raises:
        InvalidInputError: The object has no `extract_embeddings` method.
        ModelError: The model cannot be loaded.
    """
    if not isinstance(appearance, str):
        from trackcore.models.custom import EmbeddingExtractorAdapter

        return EmbeddingExtractorAdapter(appearance)
    if appearance == "off":
        return None
    if appearance == COLOUR:
        return ColourHistogramExtractor()
    if appearance == AUTO:
        return load_default_reid_extractor(runtime) or ColourHistogramExtractor()
    if appearance == STRIPE_FEATURES:
        from trackcore.models.stripe_features import StripeFeatureExtractor

        return StripeFeatureExtractor(runtime=runtime)
    from trackcore.models.reid import HubEmbedder, OnnxEmbedder

    return OnnxEmbedder(appearance) if appearance.lower().endswith(".onnx") else HubEmbedder(appearance)


def load_default_reid_extractor(runtime: str = "auto") -> DetectionEmbedder | None:
    """Load "resnet18-stripes". Return None without the [models] extra, or if its weights cannot be loaded."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    try:
        return load_embedding_extractor(STRIPE_FEATURES, runtime)
    except ModelError as error:
        log.warning("global IDs use colour histograms, which match fewer people: %s", error)
        return None


def choose_default_segmenter(detector: str | None) -> str:
    """Return `detector` if it is an .onnx file here that outputs masks, and else DEFAULT_SEGMENTER."""
    if detector is None or not (detector.lower().endswith(".onnx") and os.path.isfile(detector)):
        return DEFAULT_SEGMENTER
    from trackcore.models.yolo import YoloDetector

    return detector if YoloDetector(detector).has_masks else DEFAULT_SEGMENTER


def load_segmenter(
    segmenter: str | Segmenter, runtime: str = "torch", *, is_lazy: bool = False
) -> PromptableSegmenter | None:
    """Load "grabcut", a hub ID, a .pth file, a YOLO .onnx file or the caller's own object; "off" gives None.

    See `segmenter_loading.load_hub_segmenter` for `runtime` and `is_lazy`.

    Raises:
        InvalidInputError: The object has no `segment_boxes` method.
        ModelError: The model cannot be loaded.
    """
    if not isinstance(segmenter, str):
        from trackcore.models.custom import SegmenterAdapter

        return SegmenterAdapter(segmenter)
    if segmenter == "off":
        return None
    if segmenter == "grabcut":
        from trackcore.masks.segmentation import GrabCutSegmenter

        return GrabCutSegmenter()
    if segmenter.lower().endswith(".onnx"):
        from trackcore.models.yolo_masks import YoloSegmenter

        return YoloSegmenter(segmenter)
    if segmenter.lower().endswith(".pth"):
        from trackcore.models.sam import CheckpointSam

        return CheckpointSam(segmenter)
    from trackcore.models.segmenter_loading import load_hub_segmenter

    try:
        return load_hub_segmenter(segmenter, runtime, is_lazy=is_lazy)
    except MissingExtraError as error:
        raise MissingExtraError(
            f"cannot load the segmenter {segmenter}: {error}, or set segmenter to 'grabcut', which needs no model"
        ) from error


def load_mask_propagator(
    rescue: str | MaskPropagator, segmenter: str | Segmenter = DEFAULT_SEGMENTER
) -> MaskPropagator | None:
    """Load "flow", "sam2" or the caller's own object; "off" gives None.

    "sam2" uses the weights of `segmenter` if that names a SAM 2 model, and the default segmenter's otherwise.

    Raises:
        InvalidInputError: The name is unknown, or the object has no `propagate_mask` method.
        ModelError: The model cannot be loaded.
    """
    if not isinstance(rescue, str):
        from trackcore.models.custom import MaskPropagatorAdapter

        return MaskPropagatorAdapter(rescue)
    if rescue not in RESCUES:
        raise InvalidInputError(f"there is no rescue {rescue!r}; choose from {', '.join(RESCUES)}")
    if rescue == "off":
        return None
    if rescue == "flow":
        from trackcore.masks.propagation import FlowPropagator

        return FlowPropagator()
    from trackcore.models.sam_video import SamVideoPropagator

    return SamVideoPropagator(segmenter if isinstance(segmenter, str) and "sam2" in segmenter else DEFAULT_SEGMENTER)
