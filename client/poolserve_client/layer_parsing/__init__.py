"""Reads a layer as users have it: as source code, or as a framework's object. Nothing is evaluated.

common        `ParsedLayer`, and the syntax error
literals      one parameter value
text          a Python call, NAME=VALUE words, or protobuf text
objects       a PyTorch module, a Keras layer or an ONNX node
binding       the system, the op and the parameter names of a parsed layer
"""

from .binding import bind_layer
from .common import LAYER_FIELD, ParsedLayer
from .objects import convert_value, read_object
from .text import parse_text, split_system

__all__ = [
    "LAYER_FIELD",
    "ParsedLayer",
    "bind_layer",
    "convert_value",
    "parse_text",
    "read_object",
    "split_system",
]
