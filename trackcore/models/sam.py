"""SAM and SAM 2.1 as segmenters."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.kernels.geometry import Box
from trackcore.masks.encoding_cache import EncodingCache
from trackcore.masks.mask import Mask
from trackcore.masks.segmentation import EncodedImage, Point
from trackcore.models.hub import import_optional, load_pretrained, summarize_error
from trackcore.models.runtimes import IMAGENET_MEAN, Device
from trackcore.vision.images import Region, pad_and_clip_box

CROP_INPUT_SIDE = 256  # pixels; at 128 the masks are poor
_FULL_INPUT_SIDE = 1024
_VARIANT_BY_EMBEDDING_WIDTH = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}
_CROP_CONTEXT_RATIO = 1.3  # a crop's side over the box's long side
_PADDING_GREY = 114
_MEAN_COLOUR = tuple(round(255 * mean) for mean in IMAGENET_MEAN)  # It normalizes to SAM's padding of zeros.


class Sam(ABC):
    """Encodes the full image once for all its prompts, or else a small square around each box."""

    def __init__(self, device: Device, *, encodes_full_image: bool, stretches_image: bool = False) -> None:
        """SAM 2 was trained on stretched images, and SAM on padded ones."""
        self._stretches_image = stretches_image
        self.device = device
        self.device_description = device.description
        self._encodes_full_image = encodes_full_image
        self._encoding_cache = EncodingCache()

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        if not self._encodes_full_image:
            return SamEncodedImage(self, image, SquareCrop.from_box(box, CROP_INPUT_SIDE))
        return self._encoding_cache.get_encoding(image, self._encode_full_image)

    def _encode_full_image(self, image: Array) -> EncodedImage:
        return SamEncodedImage(self, image, FullImage.from_image(image, is_stretched=self._stretches_image))

    @abstractmethod
    def run_encoder(self, pixel_values: Any) -> Any:
        """Return the image embedding of a normalized (1, 3, side, side) tensor."""

    @abstractmethod
    def run_decoder(self, image_embedding: Any, *, boxes: Any = None, points: Any = None) -> tuple[Any, Any]:
        """For (n, 4) `boxes` or (n, 2) `points`, return (n, 3, height, width) logits and (n, 3) scores."""


class CheckpointSam(Sam):
    """A .pth checkpoint, through the segment-anything package. It is read as tensors only: no code in it runs."""

    def __init__(self, path: str) -> None:
        super().__init__(Device(), encodes_full_image=True)
        builders = import_optional("segment_anything").sam_model_registry
        try:
            weights = self.device.torch.load(path, map_location="cpu", weights_only=True)
            variant = _VARIANT_BY_EMBEDDING_WIDTH[weights["image_encoder.pos_embed"].shape[-1]]
            model = builders[variant]()
            model.load_state_dict(weights)
        except Exception as error:
            raise ModelError(f"cannot load {path} as a SAM checkpoint: {summarize_error(error)}") from error
        self._model = self.device.move_to_device(model)

    def run_encoder(self, pixel_values: Any) -> Any:
        return self.device.run(self._model.image_encoder, pixel_values)

    def run_decoder(self, image_embedding: Any, *, boxes: Any = None, points: Any = None) -> tuple[Any, Any]:
        labelled_points = None if points is None else (points[:, None], points.new_ones((len(points), 1)))
        sparse, dense = self.device.run(self._model.prompt_encoder, points=labelled_points, boxes=boxes, masks=None)
        positional_encoding = self._model.prompt_encoder.get_dense_pe()
        logits, scores = self.device.run(
            self._model.mask_decoder, image_embedding, positional_encoding, sparse, dense, multimask_output=True
        )
        return logits, scores


class HubSam(Sam):
    """A model of the transformers library, in torch. SAM 2 on a CPU encodes crops, and else the full image."""

    def __init__(self, directory: Path, model: str, *, is_sam2: bool) -> None:
        """`model` names the weights in `directory` in a ModelError."""
        device = Device()
        super().__init__(device, encodes_full_image=not is_sam2 or device.name == "cuda", stretches_image=is_sam2)
        if is_sam2:
            input_side = _FULL_INPUT_SIDE if self._encodes_full_image else CROP_INPUT_SIDE
            network = load_sam2_network(directory, model, input_side)
        else:
            network = load_pretrained("SamModel", directory, model)
        self._model = device.move_to_device(network)

    def run_encoder(self, pixel_values: Any) -> Any:
        return self.device.run(self._model.get_image_embeddings, pixel_values)

    def run_decoder(self, image_embedding: Any, *, boxes: Any = None, points: Any = None) -> tuple[Any, Any]:
        if boxes is not None:
            prompts = {"input_boxes": boxes[None]}
        else:
            prompts = {
                "input_points": points[None, :, None],
                "input_labels": points.new_ones((1, len(points), 1)).int(),
            }
        outputs = self.device.run(self._model, image_embeddings=image_embedding, multimask_output=True, **prompts)
        return outputs.pred_masks[0], outputs.iou_scores[0]


def load_sam2_network(directory: Path, model: str, input_side: int = CROP_INPUT_SIDE) -> Any:
    """Return a transformers.Sam2Model for square inputs of `input_side` pixels."""
    config = load_pretrained("Sam2Config", directory, model)
    set_input_side(config, input_side)
    return load_pretrained("Sam2Model", directory, model, config=config)


def set_input_side(config: Any, side: int) -> None:
    """Adapt a SAM 2 configuration to square inputs of `side` pixels."""
    config.prompt_encoder_config.image_size = side
    config.vision_config.backbone_config.image_size = [side, side]
    config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]


@dataclass(frozen=True)
class SquareCrop:
    """A square of `side` image pixels, which may extend beyond the image, resized to `input_side` for the model."""

    left: int
    top: int
    side: int
    input_side: int

    @staticmethod
    def from_box(box: Box, input_side: int, context_ratio: float = _CROP_CONTEXT_RATIO) -> SquareCrop:
        left, top, right, bottom = box
        side = min(max(round(context_ratio * max(right - left, bottom - top)), 16), 8192)
        return SquareCrop(round((left + right - side) / 2), round((top + bottom - side) / 2), side, input_side)

    @property
    def extent(self) -> Array:
        """The width and height, in image pixels, that the model's input covers."""
        return np.array([self.side, self.side])

    @property
    def region(self) -> Region:
        return self.left, self.top, self.left + self.side, self.top + self.side

    def extract_input(self, image: Array) -> Array:
        """Return the square's pixels at the model's input size, padded with grey outside `image`."""
        left, top, right, bottom = (max(edge, 0) for edge in self.region)
        visible = image[top:bottom, left:right]
        x, y = left - self.left, top - self.top
        square = np.full((self.side, self.side, 3), _PADDING_GREY, np.uint8)
        square[y : y + visible.shape[0], x : x + visible.shape[1]] = visible
        return self.resize_to_input(square)

    def resize_to_input(self, square: Array) -> Array:
        interpolation = cv2.INTER_AREA if self.side > self.input_side else cv2.INTER_LINEAR
        return cv2.resize(square, (self.input_side, self.input_side), interpolation=interpolation)

    def transform_prompts(self, prompts: ArrayLike) -> Array:
        """Convert (n, 2) points or (n, 4) boxes from image pixels to input pixels."""
        points = (np.reshape(prompts, (-1, 2)) - (self.left, self.top)) * (self.input_side / self.extent)
        return np.asarray(points.clip(0, self.input_side).reshape(np.shape(prompts)), np.float32)

    def decode_candidates(self, logits: Array, scores: Array, image: Array) -> list[list[Mask]]:
        """Convert (prompts, 3, height, width) logits and (prompts, 3) scores to each prompt's masks in `image`."""
        return [
            [
                self.decode_mask(mask_logits, score, image)
                for mask_logits, score in zip(prompt_logits, prompt_scores, strict=True)
            ]
            for prompt_logits, prompt_scores in zip(logits, scores.tolist(), strict=True)
        ]

    def decode_mask(self, logits: Array, score: float, image: Array) -> Mask:
        """Convert the square's logits to a mask in `image`. Only the foreground's bounding box is upsampled."""
        x, y, width, height = cv2.boundingRect((logits > 0).view(np.uint8))
        cells_per_pixel = len(logits) / self.extent
        cell_box = np.clip((x - 1, y - 1, x + width + 1, y + height + 1), 0, len(logits))
        image_box = cell_box / np.tile(cells_per_pixel, 2) + (self.left, self.top, self.left, self.top)
        left, top, right, bottom = pad_and_clip_box(image_box, 0, 0, image)
        # The half-pixel terms align the centres of pixels and cells.
        patch_to_square = np.array([[1, 0, left - self.left + 0.5], [0, 1, top - self.top + 0.5]])
        patch_to_cells = patch_to_square * cells_per_pixel[:, None] - (0, 0, 0.5)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch_logits = cv2.warpAffine(
            logits, patch_to_cells, (right - left, bottom - top), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        return Mask.from_array(patch_logits > 0, left, top, score)


@dataclass(frozen=True)
class FullImage(SquareCrop):
    """The whole image as the model's processor presents it: resized to `resized_size`, then padded to a square."""

    image_size: tuple[int, int]  # width, height
    resized_size: tuple[int, int]

    @staticmethod
    def from_image(image: Array, *, is_stretched: bool) -> FullImage:
        height, width = image.shape[:2]
        side = max(width, height)
        resized_width, resized_height = (
            _FULL_INPUT_SIDE if is_stretched else max(int(length * _FULL_INPUT_SIDE / side + 0.5), 1)
            for length in (width, height)
        )
        return FullImage(0, 0, side, _FULL_INPUT_SIDE, (width, height), (resized_width, resized_height))

    @property
    def extent(self) -> Array:
        return np.asarray(np.divide(self.image_size, self.resized_size) * self.input_side)

    def extract_input(self, image: Array) -> Array:
        square = Image.new("RGB", (self.input_side, self.input_side), _MEAN_COLOUR)
        square.paste(Image.fromarray(image).resize(self.resized_size, Image.Resampling.BILINEAR))
        return np.array(square)


class SamEncodedImage:
    """SAM's embedding of one square of an image. Each prompt gives three candidate masks."""

    def __init__(self, sam: Sam, image: Array, crop: SquareCrop) -> None:
        self.image = image
        self._sam = sam
        self._crop = crop
        self._embedding = sam.run_encoder(sam.device.upload_images(crop.extract_input(image)[None]))

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        logits, scores = self._sam.run_decoder(self._embedding, boxes=self._upload_prompts(boxes))
        return self._decode_masks(logits, scores)

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        logits, scores = self._sam.run_decoder(self._embedding, points=self._upload_prompts(points))
        return self._decode_masks(logits, scores)

    def _upload_prompts(self, prompts: ArrayLike) -> Any:
        device = self._sam.device
        return device.torch.from_numpy(self._crop.transform_prompts(prompts)).to(device.name)

    def _decode_masks(self, logits: Any, scores: Any) -> list[list[Mask]]:
        return self._crop.decode_candidates(logits.float().cpu().numpy(), scores.float().cpu().numpy(), self.image)
