"""DETR on a GPU, from full-size images to scores and boxes."""

from itertools import batched, groupby
from typing import Any

import numpy as np

from trackcore.arrays import Array
from trackcore.models.cuda_graphs import GraphedFunction, convert_to_float16
from trackcore.models.detector import MAX_BILINEAR_RATIO, Size
from trackcore.models.runtimes import Device, Normalization

_MAX_GRAPH_BATCH_SIZE = 8
_MAX_GRAPH_PIXEL_COUNT = 5_000_000  # in one batch, so that a single large image is not padded with seven more


class CudaDetr:
    """Each input size has one batch size, to which smaller batches are padded: see `cuda_graphs.pad_batch`."""

    def __init__(self, device: Device, network: Any, normalization: Normalization) -> None:
        """`network` is a transformers.DetrForObjectDetection."""
        self._device = device
        convert_to_float16(device, network.model)
        _remove_mask_argument(network.model.encoder, "attention_mask")
        _remove_mask_argument(network.model.decoder, "encoder_attention_mask")
        self._network = device.move_to_device(network)
        self._normalize_pixels = device.create_normalizer(*normalization)
        self._run_graph = GraphedFunction(device, self._run_network)

    def predict_batch(self, images: list[Array], input_size: Size, max_batch_size: int) -> list[Array]:
        """Return (n, queries, classes) scores, and (n, queries, 4) cxcywh boxes in fractions of each image."""
        width, height = input_size
        batch_size = min(max(_MAX_GRAPH_PIXEL_COUNT // (width * height), 1), _MAX_GRAPH_BATCH_SIZE, max_batch_size)
        outputs = [
            self._run_graph(self._device.run(self._upload_batch, batch, input_size, batch_size))
            for batch in batched(images, batch_size, strict=False)
        ]
        return [np.concatenate(arrays)[: len(images)] for arrays in zip(*outputs, strict=True)]

    def _upload_batch(self, images: tuple[Array, ...], input_size: Size, batch_size: int) -> Any:
        """Return (batch_size, height, width, 3) pixels from 0 to 255, with zeros after `images`."""
        torch = self._device.torch
        width, height = input_size
        batch = torch.zeros((batch_size, height, width, 3), device=self._device.name)
        start = 0
        for shape, group in groupby(images, key=np.shape):
            group_images = list(group)
            pinned = torch.empty((len(group_images), *shape), dtype=torch.uint8, pin_memory=True)
            np.stack(group_images, out=pinned.numpy())
            pixels = pinned.to(self._device.name, non_blocking=True).permute(0, 3, 1, 2).float()
            antialias = shape[1] > MAX_BILINEAR_RATIO * width
            resized = torch.nn.functional.interpolate(pixels, (height, width), mode="bilinear", antialias=antialias)
            batch[start : start + len(group_images)] = resized.permute(0, 2, 3, 1)
            start += len(group_images)
        return batch

    def _run_network(self, pixels: Any) -> tuple[Any, Any]:
        queries = self._network.model(self._normalize_pixels(pixels)).last_hidden_state.float()
        # In float16, a box's coordinates would be rounded to a pixel of a 1080p image.
        with self._device.torch.autocast(self._device.name, enabled=False):
            scores = self._network.class_labels_classifier(queries).softmax(-1)[..., :-1]
            return scores.contiguous(), self._network.bbox_predictor(queries).sigmoid()


def _remove_mask_argument(module: Any, name: str) -> None:
    """No image is padded, so the attention mask is all ones. Passing it would disable the fastest attention kernel."""
    module.register_forward_pre_hook(
        lambda _, arguments, options: (arguments, options | {name: None}), with_kwargs=True
    )
