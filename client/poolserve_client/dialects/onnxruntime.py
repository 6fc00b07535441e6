"""ONNX's pooling operators as the CPU execution provider of ONNX Runtime computes them.

The attributes and the reductions are those of `onnx`. The shape rule and the dtypes differ.
"""

import dataclasses
import functools
import math
from typing import Any

from ..core.descriptor import Descriptor
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis, ceil_div, compute_geometry
from . import onnx
from .common import (
    InputSpec,
    Unpooling,
    compute_unclamped_same_padding,
    make_axis,
    make_window_fields,
)
from .spec import OpSpec

_FLOAT_DTYPES = ("float16", "float32")
_MAX_POOL_DTYPES = (*_FLOAT_DTYPES, "float64", "int8", "uint8")


def _compute_axes(sizes: tuple[int, ...], attributes: onnx.WindowAttributes) -> list[Axis]:
    axes = attributes.make_axes(sizes)
    if any(max(axis.pad_begin, axis.pad_end) >= axis.window for axis in axes):
        reason = f"must be smaller than kernel_shape={attributes.kernel_shape}"
        raise make_invalid_argument_error("pads", attributes.pads, reason)
    ceil = attributes.ceil_mode  # It applies under every `auto_pad`.
    return [
        make_axis(
            axis.input_size,
            axis.window,
            axis.stride,
            *_compute_padding(axis, attributes.auto_pad),
            axis.dilation,
            ceil=ceil,
            drop_out_of_bounds=ceil,
            truncate=not ceil,
        )
        for axis in axes
    ]


def _compute_padding(axis: Axis, auto_pad: str) -> tuple[int, int]:
    """`auto_pad` overrides `pads`. SAME ignores the dilation, and its padding can be negative."""
    if auto_pad == "NOTSET":
        return axis.pad_begin, axis.pad_end
    if auto_pad == "VALID":
        return 0, 0
    lower = auto_pad == "SAME_LOWER"
    return compute_unclamped_same_padding(axis.input_size, axis.window, axis.stride, lower=lower)


def _adapt_max_pool(x: InputSpec, descriptor: Descriptor, params: dict[str, Any]) -> Descriptor:
    """The vectorized kernel rejects negative padding. float16 is computed in float32."""
    axes = compute_geometry(descriptor, x.shape)[1].axes
    is_vectorized = (
        x.dtype in _FLOAT_DTYPES
        and not x.needs_indices
        and not params.get("storage_order")
        and all(axis.dilation == 1 for axis in axes)
    )
    if is_vectorized and any(min(axis.pad_begin, axis.pad_end) < 0 for axis in axes):
        reason = f"implies negative padding {descriptor.padding}, which {x.dtype} MaxPool rejects"
        raise make_invalid_argument_error("auto_pad", params["auto_pad"], reason)
    return dataclasses.replace(descriptor, empty=-math.inf) if x.dtype == "float16" else descriptor


def _adapt_average_pool(x: InputSpec, descriptor: Descriptor, params: dict[str, Any]) -> Descriptor:
    """Negative end padding crops the input, which shortens a last window that extends past it."""
    axes = list(compute_geometry(descriptor, x.shape)[1].axes)
    for axis_index, axis in enumerate(axes):
        if axis.pad_end >= 0 or axis.output_size == 0:
            continue
        taps = axis.get_taps(axis.output_size - 1)
        tap_count = ceil_div(axis.input_size + axis.pad_end - taps.start, taps.step)
        if tap_count >= axis.window or taps[tap_count] >= axis.input_size:
            continue
        if axis.output_size > 1:
            reason = f"crops only the last window of spatial axis {axis_index}: not supported"
            raise make_invalid_argument_error("auto_pad", params["auto_pad"], reason)
        axes[axis_index] = axis._replace(window=tap_count)
    return dataclasses.replace(
        descriptor, **make_window_fields(axes, "kernel_shape", min_output_size=0)
    )


_ADAPTERS = {"MaxPool": _adapt_max_pool, "AveragePool": _adapt_average_pool}


def _adapt_op_spec(op: str, spec: OpSpec) -> OpSpec:
    """Return `spec` with a converter that also applies the rules of the runtime's kernel."""

    @functools.wraps(spec.converter)  # Preserves the signature, which defines the parameters.
    def convert_op(x: InputSpec, **params: Any) -> Descriptor | Unpooling:
        x.check_dtype(_MAX_POOL_DTYPES if op == "MaxPool" else _FLOAT_DTYPES)
        if x.shape[1:2] == (0,) and x.shape[0]:
            raise make_invalid_argument_error("shape", x.shape, "must have at least 1 channel")
        descriptor = spec.converter(x, **params)
        if isinstance(descriptor, Descriptor) and op in _ADAPTERS:
            return _ADAPTERS[op](x, descriptor, params)
        return descriptor

    return dataclasses.replace(spec, converter=convert_op)


OPS = {op: _adapt_op_spec(op, spec) for op, spec in onnx.make_op_specs(_compute_axes).items()}
