"""One custom operator for each `Operation`, with its gradient.

Each takes its tensors, the serialized pooling, the executor's name and, if it scatters, a shape.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.descriptor import LINEAR_REDUCTIONS, Descriptor
from ..core.dtypes import Shape
from ..core.errors import InvalidArgumentError
from ..job import SIGNATURES, Device, Operation, create_job
from . import kernels
from .executors import get_executor
from .registration import Function, define_operator, is_transform_active
from .serialization import parse_pooling, serialize_pooling
from .shapes import SymbolicShape, get_shape_hint

Gradients = tuple[Tensor | None, ...]  # One for each argument of an operator.


class GradientPlan(NamedTuple):
    descriptor: Descriptor
    is_linear: bool
    has_indices: bool  # Whether the gradient can be computed from the indices alone.


def pool(x: Tensor, pooling: str, executor: str, return_indices: bool) -> Any:
    """Return y or (y, indices), from the operator that has the fastest gradient."""
    if return_indices:
        return pool_forward_with_indices(x, pooling, executor)
    if x.requires_grad and torch.is_grad_enabled() and should_save_indices(x, pooling, executor):
        return pool_forward_with_indices(x, pooling, executor)[0]
    return pool_forward(x, pooling, executor)


def compute_input_gradient(
    grad_y: Tensor | None, saved: Tensor, pooling: str, executor: str, shape: SymbolicShape
) -> Tensor | None:
    """Return the gradient of an input of `shape`. `saved` is that input, or else the indices."""
    if grad_y is None:
        return None
    if saved.is_floating_point():
        return pool_backward(saved, grad_y, pooling, executor)
    return pool_backward_with_indices(grad_y, saved, pooling, executor, shape)


def should_save_indices(x: Tensor, pooling: str, executor: str) -> bool:
    """Return whether the gradient of `pooling` is fastest from saved indices.

    On a GPU it is not, since the call would wait for the device to validate them.
    """
    return not kernels.is_resident(x, executor) and get_gradient_plan(x, pooling).has_indices


def get_gradient_plan(x: Tensor, pooling: str) -> GradientPlan:
    """Return how `pooling` is differentiated on `x`. This adds no guard on a symbolic size."""
    return _create_gradient_plan(pooling, get_shape_hint(x.shape), x.dtype)


@functools.lru_cache(maxsize=1024)
def _create_gradient_plan(text: str, shape: Shape, torch_dtype: torch.dtype) -> GradientPlan:
    pooling, dtype = parse_pooling(text), kernels.get_torch_dtype_name(torch_dtype)
    job = create_job(Operation.POOL, pooling, shape, dtype, None, Device.AUTO)
    descriptor, pooled_shape = job.pooling, job.outputs[0].shape
    # Counted padding has no index, and another `missing_index` may equal a valid one.
    has_indices = descriptor.missing_index == -1 and not descriptor.count_padding
    if has_indices:
        operation = Operation.POOL_BACKWARD_WITH_INDICES
        try:
            create_job(operation, pooling, pooled_shape, dtype, shape, Device.AUTO)
        except InvalidArgumentError:
            has_indices = False
    is_linear = descriptor.reduction in LINEAR_REDUCTIONS and descriptor.clamp is None
    return GradientPlan(descriptor, is_linear, has_indices)


def _serialize_variant(x: Tensor, pooling: str, **changes: Any) -> str:
    """Return the descriptor of `pooling` on `x`, with `changes`. It specializes a symbolic size."""
    descriptor = _create_gradient_plan(pooling, tuple(map(int, x.shape)), x.dtype).descriptor
    return serialize_pooling(dataclasses.replace(descriptor, **changes))


def create_backward_kernel(x: Tensor, pooling: str, executor: str) -> kernels.Kernel:
    """Return the kernel of POOL_BACKWARD, extended to differentiate a `clamp` as PyTorch does."""
    clamp = get_gradient_plan(x, pooling).descriptor.clamp
    if clamp is None:
        return kernels.create_kernel(Operation.POOL_BACKWARD, x, x.dtype, pooling, executor)
    unclamped_pooling = _serialize_variant(x, pooling, clamp=None)
    run_forward, run_backward = (
        kernels.create_kernel(operation, x, x.dtype, unclamped_pooling, executor)
        for operation in (Operation.POOL, Operation.POOL_BACKWARD)
    )

    def run_clamped_backward(x: Tensor, grad_y: Tensor) -> Any:
        y, (low, high) = run_forward(x), clamp
        return run_backward(x, torch.where((y >= low) & (y <= high), grad_y.detach(), 0))

    return run_clamped_backward


def _save_arguments(ctx: Any, pooling: str, executor: str, *tensors: Tensor) -> None:
    ctx.arguments = pooling, executor
    ctx.executor = get_executor(executor)  # Keeps a client alive until the backward pass.
    ctx.save_for_backward(*tensors)


def _setup_pool(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, pooling, executor = inputs
    ctx.set_materialize_grads(False)  # Autograd would fill a gradient for the indices.
    ctx.shape = x.shape
    if type(output) is tuple and should_save_indices(x, pooling, executor):
        _save_arguments(ctx, pooling, executor, output[1])
    else:  # `x.data` has its own version counter, so `x` may then be modified in place.
        is_unused = get_gradient_plan(x, pooling).is_linear and not is_transform_active()
        _save_arguments(ctx, pooling, executor, x.data if is_unused else x)


def _differentiate_pool(ctx: Any, grad_y: Tensor | None, grad_indices: None = None) -> Gradients:
    (saved,), (pooling, executor) = ctx.saved_tensors, ctx.arguments
    return compute_input_gradient(grad_y, saved, pooling, executor, ctx.shape), None, None


def _setup_pool_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, _, pooling, executor = inputs
    _save_arguments(ctx, pooling, executor, x)


def _differentiate_pool_backward(ctx: Any, gradient: Tensor) -> Gradients:
    (x,), (pooling, executor) = ctx.saved_tensors, ctx.arguments
    plan = get_gradient_plan(x, pooling)
    if plan.is_linear:
        result = pool_forward(gradient, _serialize_variant(x, pooling, empty=0), executor)
    elif plan.has_indices:
        _, indices = pool_forward_with_indices(x.detach(), pooling, executor)
        result = unpool_backward(gradient, indices, pooling, executor)
    else:
        message = f"pooling={parse_pooling(pooling)}: the second derivative is not implemented"
        raise NotImplementedError(message)
    return None, result, None, None


def _setup_indexed(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    values, indices, pooling, executor, *_ = inputs
    ctx.shape = values.shape
    _save_arguments(ctx, pooling, executor, indices)


def _differentiate_scatter(ctx: Any, gradient: Tensor) -> Gradients:
    return unpool_backward(gradient, *ctx.saved_tensors, *ctx.arguments), None, None, None, None


def _differentiate_gather(ctx: Any, gradient: Tensor) -> Gradients:
    result = pool_backward_with_indices(gradient, *ctx.saved_tensors, *ctx.arguments, ctx.shape)
    return result, None, None, None


def _define_operator(
    name: str,
    operation: Operation,
    setup_context: Function,
    backward: Function,
    *,
    has_shape: bool = False,
    kernel: Function | None = None,
) -> Function:
    input_names, output_names = SIGNATURES[operation]
    input_count = len(input_names)
    parameters = [f"Tensor {name}" for name in input_names] + ["str pooling", "str executor"]
    parameters += ["SymInt[]? shape"] * has_shape

    def call_kernel(function: Function, *args: Any) -> Any:
        return function(operation, args[:input_count], *args[input_count:])

    return define_operator(
        name,
        f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(output_names))})",
        kernel or functools.partial(call_kernel, kernels.run_kernel),
        functools.partial(call_kernel, kernels.allocate_outputs),
        setup_context,
        backward,
    )


pool_forward = _define_operator("pool_forward", Operation.POOL, _setup_pool, _differentiate_pool)
pool_forward_with_indices = _define_operator(
    "pool_forward_with_indices", Operation.POOL_WITH_INDICES, _setup_pool, _differentiate_pool
)
pool_backward = _define_operator(
    "pool_backward",
    Operation.POOL_BACKWARD,
    _setup_pool_backward,
    _differentiate_pool_backward,
    kernel=lambda x, grad_y, *arguments: create_backward_kernel(x, *arguments)(x, grad_y),
)
pool_backward_with_indices = _define_operator(
    "pool_backward_with_indices",
    Operation.POOL_BACKWARD_WITH_INDICES,
    _setup_indexed,
    _differentiate_scatter,
    has_shape=True,
)
unpool_forward = _define_operator(
    "unpool_forward", Operation.UNPOOL, _setup_indexed, _differentiate_scatter, has_shape=True
)
unpool_backward = _define_operator(
    "unpool_backward", Operation.UNPOOL_BACKWARD, _setup_indexed, _differentiate_gather
)
