"""The reader of ONNX files, which requires the `onnx` package."""

from .model import read_model

__all__ = ["read_model"]
