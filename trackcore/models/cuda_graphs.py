"""Running a torch function as a CUDA graph: one launch replaces hundreds, and needs no Python between them."""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.models.runtimes import Device

_MAX_GRAPH_COUNT = 64  # for each function; the least recently used graph is freed
_CAPTURE_LOCK = threading.Lock()  # A capture synchronizes the device, which would invalidate another thread's capture.


class _CapturedGraph(NamedTuple):
    graph: Any  # a torch.cuda.CUDAGraph
    inputs: list[Any]  # the tensors that it reads
    outputs: Sequence[Any]  # the tensors that it writes


class GraphedFunction:
    """A function from tensors to a sequence of tensors, with one graph for each set of input shapes. Thread-safe.

    The function must not synchronize with the host, or copy from it.
    """

    def __init__(self, device: Device, function: Callable[..., Sequence[Any]]) -> None:
        self._device = device
        self._function = function
        self._stream = device.torch.cuda.Stream()
        self._graphs: dict[tuple[tuple[int, ...], ...], _CapturedGraph] = {}
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> list[Array]:
        """Run the function on arrays or tensors, and download its results. Raises OutOfMemoryError."""
        torch = self._device.torch
        tensors = [torch.as_tensor(value) for value in inputs]
        with self._lock:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                return list(self._device.run(self._replay_graph, tensors))

    def _replay_graph(self, tensors: list[Any]) -> list[Array]:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        captured = self._graphs.pop(shapes, None) or self._capture_graph(tensors)
        self._graphs[shapes] = captured
        if len(self._graphs) > _MAX_GRAPH_COUNT:
            del self._graphs[next(iter(self._graphs))]
        for graph_input, tensor in zip(captured.inputs, tensors, strict=True):
            graph_input.copy_(tensor)
        captured.graph.replay()
        return [output.cpu().numpy() for output in captured.outputs]

    def _capture_graph(self, tensors: list[Any]) -> _CapturedGraph:
        torch = self._device.torch
        inputs = [tensor.to(self._device.name, copy=True) for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        # The graphs share their working memory, since each result is downloaded before the next replay.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        with _CAPTURE_LOCK:
            self._function(*inputs)  # cuDNN and cuBLAS select their kernels, which they cannot do during a capture.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._function(*inputs)
        return _CapturedGraph(graph, inputs, outputs)


def pad_batch(batch: Array, batch_size: int) -> Array:
    """Repeat the rows of `batch` up to `batch_size`.

    CUDA libraries select kernels by shape, and each kernel rounds differently. At a constant batch size, a row's result
    does not depend on how many rows were batched with it.
    """
    return batch.take(np.arange(batch_size), axis=0, mode="wrap")


def convert_to_float16(device: Device, network: Any) -> Any:
    """Fold the batch norms of `network`, and store its matrices as float16 on `device`.

    Layer norms and embeddings stay float32; `Device.run` casts between the two.
    """
    torch = device.torch
    for module in list(network.modules()):
        for (_, convolution), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(convolution, torch.nn.Conv2d) and hasattr(norm, "running_var"):
                epsilon = getattr(norm, "eps", 1e-5)  # DETR's frozen norm has no such attribute.
                convolution.weight, convolution.bias = torch.nn.utils.fuse_conv_bn_weights(
                    convolution.weight,
                    convolution.bias,
                    norm.running_mean,
                    norm.running_var,
                    epsilon,
                    norm.weight,
                    norm.bias,
                )
                setattr(module, norm_name, torch.nn.Identity())
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            module.to(device.dtype)
    return device.move_to_device(network)
