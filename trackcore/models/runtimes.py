"""Running models with torch or ONNX Runtime: on CUDA if available, in the fastest precision of the processor."""

import contextlib
import ctypes.util
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.hub import OutOfMemoryError, import_optional, summarize_error

type Normalization = tuple[Sequence[float], Sequence[float]]  # the mean and standard deviation of each channel

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_CUDA_PROVIDER = "CUDAExecutionProvider"
_CPU_PROVIDER = "CPUExecutionProvider"


def has_cuda() -> bool:
    """Importing torch takes seconds, so it is imported only if there is a driver."""
    return _has_cuda_driver() and bool(import_optional("torch").cuda.is_available())


def uses_cuda_graphs(runtime: str) -> bool:
    """Whether `runtime`, a value of --runtime, selects the CUDA graph of each default model."""
    return runtime == "auto" and has_cuda()


@functools.cache
def _has_cuda_driver() -> bool:
    return ctypes.util.find_library("nvcuda" if sys.platform == "win32" else "cuda") is not None


def create_onnx_session(path: Path) -> Any:
    """Return an ONNX Runtime session, on CUDA with the [gpu] extra. Raises ModelError for a bad file."""
    onnxruntime = import_optional("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding and SAM need the cores too
    providers = [_CPU_PROVIDER]
    if _CUDA_PROVIDER in onnxruntime.get_available_providers() and has_cuda():
        onnxruntime.preload_dlls()  # from NVIDIA's Python packages, which are not on the library search path
        providers.insert(0, _CUDA_PROVIDER)
    if not path.is_file():
        raise ModelError(f"cannot load the model {path}: there is no such file")
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:
        raise ModelError(f"cannot load the model {path}: {summarize_error(error)}") from error


def describe_session_device(session: Any) -> str:
    """A session whose CUDA provider failed to start runs on the CPU, so this asks the session itself."""
    if _CUDA_PROVIDER in session.get_providers():
        return "the GPU (ONNX Runtime)"
    return "the CPU (ONNX Runtime" + ("; the GPU needs the [gpu] extra)" if _has_cuda_driver() else ")")


def get_image_input(
    session: Any, model: str, default_size: tuple[int, int]
) -> tuple[str, tuple[int, int], type[np.floating]]:
    """Return the name, (width, height) and dtype of a session's input. `default_size` fills in dynamic sides."""
    image_input, *other_inputs = session.get_inputs()
    shape = image_input.shape
    if other_inputs or len(shape) != 4 or shape[1] != 3:
        raise ModelError(f"{model} must take one input of shape (batch, 3, height, width), but takes {shape}")
    width = shape[3] if isinstance(shape[3], int) else default_size[0]
    height = shape[2] if isinstance(shape[2], int) else default_size[1]
    return image_input.name, (width, height), np.float16 if "float16" in image_input.type else np.float32


def normalize_images(
    images: Array, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Array:
    """Convert (n, height, width, 3) uint8 to normalized (n, 3, height, width) float32."""
    batch = np.ascontiguousarray(images.transpose(0, 3, 1, 2)).astype(np.float32)
    batch -= 255 * np.array(mean, np.float32).reshape(3, 1, 1)
    batch /= 255 * np.array(std, np.float32).reshape(3, 1, 1)
    return batch


class Device:
    """The torch device and precision in which models run. Its methods raise OutOfMemoryError if the GPU is full."""

    def __init__(self) -> None:
        torch = import_optional("torch")
        self.torch = torch
        self.name = "cuda" if torch.cuda.is_available() else "cpu"
        has_bfloat16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
        cpu_dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self.dtype = torch.float16 if self.name == "cuda" else cpu_dtype
        processor = "GPU" if self.name == "cuda" else "CPU"
        self.description = f"the {processor} (torch, {str(self.dtype).removeprefix('torch.')})"

    @contextlib.contextmanager
    def _translate_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except self.torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # or they would hold their tensors until a garbage collection
            advice = "free some, choose smaller models, or lower --detect-size"
            raise OutOfMemoryError(f"the GPU has too little free memory: {advice}") from error

    def move_to_device(self, model: Any) -> Any:
        """Return a torch module on this device, ready for inference."""
        with self._translate_out_of_memory():
            return model.eval().requires_grad_(False).to(self.name).to(memory_format=self.torch.channels_last)

    def upload_images(
        self, images: Array, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> Any:
        """Convert (n, height, width, 3) uint8 to a normalized (n, 3, height, width) tensor, after the transfer."""
        tensor = self.torch.from_numpy(np.ascontiguousarray(images))
        with self._translate_out_of_memory():
            if self.name == "cuda":
                tensor = tensor.pin_memory().to(self.name, non_blocking=True)
            return self.create_normalizer(mean, std)(tensor)

    def create_normalizer(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> Callable[[Any], Any]:
        """Return a function from an (n, height, width, 3) tensor on this device to normalized (n, 3, height, width)."""
        with self._translate_out_of_memory():
            mean_tensor = 255 * self.torch.tensor(mean, device=self.name)
            std_tensor = 255 * self.torch.tensor(std, device=self.name)
        return lambda pixels: ((pixels - mean_tensor) / std_tensor).permute(0, 3, 1, 2)

    def run(self, function: Callable[..., Any], *arguments: object, **options: object) -> Any:
        """Call `function` in inference mode, in this device's precision."""
        autocast = self.torch.autocast(self.name, self.dtype, enabled=self.dtype != self.torch.float32)
        with self._translate_out_of_memory(), self.torch.inference_mode(), autocast:
            return function(*arguments, **options)
