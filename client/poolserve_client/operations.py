"""The public operations. The local API and both clients inherit them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy.typing as npt

from .arrays import as_dense_array, as_host_array, check_tensor
from .core import validation
from .core.descriptor import OutputSize, Padding, Quantization, Sizes
from .core.dtypes import DTYPE_NAMES, Array, Shape, get_dtype_name
from .descriptor_cache import get_descriptor
from .job import SIGNATURES, Job, Operation, Pooling, create_job
from .layers import Layer, as_pooling

ArrayResult = TypeVar("ArrayResult")  # An array, or an awaitable of one.
PairResult = TypeVar("PairResult")
# A call's non-array arguments: the operation, the pooling, unpool's `shape`, and the device.
CallOptions = tuple[Operation, Pooling, Shape | None, str]

OPERATIONS = (
    "max_pool",
    "min_pool",
    "avg_pool",
    "sum_pool",
    "l2_pool",
    "lp_pool",
    "pool",
    "pool_masked",
    "pool_with_indices",
    "pool_backward",
    "pool_backward_with_indices",
    "unpool",
    "unpool_backward",
)


def output_shape(shape: Sequence[int], pooling: Pooling, dtype: npt.DTypeLike = "float32") -> Shape:
    """Return the output shape of `pooling` for an input of `shape` and `dtype`.

    It needs no data and no server. It raises the same InvalidArgumentError or LimitExceededError
    as the operation would. A batch size of -1 or None is read as 1.
    """
    pooling, sizes = as_pooling("pooling", pooling), validation.parse_input_shape(shape)
    is_unpooling = isinstance(pooling, Layer) and pooling.is_unpooling
    operation = Operation.UNPOOL if is_unpooling else Operation.POOL
    return create_job(operation, pooling, sizes, get_dtype_name(dtype)).outputs[0].shape


class Operations(ABC, Generic[ArrayResult, PairResult]):
    """The pooling API. A subclass implements `_execute` to run a validated job."""

    @abstractmethod
    def _execute(self, job: Job, inputs: tuple[Any, ...], out: Any) -> Any:
        """Run `job`, and return its output, or a tuple if it has two."""

    def _run(self, options: CallOptions, values: tuple[Any, ...], out: Any) -> Any:
        """Validate and run a call on the caller's arrays. Every public operation calls this."""
        return self._execute(*prepare_host_call(options, values), out)

    def max_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        nan: str = "propagate",
        quantization: Quantization | None = None,
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the maximum of each window.

        Args:
            x: The input: a NumPy array, a DLPack tensor or a nested list.
            window: The window size, as a scalar or per spatial axis. None selects global
                pooling, or adaptive pooling if `output_size` is set.
            stride: The step between windows. Defaults to `window`.
            padding: A scalar, a value or (begin, end) pair per axis, "same", "same_lower"
                or "valid".
            dilation: The step between the taps of a window.
            rounding: "floor", or "ceil" to keep a partial last window that starts in the input.
            output_size: The spatial shape of the output.
            layout: "channels_first", "channels_last", or axis letters such as "NHWC".
            nan: "propagate", or "ignore" to skip NaN elements.
            quantization: The scales and zero points of 8- or 16-bit integer data.
            clamp: The (low, high) bounds of the output.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The pooled array, with the dtype and layout of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        pooling = get_descriptor("max", *common_args, nan=nan, quantization=quantization)
        return self.pool(x, pooling, out=out, device=device)

    def min_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        nan: str = "propagate",
        quantization: Quantization | None = None,
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the minimum of each window. The arguments and errors are those of `max_pool`."""
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        pooling = get_descriptor("min", *common_args, nan=nan, quantization=quantization)
        return self.pool(x, pooling, out=out, device=device)

    def sum_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the sum of each window. The arguments and errors are those of `max_pool`.

        The sum of any integer dtype is int64, and saturates.
        """
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        return self.pool(x, get_descriptor("sum", *common_args), out=out, device=device)

    def avg_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        count_padding: bool = False,
        divisor: int | None = None,
        quantization: Quantization | None = None,
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the mean of each window.

        Args:
            count_padding: Whether padding elements count in the divisor.
            divisor: A fixed divisor, in place of the element count.
            quantization: The scales and zero points of 8- or 16-bit integer data.
            x, window, stride, padding, dilation, rounding, output_size, layout, clamp, out,
                device: As for `max_pool`.

        Returns:
            The pooled array, with the dtype and layout of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        pooling = get_descriptor(
            "average",
            *common_args,
            count_padding=count_padding,
            divisor=divisor,
            quantization=quantization,
        )
        return self.pool(x, pooling, out=out, device=device)

    def l2_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        count_padding: bool = False,
        quantization: Quantization | None = None,
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the root mean square of each window.

        Args:
            count_padding: Whether padding elements count in the divisor.
            quantization: The scales and zero points of 8- or 16-bit integer data.
            x, window, stride, padding, dilation, rounding, output_size, layout, clamp, out,
                device: As for `max_pool`.

        Returns:
            The pooled array, with the dtype and layout of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        pooling = get_descriptor(
            "l2", *common_args, count_padding=count_padding, quantization=quantization
        )
        return self.pool(x, pooling, out=out, device=device)

    def lp_pool(
        self,
        x: Any,
        window: Sizes | None = None,
        *,
        p: float = 2.0,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        rounding: str = "floor",
        output_size: OutputSize | None = None,
        layout: str = "channels_first",
        clamp: Sequence[float] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute sum(|x| ** p) ** (1 / p) over each window.

        Args:
            p: The exponent. inf and -inf select the largest and smallest magnitude.
            x, window, stride, padding, dilation, rounding, output_size, layout, clamp, out,
                device: As for `max_pool`.

        Returns:
            The pooled array, with the dtype and layout of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        common_args = window, stride, padding, dilation, rounding, output_size, layout, clamp
        return self.pool(x, get_descriptor("lp", *common_args, p=p), out=out, device=device)

    def pool(
        self, x: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> ArrayResult:
        """Pool `x` as `pooling` specifies.

        Args:
            x: The input: a NumPy array, a DLPack tensor or a nested list.
            pooling: A `Descriptor` or a `Layer`.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The pooled array, with the dtype and layout of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.POOL, pooling, None, device
        return self._run(options, (x,), out)  # type: ignore[no-any-return]

    def pool_masked(
        self, x: Any, mask: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> ArrayResult:
        """Pool the elements of `x` whose `mask` is true. The others are absent from every window.

        Args:
            x: The input: a NumPy array, a DLPack tensor or a nested list.
            mask: Booleans or integers, with the shape of `x` less its channel axis.
            pooling: A `Descriptor` or a `Layer`.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The pooled array, or `out` if it is passed. A fully masked window is an empty one.

        Raises:
            InvalidArgumentError: An argument is invalid.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.POOL_MASKED, pooling, None, device
        return cast(ArrayResult, self._run(options, (x, mask), out))

    def pool_with_indices(self, x: Any, pooling: Pooling, *, device: str = "auto") -> PairResult:
        """Compute the maximum or minimum of each window, and its index.

        Args:
            x: The input: a NumPy array, a DLPack tensor or a nested list.
            pooling: A `Descriptor` or a `Layer`.
            device: "auto", "cpu" or "cuda".

        Returns:
            (y, indices). The indices are int64, in the index space of `pooling`.

        Raises:
            InvalidArgumentError: An argument is invalid, or the reduction is not max or min.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        return cast(
            PairResult, self._run((Operation.POOL_WITH_INDICES, pooling, None, device), (x,), None)
        )

    def pool_backward(
        self, x: Any, grad_y: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> ArrayResult:
        """Compute the gradient of `pool` with respect to `x`.

        Args:
            x: The input: a NumPy array, a DLPack tensor or a nested list.
            grad_y: The gradient with respect to the pooled output.
            pooling: A `Descriptor` or a `Layer`.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The gradient, with the shape and dtype of `x`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid, `x` is not float, or `clamp` is set.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.POOL_BACKWARD, pooling, None, device
        return cast(ArrayResult, self._run(options, (x, grad_y), out))

    def pool_backward_with_indices(
        self,
        grad_y: Any,
        indices: Any,
        pooling: Pooling,
        *,
        shape: Sequence[int],
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Compute the gradient of a maximum from its saved indices, without the input.

        Args:
            grad_y: The gradient with respect to the pooled output.
            indices: The indices from `pool_with_indices`, of any integer dtype.
            pooling: A `Descriptor` or a `Layer`.
            shape: The shape of the input.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The gradient, with `shape` and the dtype of `grad_y`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid, or an index is out of range.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.POOL_BACKWARD_WITH_INDICES, pooling, _parse_shape(shape), device
        return cast(ArrayResult, self._run(options, (grad_y, indices), out))

    def unpool(
        self,
        y: Any,
        indices: Any,
        pooling: Pooling,
        *,
        shape: Sequence[int] | None = None,
        out: Any = None,
        device: str = "auto",
    ) -> ArrayResult:
        """Scatter each element of `y` to its index in a zero-filled array.

        Args:
            y: The pooled values.
            indices: The indices from `pool_with_indices`, of any integer dtype.
            pooling: A `Descriptor` or a `Layer`.
            shape: The output shape. Defaults to the shape that the windows cover exactly.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The unpooled array, with the dtype of `y`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid, or an index is out of range.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.UNPOOL, pooling, None if shape is None else _parse_shape(shape), device
        return cast(ArrayResult, self._run(options, (y, indices), out))

    def unpool_backward(
        self, grad_x: Any, indices: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> ArrayResult:
        """Compute the gradient of `unpool`: gather `grad_x` at `indices`.

        Args:
            grad_x: The gradient with respect to the output of `unpool`.
            indices: The indices from `pool_with_indices`, of any integer dtype.
            pooling: A `Descriptor` or a `Layer`.
            out: A writable array with the output's shape and dtype.
            device: "auto", "cpu" or "cuda".

        Returns:
            The gradient, with the shape of `indices`, or `out` if it is passed.

        Raises:
            InvalidArgumentError: An argument is invalid, or an index is out of range.
            PoolError: A limit is exceeded, or the device or the server fails.
        """
        options = Operation.UNPOOL_BACKWARD, pooling, None, device
        return cast(ArrayResult, self._run(options, (grad_x, indices), out))

    output_shape = staticmethod(output_shape)


def prepare_call(
    options: CallOptions, values: Sequence[Any], import_array: Callable[[str, Any], Any]
) -> tuple[Job, list[Any]]:
    """Validate a call. Return its job, and `import_array(name, value)` for each input."""
    operation, pooling, other_shape, device = options
    pooling = as_pooling("pooling", pooling)
    first_input, *other_inputs = arrays = list(map(import_array, SIGNATURES[operation][0], values))
    if operation is Operation.UNPOOL_BACKWARD:
        other_shape = other_inputs[0].shape
    dtype = DTYPE_NAMES.get(first_input.dtype) or get_dtype_name(first_input.dtype)
    job = create_job(operation, pooling, first_input.shape, dtype, other_shape, device)
    if other_inputs:
        check_tensor(job.inputs[1], other_inputs[0])
    return job, arrays


def prepare_host_call(options: CallOptions, values: Sequence[Any]) -> tuple[Job, tuple[Array, ...]]:
    """Validate a call on host arrays. Return its job, and its inputs in C order."""
    job, arrays = prepare_call(options, values, as_host_array)
    return job, tuple(map(as_dense_array, job.inputs, arrays))


def _parse_shape(shape: Sequence[int]) -> Shape:
    return validation.parse_ints("shape", validation.freeze_value(shape), minimum=0)
