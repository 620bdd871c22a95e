"""Tiny ONNX files with the input and output layouts of real models."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ANCHORS = [(x, y, stride) for stride in (8, 16, 32) for y in range(64 // stride) for x in range(64 // stride)]


def _write_model(path, nodes, input_shape, constants):
    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, input_shape)]
    outputs = [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return str(path)


def write_yolo_model(path, layout):
    """A detector for 64 x 64 inputs that always reports class 0 in a 16 x 32 box centred on (32, 32).

    `layout` is "yolox" (offsets from the anchors), "yolox decoded" or "yolov8".
    """
    has_offsets = layout == "yolox"
    predictions = np.zeros((len(_ANCHORS), 7), np.float32)  # cxcywh, objectness, two class scores
    predictions[:, :4] = 0 if has_offsets else 32
    box = (1, 1, 0, np.log(2)) if has_offsets else (32, 32, 16, 32)
    predictions[_ANCHORS.index((1, 1, 16))] = (*box, 1, 0.9, 0)
    if layout == "yolov8":
        predictions = np.delete(predictions, 4, axis=1).T
    nodes = [helper.make_node("Identity", ["predictions"], ["output"])]
    return _write_model(path, nodes, [1, 3, 64, 64], {"predictions": predictions[None]})


def write_constant_model(path, outputs, input_shape=(1, 3, 64, 64), metadata=None, *, is_float16=False, stem_gain=None):
    """A model that returns `outputs`, each repeated along the batch. `stem_gain` adds a first convolution."""
    dtype = np.dtype(np.float16 if is_float16 else np.float32)
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    batch_size = input_shape[0] if isinstance(input_shape[0], int) else 1
    constants = {f"constant{index}": np.stack([output] * batch_size) for index, output in enumerate(outputs)}
    nodes = [helper.make_node("Identity", [name], [f"{name}_output"]) for name in constants]
    output_infos = [helper.make_tensor_value_info(f"{name}_output", element_type, None) for name in constants]
    if stem_gain is not None:
        constants["stem"] = np.full((1, 3, 1, 1), stem_gain / np.sqrt(3))
        nodes.insert(0, helper.make_node("Conv", ["images", "stem"], ["features"]))
    initializers = [numpy_helper.from_array(value.astype(dtype), name) for name, value in constants.items()]
    inputs = [helper.make_tensor_value_info("images", element_type, input_shape)]
    graph = helper.make_graph(nodes, "graph", inputs, output_infos, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return str(path)


def create_yolo_output(family, extra_values=(), class_count=2):
    """For a 64 x 64 input: class 0 scores 0.9 in a 16 x 32 box centred on (32, 32), followed by `extra_values`."""
    class_scores = [0.9] + [0] * (class_count - 1)
    row, row_count = {
        "yolov8": ([32, 32, 16, 32, *class_scores], len(_ANCHORS)),
        "yolov5": ([32, 32, 16, 32, 1, *class_scores], 3 * len(_ANCHORS)),
        "yolox": ([4, 4, np.log(2), np.log(4), 1, *class_scores], len(_ANCHORS)),
        "end_to_end": ([24, 16, 40, 48, 0.9, 0], 50),
    }[family]
    rows = np.zeros((row_count, len(row) + len(extra_values)))
    rows[:, len(row) :] = extra_values
    rows[0, : len(row)] = row
    return rows.T if family == "yolov8" else rows


def write_segmentation_model(path, family="yolov8"):
    """The mask of `create_yolo_output`'s box is its upper half."""
    prototypes = np.zeros((32, 16, 16))
    prototypes[0] = np.where(np.arange(16) < 8, 1, -1)[:, None]
    return write_constant_model(path, [create_yolo_output(family, [5] + [0.99] * 31), prototypes])


def write_mean_colour_model(path, batch_size):
    """An embedding model with OSNet's input. `batch_size` is a number, or the name of a dynamic dimension."""
    nodes = [helper.make_node("ReduceMean", ["images"], ["output"], axes=[2, 3], keepdims=0)]
    return _write_model(path, nodes, [batch_size, 3, 256, 128], {})
