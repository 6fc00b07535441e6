"""Record golden pooling vectors from the CPU execution provider of ONNX Runtime.

Install: pip install onnx==1.24.0 onnxruntime==1.32.0
Run:     ORT_DISABLE_TELEMETRY=1 python record_onnxruntime.py SEED OUTPUT.jsonl.gz

The cases have the format of record_onnx.py. They are not limited to nodes on which the runtime
follows the specification, and every result or error is the runtime's.
"""

import random

import numpy as np
import onnxruntime as ort
from case_format import create_argument_parser, encode_array, write_cases
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from record_onnx import (
    INVALID_CASES,
    OPS,
    RUNTIME_SOURCE,
    Array,
    Json,
    generate_input,
    get_opset,
    record_node,
    run_node,
)

CASE_COUNT = 200
RUNTIME_ERRORS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)
VALID_CEIL = {"auto_pad": "VALID", "ceil_mode": 1}
SAME_UPPER = {"auto_pad": "SAME_UPPER"}
# (spatial shape, attributes): one node for each deviation from the specification.
SPEC_DEVIATIONS: list[tuple[list[int], Json]] = [
    ([8, 8], {"kernel_shape": [3, 3], "strides": [2, 2], **VALID_CEIL}),
    ([8], {"kernel_shape": [1], "strides": [4], **SAME_UPPER}),
    ([5], {"kernel_shape": [2], "dilations": [2], **SAME_UPPER}),
    ([4], {"kernel_shape": [2], "strides": [4], "dilations": [2], **SAME_UPPER}),
    ([1], {"kernel_shape": [2], "strides": [2]}),
    ([4], {"kernel_shape": [2], "pads": [1, 1], "auto_pad": "VALID"}),
    ([4], {"kernel_shape": [1], "pads": [0, 1]}),
    ([2], {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}),
]


def record_case(op: str, params: Json, x: Array, has_indices: bool = False) -> Json:
    source = RUNTIME_SOURCE.replace("opset 22", f"opset {get_opset(RUNTIME_SOURCE, op)}")
    try:
        case = record_node(source, op, params, x, [], has_indices)
    except RUNTIME_ERRORS as error:
        case = {"source": source, "op": op, "params": params, "input": encode_array(x)}
        return case | {"error": type(error).__name__, "needs_indices": has_indices}
    if has_indices and (run_node(RUNTIME_SOURCE, op, params, np.ones_like(x), True)[0] != 1).any():
        case["tags"] = ["empty-window"]
    return case


def generate_attributes(rng: random.Random, op: str, rank: int) -> Json:
    kernel_shape = [rng.randint(1, 4) for _ in range(rank)]
    strides = [rng.randint(1, 4) for _ in range(rank)]
    auto_pad = rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    params: Json = {"kernel_shape": kernel_shape, "strides": strides, "auto_pad": auto_pad}
    if rng.random() < 0.35:
        params["dilations"] = [rng.randint(1, 3) for _ in range(rank)]
    if auto_pad == "NOTSET" or rng.random() < 0.1:
        extra_padding = rng.random() < 0.1
        params["pads"] = [rng.randrange(size + extra_padding) for size in kernel_shape * 2]
    # With ceil_mode, such an average can crop only its last window, which poolserve rejects.
    can_crop = op == "AveragePool" and "SAME" in auto_pad and "dilations" in params
    can_crop &= any(stride > size for stride, size in zip(strides, kernel_shape, strict=True))
    params["ceil_mode"] = 0 if can_crop else rng.randint(0, 1)
    if op == "AveragePool":
        params["count_include_pad"] = rng.randint(0, 1)
    if op == "MaxPool" and rng.random() < 0.3:
        params["storage_order"] = 1
    return params


def generate_case(rng: random.Random) -> Json:
    op, rank = rng.choice(OPS), rng.choice([1, 1, 2, 2, 3])
    dtypes = ["float32"] * 12 + ["float16"] * 3 + ["float64", "bfloat16"]
    dtype = rng.choice(dtypes + ["int8", "uint8", "float64"] * (op == "MaxPool"))
    params = {} if op.startswith("Global") else generate_attributes(rng, op, rank)
    if op.endswith("LpPool"):
        params["p"] = rng.randint(1, 4)
    sizes = [rng.randint(1, (14, 9, 6)[rank - 1]) for _ in range(rank)]
    has_indices = op == "MaxPool" and rng.random() < 0.5
    return record_case(op, params, generate_input(rng, sizes, dtype), has_indices)


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    ort.set_default_logger_severity(4)
    rng = random.Random(args.seed)
    cases = [
        record_case(op, params, generate_input(rng, sizes, dtype), has_indices)
        for sizes, params in SPEC_DEVIATIONS
        for op, dtype, has_indices in (
            ("MaxPool", "float32", False),
            ("MaxPool", "float16", True),
            ("AveragePool", "float32", False),
            ("LpPool", "float32", False),
        )
    ]
    for _, op, dtype, sizes, params in INVALID_CASES:
        cases.append(record_case(op, params, generate_input(rng, sizes, dtype)))
    cases += [generate_case(rng) for _ in range(CASE_COUNT - len(cases))]
    write_cases(args.output, "onnxruntime", cases)


if __name__ == "__main__":
    main()
