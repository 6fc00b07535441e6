"""The reader of `.tflite` files, which requires the schema in the `ai-edge-litert` package."""

from .model import read_model

__all__ = ["read_model"]
