"""`Job`: a validated request, without its tensor data.

The local API, both clients and the server all validate through `create_job`, so they raise
identical errors.
"""

import dataclasses
import functools
import math
from enum import StrEnum, auto
from typing import NamedTuple

from .core import validation
from .core.descriptor import (
    EXTREMUM_REDUCTIONS,
    Accumulator,
    Descriptor,
    Gradient,
    IndexSpace,
    IntegerRounding,
    Reduction,
    make_enum_parser,
)
from .core.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_RANGES, Shape
from .core.errors import LimitExceededError, make_invalid_argument_error
from .core.geometry import Geometry, compute_geometry, compute_unpooled_shape
from .dialects.common import Unpooling
from .layers import Layer

Pooling = Descriptor | Layer

# Padding or an unpooling stride can expand a small input without bound. An output above the
# threshold may have at most MAX_GROWTH_FACTOR times as many elements as the input.
GROWTH_CHECK_THRESHOLD_ELEMENTS = 2**28
MAX_GROWTH_FACTOR = 4096
MAX_INTEGER_WINDOW_ELEMENTS = 2**30  # Keeps integer sums within the accumulators' range.


class Operation(StrEnum):
    POOL = auto()
    POOL_WITH_INDICES = auto()
    POOL_BACKWARD = auto()
    UNPOOL = auto()
    UNPOOL_BACKWARD = auto()
    POOL_BACKWARD_WITH_INDICES = auto()
    POOL_MASKED = auto()

    @property
    def is_forward(self) -> bool:
        """Whether it computes the pooled values alone."""
        return self is Operation.POOL or self is Operation.POOL_MASKED

    @property
    def has_indices(self) -> bool:
        """Whether an input or an output holds indices."""
        return self.reads_indices or self is Operation.POOL_WITH_INDICES

    @property
    def reads_indices(self) -> bool:
        return "indices" in SIGNATURES[self][0]


class Device(StrEnum):
    AUTO = auto()
    CPU = auto()
    CUDA = auto()


class TensorSpec(NamedTuple):
    """The name, shape, dtype and byte size of one input or output."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    """A validated operation. Jobs hash and compare by identity, which makes lookups cheap."""

    operation: Operation
    pooling: Descriptor
    geometry: Geometry
    batch_size: int
    dtype: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    device: Device
    nbytes: int  # The total size of the inputs and outputs.
    is_nonempty: bool  # False if any input or output is empty.
    tap_count: int  # An upper bound on the in-bounds taps of all windows.


parse_device = make_enum_parser(Device, gpu=Device.CUDA)


@functools.lru_cache(maxsize=1024)
def create_job(
    operation: Operation,
    pooling: Pooling,
    shape: Shape,
    dtype: str,
    other_shape: Shape | None = None,
    device: Device | str = Device.AUTO,
) -> Job:
    """Validate `operation` for a first input of `shape` and `dtype`, and return its cached job.

    `other_shape` is the shape of the indices for UNPOOL_BACKWARD, and the output shape for the
    other operations that read indices.
    Raises InvalidArgumentError for an invalid argument, and LimitExceededError if the output or an
    integer window is too large.
    """
    if operation is Operation.UNPOOL or operation is Operation.POOL_BACKWARD_WITH_INDICES:
        expected_pooled_shape: Shape | None = shape
        descriptor, shape = _resolve_unpooling(pooling, shape, dtype, other_shape)
    elif operation is Operation.UNPOOL_BACKWARD and other_shape is not None:
        expected_pooled_shape = other_shape
        descriptor, shape = _resolve_unpooling(pooling, other_shape, dtype, shape)
    elif isinstance(pooling, Descriptor):
        expected_pooled_shape, descriptor = None, pooling
    else:
        expected_pooled_shape = None
        descriptor = pooling.resolve(shape, dtype, needs_indices=not operation.is_forward)

    batch_shape, geometry = compute_geometry(descriptor, shape)
    output_sizes = [axis.output_size for axis in geometry.axes if descriptor.keep_dims]
    pooled_shape = batch_shape + geometry.get_sample_shape(output_sizes)
    if expected_pooled_shape not in (None, pooled_shape):
        raise make_invalid_argument_error(
            "shape", shape, f"pools to {pooled_shape}, not to {expected_pooled_shape}"
        )
    _check_dtype(descriptor, geometry, dtype)
    if not operation.is_forward:
        _check_operation(operation, descriptor, geometry, dtype)

    tensor_types = {
        "x": (shape, dtype),
        "y": (pooled_shape, get_output_dtype(descriptor, dtype)),
        "indices": (pooled_shape, "int64"),
        "mask": ((*batch_shape, *[axis.input_size for axis in geometry.axes]), "bool"),
    }
    inputs, outputs = (
        tuple(
            [_make_tensor_spec(name, *tensor_types[name.removeprefix("grad_")]) for name in names]
        )
        for names in SIGNATURES[operation]
    )
    element_count = math.prod(outputs[0].shape)
    growth_limit = MAX_GROWTH_FACTOR * math.prod(inputs[0].shape)
    if element_count > max(GROWTH_CHECK_THRESHOLD_ELEMENTS, growth_limit):
        limit = f"{MAX_GROWTH_FACTOR} times the input's size"
        message = f"output shape {outputs[0].shape} exceeds {limit}"
        raise LimitExceededError(message, "shape")
    if (
        not element_count
        and max(math.prod(filter(None, extents)) for extents in (shape, pooled_shape)) > 2**56
    ):
        raise make_invalid_argument_error("shape", shape, "is too large, even though it is empty")
    batch_size = batch_shape[0] if batch_shape else 1
    parsed_device = parse_device("device", device)
    byte_counts = [tensor.nbytes for tensor in inputs + outputs]
    fields = operation, descriptor, geometry, batch_size, dtype, inputs, outputs
    tap_count = math.prod(pooled_shape) * math.prod(
        [min(axis.window, axis.input_size) for axis in geometry.axes]
    )
    return Job(
        *fields,
        parsed_device,
        nbytes=sum(byte_counts),
        is_nonempty=all(byte_counts),
        tap_count=tap_count,
    )


SIGNATURES = {  # The names of the inputs and the outputs.
    Operation.POOL: (("x",), ("y",)),
    Operation.POOL_WITH_INDICES: (("x",), ("y", "indices")),
    Operation.POOL_BACKWARD: (("x", "grad_y"), ("grad_x",)),
    Operation.UNPOOL: (("y", "indices"), ("x",)),
    Operation.UNPOOL_BACKWARD: (("grad_x", "indices"), ("grad_y",)),
    Operation.POOL_BACKWARD_WITH_INDICES: (("grad_y", "indices"), ("grad_x",)),
    Operation.POOL_MASKED: (("x", "mask"), ("y",)),
}


def get_output_dtype(pooling: Descriptor, dtype: str) -> str:
    """Return the dtype of the pooled values for an input of `dtype`."""
    return "int64" if pooling.reduction == Reduction.SUM and dtype in INTEGER_RANGES else dtype


def _make_tensor_spec(name: str, shape: Shape, dtype: str) -> TensorSpec:
    return TensorSpec(name, shape, dtype, math.prod(shape) * DTYPES[dtype].itemsize)


def _resolve_unpooling(
    pooling: Pooling, pooled_shape: Shape, dtype: str, shape: Shape | None
) -> Unpooling:
    """Return the descriptor and the input shape of the pooling that produced `pooled_shape`."""
    if isinstance(pooling, Descriptor):
        return Unpooling(pooling, shape or compute_unpooled_shape(pooling, pooled_shape))
    if pooling.is_unpooling:
        resolved = pooling.translate(pooled_shape, dtype)
        assert isinstance(resolved, Unpooling)
        return Unpooling(resolved.pooling, shape or resolved.shape)
    shape = shape or _infer_unpooled_shape(pooling, pooled_shape, dtype)
    return Unpooling(pooling.resolve(shape, dtype, needs_indices=True), shape)


def _infer_unpooled_shape(pooling: Layer, pooled_shape: Shape, dtype: str) -> Shape:
    """Resolve the layer's window on a large probe shape, then invert it for `pooled_shape`."""
    probe_size = 2**20
    descriptor = pooling.resolve((probe_size,) * len(pooled_shape), dtype, needs_indices=True)
    if isinstance(descriptor.window, tuple) and probe_size in descriptor.window:
        raise make_invalid_argument_error("shape", None, "is required to unpool a global pooling")
    return compute_unpooled_shape(descriptor, pooled_shape)


def _check_dtype(pooling: Descriptor, geometry: Geometry, dtype: str) -> None:
    if pooling.accumulator != Accumulator.ACCURATE and dtype != "float16":
        raise make_invalid_argument_error(
            "accumulator", pooling.accumulator, f"requires float16 data, not {dtype}"
        )
    quantization = pooling.quantization
    if dtype in FLOAT_DTYPES:
        if quantization is not None:
            raise make_invalid_argument_error(
                "quantization", quantization, f"requires integer data, not {dtype}"
            )
        return
    if math.isinf(pooling.p):
        raise make_invalid_argument_error("p", pooling.p, f"requires float data, not {dtype}")
    if quantization is not None:
        if dtype in ("int32", "int64"):
            raise make_invalid_argument_error(
                "quantization", quantization, f"requires an 8- or 16-bit dtype, not {dtype}"
            )
        for field in ("input_zero_point", "output_zero_point"):
            validation.parse_int(field, getattr(quantization, field), *INTEGER_RANGES[dtype])
    window_elements = math.prod([axis.window for axis in geometry.axes])
    is_integer_sum = pooling.reduction in (Reduction.AVERAGE, Reduction.SUM)
    if is_integer_sum and window_elements > MAX_INTEGER_WINDOW_ELEMENTS:
        limit = f"the integer {pooling.reduction} limit, 2**30"
        message = f"window of {window_elements} elements exceeds {limit}"
        raise LimitExceededError(message, "window")
    if pooling.integer_rounding != IntegerRounding.NEAREST and (
        pooling.gain != 1 or (quantization and quantization.input_scale)
    ):
        raise make_invalid_argument_error(
            "integer_rounding",
            pooling.integer_rounding,
            "cannot be combined with gain or input_scale",
        )
    if pooling.integer_rounding == IntegerRounding.FIXED_POINT and (
        dtype in ("int32", "int64") or (pooling.divisor or 1) < 0
    ):
        reason = "requires an 8- or 16-bit dtype and a positive divisor"
        raise make_invalid_argument_error("integer_rounding", pooling.integer_rounding, reason)


def _check_operation(
    operation: Operation, pooling: Descriptor, geometry: Geometry, dtype: str
) -> None:
    if operation is not Operation.POOL_BACKWARD:
        if pooling.reduction not in EXTREMUM_REDUCTIONS:
            raise make_invalid_argument_error(
                "reduction", pooling.reduction, "indices require reduction 'max' or 'min'"
            )
        if pooling.index_space == IndexSpace.WINDOW and pooling.window is None:
            raise make_invalid_argument_error(
                "index_space", pooling.index_space, "requires a window"
            )
    if operation is Operation.POOL_BACKWARD or operation is Operation.POOL_BACKWARD_WITH_INDICES:
        _check_gradient(operation, pooling, geometry, dtype)


def _check_gradient(
    operation: Operation, pooling: Descriptor, geometry: Geometry, dtype: str
) -> None:
    if pooling.gradient == Gradient.ALL_TIES and operation.reads_indices:
        reason = "requires pool_backward, since an index selects only one maximum"
        raise make_invalid_argument_error("gradient", pooling.gradient, reason)
    elif dtype not in FLOAT_DTYPES:
        raise make_invalid_argument_error("dtype", dtype, "gradients require a float dtype")
    elif pooling.clamp is not None:
        raise make_invalid_argument_error(
            "clamp", pooling.clamp, "is not supported by pool_backward"
        )
    elif pooling.gradient == Gradient.ALL_TIES and pooling.reduction not in EXTREMUM_REDUCTIONS:
        reason = "applies only to max and min"
        raise make_invalid_argument_error("gradient", pooling.gradient, reason)
    elif any(math.lcm(axis.stride, axis.dilation) > validation.MAX_SIZE for axis in geometry.axes):
        reason = "and the stride have a least common multiple above 2**62"
        raise make_invalid_argument_error("dilation", pooling.dilation, reason)
