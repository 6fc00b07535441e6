"""Record golden vectors from PaddlePaddle's pooling functions (CPU).

Install:  pip install paddlepaddle==3.3.1 setuptools
Run:      python record_paddle.py SEED OUT.jsonl.gz

"op" is a function of ``paddle.nn.functional`` and "params" its keyword arguments.
"""

import inspect
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from case_format import create_argument_parser, encode_array, write_cases
from random_values import sample_distribution

Json = dict[str, Any]
CaseSpec = tuple[str, Json, list[int], str]  # op, params, input shape, reason for an error

INVALID_CASES: list[tuple[str, Json, str]] = [
    ("max_pool2d", {"padding": "VALID", "ceil_mode": True}, "VALID with ceil_mode"),
    ("max_pool2d", {"return_mask": True, "data_format": "NHWC"}, "mask with NHWC"),
    ("max_pool2d", {"return_mask": True, "padding": [0, 1, 0, 1]}, "mask with asymmetric padding"),
    ("max_pool2d", {"stride": 0}, "zero stride"),
    ("max_pool2d", {"padding": "FULL"}, "unknown padding name"),
    ("max_pool2d", {"data_format": "CHWN"}, "unknown layout"),
    ("avg_pool2d", {"kernel_size": 0}, "zero kernel"),
    ("avg_pool2d", {"kernel_size": 9, "stride": 1}, "negative output size"),
    ("avg_pool2d", {"padding": [1, 1, 1]}, "padding of length three"),
    ("avg_pool2d", {"padding": [[1, 1], [0, 0], [0, 0], [0, 0]]}, "padding on the batch axis"),
    ("lp_pool2d", {"norm_type": 0}, "zero norm_type"),
]


def collapse_uniform(sizes: list[int]) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def generate_padding(
    rng: random.Random, kernel: list[int], is_channels_last: bool, return_mask: bool
) -> Any:
    limits = [k + (rng.random() < 0.1) for k in kernel]  # The padding may equal the kernel.
    spatial = [[rng.randrange(limit), rng.randrange(limit)] for limit in limits]
    forms = [0, 0, "SAME", "VALID"] + [collapse_uniform([begin for begin, _ in spatial])] * 4
    if not return_mask:
        nested = [[0, 0], *spatial, [0, 0]] if is_channels_last else [[0, 0], [0, 0], *spatial]
        forms += ["SAME", nested] + [[pad for pair in spatial for pad in pair]] * 2
    return rng.choice(forms)


def generate_spec(rng: random.Random, rank: int) -> CaseSpec:
    family = rng.choices(
        ["max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool"],
        [30, 40, 16 if rank < 3 else 0, 8, 6],
    )[0]
    op = f"{family}{rank}d"
    param_names = inspect.signature(getattr(paddle.nn.functional, op)).parameters
    batch_size, channels, input_sizes = (
        rng.choice([1, 1, 2]),
        rng.randint(1, 3),
        [rng.randint(1, (14, 8, 5)[rank - 1]) for _ in range(rank)],
    )
    return_mask = "max" in op and rng.random() < 0.45
    is_channels_last = not return_mask and "data_format" in param_names and rng.random() < 0.35
    params: Json = {}
    if family == "lp_pool":
        params["norm_type"] = rng.choice([2, 2, 2, 2, 2, 2.0, 1, 3, 4])
    if op.startswith("adaptive"):
        output_sizes = [rng.choice([None, 1, 2, 3, 3, 4, 5, 7]) for _ in input_sizes]
        params["output_size"] = rng.choice([1, 3, output_sizes, output_sizes, output_sizes])
        if rank == 1:
            params["output_size"] = output_sizes[0] or 1
    else:
        kernel = [rng.randint(1, min(5, extent + 1)) for extent in input_sizes]
        params["kernel_size"] = collapse_uniform(kernel)
        if rng.random() < 0.85:
            params["stride"] = collapse_uniform(
                [rng.choice([1, 2, 2, 3, 3, 4]) for _ in input_sizes]
            )
        if padding := generate_padding(rng, kernel, is_channels_last, return_mask):
            params["padding"] = padding
        if padding != "VALID" and rng.random() < 0.4:
            params["ceil_mode"] = True
    if family == "avg_pool":
        params |= rng.choice([{}, {"exclusive": True}, {"exclusive": False}, {"exclusive": False}])
        if "divisor_override" in param_names and rng.random() < 0.2:
            params["divisor_override"] = rng.choice([1, 2, 3, 7, 2.5])
    if return_mask:
        params["return_mask"] = True
    if is_channels_last:
        params["data_format"] = ("NLC", "NHWC", "NDHWC")[rank - 1]
    return (
        op,
        params,
        [batch_size, *input_sizes, channels]
        if is_channels_last
        else [batch_size, channels, *input_sizes],
        "negative output size",
    )


def generate_specs(rng: random.Random) -> Iterator[CaseSpec]:
    for _ in range(250):
        yield generate_spec(rng, 2)
    for op, params, reason in INVALID_CASES:
        yield op, {"kernel_size": 2} | params, [1, 2, rng.randint(3, 5), rng.randint(3, 5)], reason
    for rank in (1, 3) * 60:
        yield generate_spec(rng, rank)


def has_empty_window(op: str, params: Json, shape: list[int]) -> bool:
    """Max-pool a tensor of ones over the same windows: only an empty window differs from 1."""
    if op.startswith("adaptive"):
        return False
    window_params = ["kernel_size", "stride", "padding", "ceil_mode", "data_format", "return_mask"]
    if params.get("data_format") == "NLC":  # max_pool1d has no data_format.
        window_params.remove("data_format")
        shape = [shape[0], shape[2], shape[1]]
        if isinstance(padding := params.get("padding"), list) and isinstance(padding[0], list):
            params = params | {"padding": padding[1]}
    y = getattr(paddle.nn.functional, f"max_pool{len(shape) - 2}d")(
        paddle.ones(shape), **{key: params[key] for key in window_params if key in params}
    )
    return bool(((y[0] if params.get("return_mask") else y).numpy() != 1).any())


def run_op(rng: random.Random, op: str, params: Json, x: np.ndarray) -> dict[str, np.ndarray]:
    input_tensor = paddle.to_tensor(x, stop_gradient=False)
    y = getattr(paddle.nn.functional, op)(input_tensor, **params)
    result = {}
    if params.get("return_mask"):
        y, indices = y
        result["indices"] = indices.numpy()
    result["output"] = y.numpy()
    # A window with no selected element has index -1, at which backward writes out of bounds.
    uses_indices = "indices" in result or op.startswith("adaptive_max")
    is_backward_unsafe = uses_indices and (result["output"] == np.finfo(np.float32).min).any()
    if rng.random() < 0.37 and not is_backward_unsafe:
        result["grad_output"] = sample_distribution(rng, list(y.shape), "eighths", x.dtype.name)
        y.backward(paddle.to_tensor(result["grad_output"]))
        result["grad_input"] = input_tensor.grad.numpy()
    return result


def record_case(rng: random.Random, spec: CaseSpec) -> Json:
    op, params, shape, reason = spec
    distribution = rng.choice(["eighths"] * 7 + ["negative", "ties", "inexact"] * 2 + ["nonfinite"])
    x = sample_distribution(
        rng, shape, distribution, "float64" if rng.random() < 0.15 else "float32"
    )
    case: Json = {
        "source": f"PaddlePaddle {paddle.__version__} (CPU)",
        "op": op,
        "params": params,
        "input": encode_array(x),
    }
    try:
        result = run_op(rng, op, params, x)
    except (ValueError, RuntimeError):
        return case | {"error": reason}
    case |= {key: encode_array(array) for key, array in result.items()}
    is_empty = has_empty_window(op, params, shape)
    checked_arrays = [x] if is_empty else [x, *result.values()]
    flags = {
        "nonfinite": not all(np.isfinite(array).all() for array in checked_arrays),
        "empty-window": is_empty,
        # With a mask, "SAME" is accepted and then treated as padding=0.
        "upstream-bug": "indices" in result and params.get("padding") == "SAME",
    }
    tags = [tag for tag, applies in flags.items() if applies]
    return case | {"tags": tags} if tags else case


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    paddle.set_device("cpu")
    rng = random.Random(args.seed)
    write_cases(args.output, "paddle", [record_case(rng, spec) for spec in generate_specs(rng)])


if __name__ == "__main__":
    main()
