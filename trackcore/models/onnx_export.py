"""Exporting a hub model to ONNX for the CPU. `onnx_cache` runs this module as a child process."""

import contextlib
import gc
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models import sam2_crops
from trackcore.models.hub import import_optional, load_pretrained, summarize_error
from trackcore.models.onnx_cache import DETECTOR_INPUT_NAME, DetectorExport, Sam2Export
from trackcore.models.runtimes import Device, Normalization, normalize_images
from trackcore.models.sam import CROP_INPUT_SIDE, load_sam2_network

_EXAMPLE_SIZE = (640, 480)  # width, height
_CALIBRATION_IMAGE_COUNT = 6
_BACKBONE_OPERATORS = ("Conv", "Relu", "Add", "MaxPool")


def main() -> None:
    """The arguments are the model's directory and name, the output path, and the export as JSON.

    On failure, the exit status is 1 and standard output holds only the error message.
    """
    directory, model, output_path, export_json = sys.argv[1:]
    try:
        with (
            tempfile.TemporaryDirectory(dir=Path(output_path).parent) as work_directory,
            contextlib.redirect_stdout(sys.stderr),
        ):
            path = Path(work_directory) / "float.onnx"
            match msgspec.json.decode(export_json, type=DetectorExport | Sam2Export):
                case DetectorExport() as export:
                    _export_detector(Path(directory), model, path, export)
                case Sam2Export():
                    _export_sam2(Path(directory), model, path)
            path.replace(output_path)
    except ModelError as error:
        print(error)
        sys.exit(1)
    except Exception as error:
        print(f"cannot export {model}: {summarize_error(error)}. Try --runtime torch")
        raise


def _export_detector(directory: Path, model: str, path: Path, export: DetectorExport) -> None:
    def predict_boxes(network: Any, pixels: Any) -> tuple[Any, Any]:
        outputs = network(pixel_values=pixels)
        return outputs.logits, outputs.pred_boxes

    width, height = export.fixed_size or _EXAMPLE_SIZE
    examples = {DETECTOR_INPUT_NAME: np.zeros((1, 3, height, width), np.float32)}
    dynamic_axes = [() if export.fixed_size else (2, 3)]
    network = load_pretrained("AutoModelForObjectDetection", directory, model)
    _export_function(predict_boxes, network, examples, dynamic_axes, path)
    if export.int8:
        del network
        gc.collect()  # The exporter's reference cycles hold several copies of the weights.
        _quantize_backbone(path, (width, height), export.normalization).replace(path)


def _export_sam2(directory: Path, model: str, path: Path) -> None:
    normalize_pixels = Device().create_normalizer()

    def predict_masks(network: Any, crops: Any, points: Any, labels: Any) -> tuple[Any, Any]:
        return sam2_crops.predict_masks(network, normalize_pixels(crops), points, labels)

    crops = np.zeros((1, CROP_INPUT_SIDE, CROP_INPUT_SIDE, 3), np.uint8)
    prompts = sam2_crops.format_prompts(np.zeros((1, 5, 4), np.float32), sam2_crops.BOX_LABELS)
    examples = dict(zip(sam2_crops.INPUT_NAMES, (crops, *prompts), strict=True))
    _export_function(predict_masks, load_sam2_network(directory, model), examples, [(), (1, 2), (1, 2)], path)


def _export_function(
    function: Callable[..., tuple[Any, ...]],
    network: Any,
    examples: dict[str, Array],
    dynamic_axes: Sequence[tuple[int, ...]],
    path: Path,
) -> None:
    """Export `function(network, *inputs)`. `examples` are by input name, and `dynamic_axes` in the same order."""
    torch = import_optional("torch")

    class ExportWrapper(torch.nn.Module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return function(self.network, *inputs)

    torch.onnx.export(
        ExportWrapper().eval(),
        (tuple(map(torch.from_numpy, examples.values())),),
        path,
        input_names=list(examples),
        dynamic_shapes=(tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes),),
        external_data=False,
    )


def _quantize_backbone(path: Path, input_size: tuple[int, int], normalization: Normalization) -> Path:
    """Quantize only the convolutional backbone, because int8 in the transformer displaces the boxes."""
    quantization = import_optional("onnxruntime.quantization")
    folded_path = _fold_batch_norms(path)
    quantized_path = path.with_stem("int8")
    quantization.quantize_static(
        folded_path,
        quantized_path,
        calibration_cache_path=_calibrate_backbone(folded_path, input_size, normalization),
        nodes_to_quantize=_find_backbone_nodes(folded_path),
        per_channel=True,
        reduce_range=True,  # processors without VNNI overflow on full 8-bit weights
        activation_type=quantization.QuantType.QUInt8,
    )
    return quantized_path


def _calibrate_backbone(path: Path, input_size: tuple[int, int], normalization: Normalization) -> Path:
    """Measure the range of each activation, and return the file that holds them."""
    onnxruntime = import_optional("onnxruntime")
    calibrate = import_optional("onnxruntime.quantization.calibrate")
    images = (_generate_dead_leaves_image(seed, input_size) for seed in range(_CALIBRATION_IMAGE_COUNT))
    inputs = ({DETECTOR_INPUT_NAME: normalize_images(image[None], *normalization)} for image in images)

    class CalibrationReader(calibrate.CalibrationDataReader):  # type: ignore[name-defined,misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(inputs, None)

    augmented_path = str(path.with_stem("augmented"))
    calibrator = calibrate.create_calibrator(path, _BACKBONE_OPERATORS, augmented_path)
    # The calibrator's own session retains every activation in its arena, which takes 1.6 GB.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    calibrator.infer_session = onnxruntime.InferenceSession(augmented_path, options, ["CPUExecutionProvider"])
    calibrator.collect_data(CalibrationReader())
    ranges_path = path.with_name("ranges.json")
    calibrate.save_tensors_data(calibrator.compute_data(), ranges_path)
    return ranges_path


def _fold_batch_norms(path: Path) -> Path:
    onnxruntime = import_optional("onnxruntime")
    folded_path = path.with_stem("folded")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded_path)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return folded_path


def _find_backbone_nodes(path: Path) -> list[str]:
    """Return the names of the nodes that the input reaches through _BACKBONE_OPERATORS alone."""
    node_names = []
    reached_tensors = {DETECTOR_INPUT_NAME}
    for node in import_optional("onnx").load(path).graph.node:
        if node.op_type in _BACKBONE_OPERATORS and reached_tensors & set(node.input):
            node_names.append(node.name)
            reached_tensors |= set(node.output)
    return node_names


def _generate_dead_leaves_image(seed: int, size: tuple[int, int]) -> Array:
    """The dead leaves model has the statistics of a photograph, so no user's image influences the cached model."""
    rng = np.random.default_rng(seed)
    width, height = size
    image = np.zeros((height, width, 3), np.uint8)
    for radius in np.sort(3 / np.sqrt(rng.uniform(1e-4, 1, 4000)))[::-1]:
        colour = (rng.uniform(0, 255) + rng.normal(0, 25, 3)).tolist()
        axes = (int(radius * rng.uniform(1, 3)), int(radius))
        centre = rng.integers(size).tolist()
        angle = rng.uniform(0, 180)
        cv2.ellipse(image, centre, axes, angle, 0, 360, colour, cv2.FILLED)
    return cv2.GaussianBlur(image, (3, 3), 0)


if __name__ == "__main__":
    main()
