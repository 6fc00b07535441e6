"""The reader of Caffe `.prototxt` files."""

from .model import read_model

__all__ = ["read_model"]
