"""Adapters for detectors, segmenters and appearance models. Only these import torch or ONNX Runtime."""
