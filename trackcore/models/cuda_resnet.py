"""The first two stages of ResNet-18 on a GPU. Its outputs are those of `resnet_graph`."""

from pathlib import Path
from typing import Any

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.cuda_graphs import GraphedFunction, convert_to_float16, pad_batch
from trackcore.models.dynamic_batching import DynamicBatcher
from trackcore.models.hub import import_optional, summarize_error
from trackcore.models.runtimes import Device


class CudaResnet:
    def __init__(self, weights_path: Path, batch_size: int) -> None:
        """Load timm's weights from a safetensors file. Raises ModelError if that fails."""
        network = import_optional("timm").create_model("resnet18", features_only=True, out_indices=(1, 2))
        try:
            weights = import_optional("safetensors.torch").load_file(weights_path)
            missing_names = network.load_state_dict(weights, strict=False).missing_keys
        except Exception as error:
            raise ModelError(f"cannot load the weights {weights_path}: {summarize_error(error)}") from error
        if missing_names:
            raise ModelError(f"{weights_path} lacks the weight {missing_names[0]!r} of ResNet-18")
        self._device = Device()
        self.device_description = self._device.description
        self._network = convert_to_float16(self._device, network)
        self._normalize_pixels = self._device.create_normalizer()
        run_graph = GraphedFunction(self._device, self._run_network)
        self._run_batched = DynamicBatcher(lambda crops: run_graph(pad_batch(crops, batch_size)), batch_size)

    def compute_feature_maps(self, crops: Array) -> list[Array]:
        """Convert up to `batch_size` (height, width, 3) uint8 crops to the two float32 feature maps."""
        return self._run_batched(crops)

    def _run_network(self, crops: Any) -> list[Any]:
        layer1, layer2 = self._network(self._normalize_pixels(crops))
        pooled_layer1 = self._device.torch.nn.functional.avg_pool2d(layer1, 2)
        return [maps.float().contiguous() for maps in (pooled_layer1, layer2)]
