"""The PyTorch baseline, on the CPU or a GPU."""

import functools

import torch


def create_call(case, input_bytes, compile=lambda function: function):
    """Return a function that runs `case`. `input_bytes` is the input viewed as uint8.

    The gradient of a max pool includes its forward pass, because `pool_backward` takes no indices.
    """
    functional, rank = torch.nn.functional, len(case.shape) - 2
    tensor = input_bytes.view(getattr(torch, case.dtype))
    tensor = tensor.movedim(-1, 1) if case.channels_last else tensor
    op_prefix = {"max": "max", "average": "avg"}.get(case.reduction, "lp")
    if case.window is None:
        op = functools.partial(
            getattr(functional, f"adaptive_{op_prefix}_pool{rank}d"),
            output_size=case.output_size or 1,
        )
    else:
        op_params = {
            "max": {"padding": case.padding, "dilation": case.dilation},
            "avg": {"padding": case.padding, "count_include_pad": False},
            "lp": {"norm_type": case.p},
        }[op_prefix]
        window_params = {"kernel_size": case.window, "stride": case.stride, "ceil_mode": case.ceil}
        op = functools.partial(
            getattr(functional, f"{op_prefix}_pool{rank}d"), **window_params, **op_params
        )
    if case.operation.startswith("unpool"):
        y, indices = op(tensor, return_indices=True)
        if case.operation == "unpool_backward":  # This is what autograd runs.
            return functools.partial(
                compile(torch.gather), tensor.flatten(2), 2, indices.flatten(2)
            )
        return functools.partial(compile(functional.max_unpool2d), y, indices, case.window)
    if case.operation == "pool_with_indices":
        op = functools.partial(op, return_indices=True)
    op = compile(op)
    if case.operation == "pool_backward":
        y = op(tensor.requires_grad_())
        grad_y = torch.ones_like(y)
        forward = functools.partial(op, tensor) if op_prefix == "max" else lambda: y
        return lambda: torch.autograd.grad(forward(), tensor, grad_y, retain_graph=True)
    return functools.partial(op, tensor)
