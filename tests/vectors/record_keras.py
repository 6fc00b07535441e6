"""Record golden vectors from Keras's pooling layers, on the TensorFlow backend.

Install:  pip install keras==3.16.0 tensorflow-cpu==2.22.1
Run:      python record_keras.py SEED OUT.jsonl.gz

"op" is a class of ``keras.layers`` and "params" its keyword arguments. Each layer has the dtype of
its input.
"""

import math
import os
import random

import numpy as np
from case_format import create_argument_parser, write_cases
from record_tensorflow import Json, generate_input, generate_shape, record_case, tf

os.environ["KERAS_BACKEND"] = "tensorflow"  # Read on import.
import keras

CASE_COUNT = 160
INVALID_CASES: list[tuple[str, Json]] = [
    ("MaxPooling2D", {"pool_size": 0}),
    ("MaxPooling2D", {"pool_size": [2, 2, 2]}),
    ("MaxPooling2D", {"padding": "causal"}),
    ("MaxPooling2D", {"data_format": "NHWC"}),
    ("AveragePooling2D", {}),
    ("MaxPooling1D", {}),
]


def record_layer(rng: random.Random, op: str, params: Json, x: np.ndarray) -> Json:
    def run_layer(tensor):
        return getattr(keras.layers, op)(**params, dtype=x.dtype.name)(tensor)

    source = f"Keras {keras.__version__} on TensorFlow {tf.__version__} CPU"
    case = {"source": source, "op": op, "params": params}
    case = record_case(rng, case, run_layer, x, is_max="Max" in op)
    if op.startswith("Adaptive") and "grad_input" in case and has_unused_window_size(case):
        del case["grad_input"], case["grad_output"]
    return case


def has_unused_window_size(case: Json) -> bool:
    """Return whether the larger of the two windows that an adaptive layer pools exceeds its input.

    That pooling's output is empty, and its gradient is uninitialized memory.
    """
    spatial_axes = slice(2, None) if "data_format" in case["params"] else slice(1, -1)
    sizes = zip(*(case[key]["shape"][spatial_axes] for key in ("input", "output")), strict=True)
    return any(math.ceil(size / output_size) >= size for size, output_size in sizes)


def generate_sizes(rng: random.Random, rank: int) -> int | list[int]:
    sizes = [rng.choice([1, 2, 2, 3, 3, 4]) for _ in range(rank)]
    return rng.choice([sizes[0], sizes])


def generate_case(rng: random.Random) -> Json:
    prefix, reduction = (
        rng.choice([""] * 4 + ["Global", "Adaptive"]),
        rng.choice(["Max", "Average"]),
    )
    rank, is_channels_first = rng.choice([1, 2, 2, 3]), rng.random() < 0.3
    params: Json = {"data_format": "channels_first"} if is_channels_first else {}
    if prefix == "Global":
        params["keepdims"] = rng.random() < 0.6
    elif prefix == "Adaptive":
        params["output_size"] = generate_sizes(rng, rank)
    else:
        if reduction == "Average" or rng.random() < 0.9:
            params["pool_size"] = generate_sizes(rng, rank)
        if rng.random() < 0.7:
            params["strides"] = generate_sizes(rng, rank)
        params |= rng.choice([{}, {"padding": "valid"}, {"padding": "same"}, {"padding": "same"}])
    dtypes = ["float32"] * 12 + ["float16", "float64"] + ["int32"] * (reduction == "Max")
    x = generate_input(rng, generate_shape(rng, rank, is_channels_first), rng.choice(dtypes))
    return record_layer(rng, f"{prefix}{reduction}Pooling{rank}D", params, x)


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    rng = random.Random(args.seed)
    cases = [generate_case(rng) for _ in range(CASE_COUNT - len(INVALID_CASES))]
    for op, params in INVALID_CASES:
        cases.append(record_layer(rng, op, params, generate_input(rng, [1, 4, 4, 1], "float32")))
        assert "error" in cases[-1], cases[-1]
    write_cases(args.output, "keras", cases)


if __name__ == "__main__":
    main()
