"""Pools in eager mode without PyTorch's dispatcher, where nothing would observe the operators.

Dispatching an operator that is written in Python takes several times as long as a small kernel.
"""

from typing import Any

import torch
from torch import Tensor

from ..job import Operation
from . import operators
from .executors import get_executor
from .kernels import Kernel, create_kernel
from .registration import is_transform_active

MAX_PLANS = 1024
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_get_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_plain_call(x: Any) -> bool:
    """Return whether `x` is an ordinary tensor with data, and no mode or tracer is active."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or _get_dynamo_callback()  # Dynamo would trace the NumPy code of the kernels.
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or is_transform_active()
        or torch._C._functorch.is_legacy_batchedtensor(x)
    )


def pool(x: Tensor, pooling: str, executor: str, return_indices: bool) -> Any:
    """Like `operators.pool`, for an `x` that passes `is_plain_call`."""
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    key = pooling, executor, return_indices, needs_gradient, x.shape, x.stride(), x.dtype, x.device
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(x, pooling, executor, return_indices, needs_gradient)
    return _apply_pooling(x, plan) if needs_gradient else plan.run_forward(x)


class _Plan:
    """The kernels for inputs with the shape, strides, dtype and device of `x`."""

    def __init__(
        self, x: Tensor, pooling: str, executor: str, return_indices: bool, needs_gradient: bool
    ) -> None:
        self.pooling, self.executor, self.shape = pooling, executor, x.shape
        self.saves_indices = needs_gradient and operators.should_save_indices(x, pooling, executor)
        self.is_linear = needs_gradient and operators.get_gradient_plan(x, pooling).is_linear
        self.return_indices = return_indices
        has_indices = return_indices or self.saves_indices
        operation = Operation.POOL_WITH_INDICES if has_indices else Operation.POOL
        self.run_forward = create_kernel(operation, x, x.dtype, pooling, executor)
        self.run_backward: Kernel
        if self.saves_indices:
            operation = Operation.POOL_BACKWARD_WITH_INDICES
            self.run_backward = create_kernel(operation, x, x.dtype, pooling, executor, x.shape)
        elif needs_gradient:
            self.run_backward = operators.create_backward_kernel(x, pooling, executor)


class PoolservePooling(torch.autograd.Function):  # type: ignore[misc]
    """The name of this class appears in `grad_fn` and in profiles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: _Plan) -> Any:
        output = plan.run_forward(x)
        ctx.plan, ctx.executor = plan, get_executor(plan.executor)
        if plan.return_indices:
            ctx.set_materialize_grads(False)
        if plan.saves_indices:
            ctx.save_for_backward(output[1])
            return output if plan.return_indices else output[0]
        ctx.save_for_backward(x.data if plan.is_linear else x)
        return output

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_indices: None = None) -> Any:
        (saved,), plan = ctx.saved_tensors, ctx.plan
        if torch.is_grad_enabled() or not is_plain_call(grad_y):
            arguments = plan.pooling, plan.executor, plan.shape
            return operators.compute_input_gradient(grad_y, saved, *arguments), None
        if plan.saves_indices:
            return plan.run_backward(grad_y, saved), None
        return plan.run_backward(saved, grad_y), None


_plans: dict[tuple[object, ...], _Plan] = {}
# `Function.apply` adds only support for torch.func to this method of its base class.
_apply_pooling = super(torch.autograd.Function, PoolservePooling).apply
