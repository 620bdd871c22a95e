"""The first two stages of ResNet-18 as an ONNX graph, built from timm's weights. Running it needs no torch."""

from pathlib import Path

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.hub import import_optional, summarize_error

INPUT_NAME = "images"
_OPSET_VERSION = 17
_IR_VERSION = 8
_USED_LAYERS = ("conv1.", "bn1.", "layer1.", "layer2.")  # 6% of the weights


class _GraphBuilder:
    """Each method appends nodes, and returns the name of their output."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self._onnx = import_optional("onnx")
        self._weights = weights
        self._nodes: list[object] = []
        self._initializers: list[object] = []

    def add_node(self, operator: str, inputs: list[str], **attributes: list[int]) -> str:
        output = f"{operator}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_convolution(self, source: str, convolution: str, norm: str, stride: int) -> str:
        """A convolution with "same" padding, and its batch normalisation."""
        kernel_name = f"{convolution}.weight"
        norm_names = [f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        for name in (kernel_name, *norm_names):
            self._initializers.append(self._onnx.numpy_helper.from_array(self._weights[name], name))
        padding = self._weights[kernel_name].shape[-1] // 2
        output = self.add_node("Conv", [source, kernel_name], strides=[stride] * 2, pads=[padding] * 4)
        return self.add_node("BatchNormalization", [output, *norm_names])

    def add_residual_block(self, source: str, name: str, stride: int) -> str:
        output = self.add_node("Relu", [self.add_convolution(source, f"{name}.conv1", f"{name}.bn1", stride)])
        output = self.add_convolution(output, f"{name}.conv2", f"{name}.bn2", stride=1)
        if stride > 1:
            source = self.add_convolution(source, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.add_node("Relu", [self.add_node("Add", [output, source])])

    def serialize_model(self, output_names: list[str]) -> bytes:
        helper = self._onnx.helper
        inputs = [helper.make_tensor_value_info(INPUT_NAME, self._onnx.TensorProto.FLOAT, ["n", 3, "height", "width"])]
        outputs = [helper.make_tensor_value_info(name, self._onnx.TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self._nodes, "resnet18", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", _OPSET_VERSION)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def build_resnet_graph(weights_path: Path) -> bytes:
    """Return an ONNX model from normalised (n, 3, height, width) images to two feature maps at 1/8 of that size.

    The outputs are `layer1`, average-pooled to match, with 64 channels, and `layer2` with 128.

    Raises:
        ModelError: The safetensors file is unreadable, or lacks one of ResNet-18's weights.
    """
    safetensors = import_optional("safetensors")
    try:
        with safetensors.safe_open(weights_path, framework="numpy") as file:
            names = file.keys()
            builder = _GraphBuilder({name: file.get_tensor(name) for name in names if name.startswith(_USED_LAYERS)})
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load the weights {weights_path}: {summarize_error(error)}") from error
    try:
        output = builder.add_node("Relu", [builder.add_convolution(INPUT_NAME, "conv1", "bn1", stride=2)])
        output = builder.add_node("MaxPool", [output], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        output = builder.add_residual_block(output, "layer1.0", stride=1)
        layer1 = builder.add_residual_block(output, "layer1.1", stride=1)
        output = builder.add_residual_block(layer1, "layer2.0", stride=2)
        layer2 = builder.add_residual_block(output, "layer2.1", stride=1)
    except KeyError as error:
        raise ModelError(f"{weights_path} lacks the weight {error} of ResNet-18") from error
    pooled_layer1 = builder.add_node("AveragePool", [layer1], kernel_shape=[2, 2], strides=[2, 2])
    return builder.serialize_model([pooled_layer1, layer2])
