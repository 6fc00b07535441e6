"""One module per system: the inverse of its dialect, and its layers as source code.

An exporter only generates candidates, the most idiomatic first. It may ignore what its system
cannot express, because `search` resolves each candidate with the dialect and verifies it.
"""

from collections.abc import Iterator
from typing import Protocol

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import (
    acl,
    armnn,
    caffe,
    keras,
    onnx,
    paddle,
    paddle_legacy,
    tensorflow,
    tflite,
    torch,
    tosa,
    tosa_2021,
)
from .common import Candidate, Names, ReductionFamily


class Exporter(Protocol):
    """The functions that each exporter module defines."""

    def generate_sliding_candidates(
        self, source: ResolvedPooling, family: ReductionFamily, axes: Axes
    ) -> Iterator[Candidate]:
        """Yield at least one op of `family` for `source`, with the closest windows to `axes`."""

    def generate_global_candidates(
        self, source: ResolvedPooling, family: ReductionFamily
    ) -> Iterator[Candidate]:
        """Yield the global and adaptive ops of `family` for `source`, if the system has any."""

    def format_source(self, layer: Layer, dtype: str, names: Names) -> str:
        """Return `layer` as source code, with a comment if it requires a version for `dtype`."""


EXPORTERS: dict[str, Exporter] = {
    "acl": acl,
    "armnn": armnn,
    "caffe": caffe,
    "keras": keras,
    "onnx": onnx,
    "onnxruntime": onnx,
    "paddle": paddle,
    "paddle_legacy": paddle_legacy,
    "tensorflow": tensorflow,
    "tflite": tflite,
    "torch": torch,
    "tosa": tosa,
    "tosa_2021": tosa_2021,
}


def format_source(layer: Layer, dtype: str = "float32") -> str:
    """Return `layer` in its system's syntax, with the minimum version for `dtype` in a comment."""
    return EXPORTERS[layer.system].format_source(layer, dtype, Names())
