"""Registers operators with PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

Function = Callable[..., Any]


def define_operator(
    name: str,
    schema: str,
    kernel: Function,
    fake_kernel: Function,
    setup_context: Function,
    backward: Function,
) -> Function:
    """Register the custom operator `poolserve::name`, and return a function that calls it.

    The other parameters are those of `torch.library.custom_op` and of its `register_autograd`.
    """
    operator = torch.library.custom_op(
        f"poolserve::{name}",
        kernel,
        mutates_args=(),
        schema=schema,
        tags=[torch.Tag.cudagraph_unsafe],  # A kernel may compile, synchronize or call a server.
    )
    operator.register_fake(fake_kernel)
    operator.register_autograd(backward, setup_context=setup_context)
    # A custom operator's own gradient fails under torch.func, and drops a forward-mode tangent.
    members = {
        "forward": staticmethod(lambda *args: operator(*args)),
        "setup_context": staticmethod(setup_context),
        "backward": staticmethod(backward),
        "generate_vmap_rule": True,
    }
    autograd_function: Any = type(name, (torch.autograd.Function,), members)
    return lambda *args: (autograd_function.apply if is_transform_active() else operator)(*args)


def define_composite_operator(name: str, schema: str, function: Function) -> Function:
    """Register `function` as the operator `poolserve::name`, and return a function that calls it.

    `function` may only call other operators. A captured graph holds it as one node, so Dynamo does
    not trace its Python code, and an exported program still selects its operators at run time.
    """
    torch.library.define(f"poolserve::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"poolserve::{name}", "CompositeImplicitAutograd", function)
    operator = getattr(torch.ops.poolserve, name).default

    def call_operator(*args: Any) -> Any:
        is_traced = torch.compiler.is_compiling()
        return function(*args) if not is_traced and is_transform_active() else operator(*args)

    return call_operator


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
