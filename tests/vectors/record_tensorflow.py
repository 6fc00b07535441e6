"""Record golden vectors from the CPU kernels of TensorFlow's `tf.nn`, without oneDNN.

Install:  pip install tensorflow-cpu==2.22.1
Run:      python record_tensorflow.py SEED OUT.jsonl.gz

"op" is a function of ``tf.nn`` and "params" its keyword arguments. These kernels support only
channels last, so a channels-first case is computed by XLA.
"""

import functools
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from case_format import create_argument_parser, encode_array, write_cases
from random_values import sample_boundary_integers, sample_distribution

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Read on import. The default depends on the CPU.
import tensorflow as tf

Json = dict[str, Any]
CASE_COUNT = 240
DISTRIBUTIONS = ["eighths"] * 6 + ["negative", "ties", "inexact", "nonfinite"] * 2
# (op, parameters that override a valid 2x2 window)
INVALID_CASES: list[tuple[str, Json]] = [
    ("max_pool2d", {"ksize": 0}),
    ("max_pool2d", {"ksize": [2, 2, 2]}),
    ("max_pool2d", {"ksize": [2, 2, 2, 1]}),
    ("max_pool2d", {"padding": "FULL"}),
    ("max_pool2d", {"padding": [[0, 0], [2, 0], [0, 0], [0, 0]]}),
    ("max_pool2d", {"padding": [[0, 0], [-1, 0], [0, 0], [0, 0]]}),
    ("avg_pool2d", {"padding": [[0, 0], [1, 1], [1, 1], [0, 0]]}),
    ("avg_pool2d", {"ksize": 9}),
    ("max_pool_with_argmax", {"data_format": "NCHW"}),
    ("max_pool3d", {}),
]


def generate_input(rng: random.Random, shape: list[int], dtype: str) -> np.ndarray:
    if "int" in dtype:
        values = sample_boundary_integers(rng, int(np.prod(shape)), dtype)
        return np.array(values, dtype).reshape(shape)
    return sample_distribution(rng, shape, rng.choice(DISTRIBUTIONS), dtype)


def generate_shape(rng: random.Random, rank: int, is_channels_first: bool) -> list[int]:
    sizes = [rng.randint(1, (14, 8, 5)[rank - 1]) for _ in range(rank)]
    batch_size, channels = rng.choice([1, 1, 2]), rng.randint(1, 3)
    return [batch_size, channels, *sizes] if is_channels_first else [batch_size, *sizes, channels]


def record_case(
    rng: random.Random, case: Json, function: Callable[[Any], Any], x: np.ndarray, is_max: bool
) -> Json:
    """Return `case` with the input `x`, and the results or the error of `function` on it."""
    case = case | {"input": encode_array(x)}
    tensor, is_float = tf.constant(x), "float" in x.dtype.name
    try:
        with tf.GradientTape() as tape:
            if is_float:
                tape.watch(tensor)
            y = function(tensor)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        return case | {"error": type(error).__name__}
    if isinstance(y, tuple):
        y, case["indices"] = y[0], encode_array(y[1].numpy())
    case["output"] = encode_array(y.numpy())
    if is_float and not np.isfinite(x.astype(float)).all():
        # Only the kernel for 1-D and 2-D values treats NaN alike at every position of a window.
        is_ordered = is_max and ((x.ndim == 5 and "Global" not in case["op"]) or "indices" in case)
        return case | {"tags": ["nonfinite", "scan-order"] if is_ordered else ["nonfinite"]}
    # The 3-D kernels pad SAME by a negative amount, but their gradients do not.
    strides = case["params"].get("strides") or 1
    may_skip_input = x.ndim == 5 and np.max(strides) > 2
    has_gradient = x.dtype == np.float32 and y.shape.num_elements() and not may_skip_input
    if has_gradient and rng.random() < 0.4:
        grad_y = sample_distribution(rng, list(y.shape), "eighths")
        grad_x = tf.convert_to_tensor(tape.gradient(y, tensor, tf.constant(grad_y)))
        case |= {"grad_output": encode_array(grad_y), "grad_input": encode_array(grad_x.numpy())}
    return case


def record_op(rng: random.Random, op: str, params: Json, x: np.ndarray) -> Json:
    function = functools.partial(getattr(tf.nn, op), **params)
    source = f"TensorFlow {tf.__version__} CPU"
    if params.get("data_format", "").startswith("NC") and op != "max_pool_with_argmax":
        function, source = tf.function(function, jit_compile=True), f"{source}, XLA"
    is_max = "max" in params.get("pooling_type", op).lower()
    return record_case(rng, {"source": source, "op": op, "params": params}, function, x, is_max)


def generate_sizes(rng: random.Random, rank: int, is_channels_first: bool) -> int | list[int]:
    sizes = [rng.choice([1, 2, 2, 3, 3, 4]) for _ in range(rank)]
    full_sizes = [1, 1, *sizes] if is_channels_first else [1, *sizes, 1]
    return rng.choice([sizes[0], sizes[:1], sizes, sizes, full_sizes])


def generate_case(rng: random.Random) -> Json:
    name = rng.choices(["max_pool", "avg_pool", "pool", "max_pool_with_argmax"], [4, 4, 2, 1])[0]
    has_rank_suffix = name in ("max_pool", "avg_pool") and rng.random() < 0.7
    rank = 2 if name == "max_pool_with_argmax" else rng.choice([1, 2, 2, 2, 3])
    is_channels_first = has_rank_suffix and rank < 3 and rng.random() < 0.1
    params: Json = {"padding": rng.choice(["SAME", "VALID"])}
    if name == "pool":
        params["pooling_type"] = rng.choice(["MAX", "AVG"])
        params["window_shape"] = [rng.randint(1, 3) for _ in range(rank)]
        for field in rng.choice(
            [["strides"]] * 4 + [["dilations"]] * 4 + [["strides", "dilations"]]
        ):
            params[field] = [rng.randint(1, 2) for _ in range(rank)]
    else:
        params |= {
            key: generate_sizes(rng, rank, is_channels_first) for key in ("ksize", "strides")
        }
    if name == "max_pool_with_argmax":
        params["include_batch_in_index"] = rng.random() < 0.5
    if name == "max_pool" and rank < 3 and not is_channels_first and rng.random() < 0.35:
        params["ksize"] = [rng.randint(1, 4) for _ in range(rank)]
        pairs = [[rng.randrange(size), rng.randrange(size)] for size in params["ksize"]]
        params["padding"] = [[0, 0], *pairs, [0, 0]]
    dtypes = ["float32"] * 12 + ["float16", "float64", "bfloat16"]
    dtypes += ["int8", "uint8", "int32"] * ("max" in name)
    x = generate_input(rng, generate_shape(rng, rank, is_channels_first), rng.choice(dtypes))
    if rank == 3 and not has_rank_suffix:  # With the default, None, the eager gradient fails.
        params["data_format"] = "NDHWC"
    if is_channels_first:
        params |= {"data_format": "NC" + "HW"[-rank:], "padding": "SAME"}
        x = sample_distribution(rng, x.shape, "inexact")
    return record_op(rng, f"{name}{rank}d" if has_rank_suffix else name, params, x)


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    rng = random.Random(args.seed)
    cases = [generate_case(rng) for _ in range(CASE_COUNT - len(INVALID_CASES))]
    for op, overrides in INVALID_CASES:
        params = {"ksize": 2, "strides": 1, "padding": "VALID"} | overrides
        cases.append(record_op(rng, op, params, generate_input(rng, [2, 4, 4, 1], "float32")))
        assert "error" in cases[-1], cases[-1]
    write_cases(args.output, "tensorflow", cases)


if __name__ == "__main__":
    main()
