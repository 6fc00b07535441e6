"""Record AVG_POOL2D and MAX_POOL2D golden vectors from the TOSA reference model.

Install:  pip install tosa-tools==2026.11.0
Run:      python record_tosa.py SEED OUT.jsonl.gz
The model prints a backtrace for each case it rejects, which is slow if gdb is on PATH.
"""

import random
from importlib.metadata import version
from typing import Any

import ml_dtypes  # noqa: F401  (registers the NumPy dtype "bfloat16")
import numpy as np
from case_format import create_argument_parser, encode_array, write_cases
from random_values import sample_float_population, sample_integer_population
from tosa_tools import tosa_reference_model as model
from tosa_tools import tosa_serializer as ts

Params = dict[str, Any]
SOURCE = f"TOSA reference model (tosa-tools {version('tosa-tools')}), TOSA 1.0 graph"
DTYPE_NAMES = {
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}
DEFECTS = [
    "stride does not divide the span",
    "padding not smaller than the kernel",
    "negative padding",
    "stride below one",
    "kernel below one",
    "kernel larger than the padded input",
    "unsupported data type",
]
AVERAGE_DEFECTS = ["zero point on a type other than int8", "unsupported accumulator type"]


def run_graph(op: str, params: Params, x: np.ndarray) -> np.ndarray | None:
    """Run a graph of one operator. Return None if the model rejects it."""
    # A TOSA graph declares its output shape; the model checks it.
    spans = [
        x.shape[1 + i] + sum(params["pad"][2 * i : 2 * i + 2]) - params["kernel"][i] for i in (0, 1)
    ]
    sizes = [
        max(span // max(stride, 1) + 1, 1)
        for span, stride in zip(spans, params["stride"], strict=False)
    ]
    shape = [x.shape[0], *sizes, x.shape[3]]
    dtype = getattr(ts.DType, DTYPE_NAMES[x.dtype.name])
    graph = ts.TosaSerializer(targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block = graph.currRegion.currBasicBlock
    graph.addInputTensor(block.addTensor("x", x.shape, dtype))
    graph.addOutputTensor(block.addTensor("y", shape, dtype))
    attribute, inputs = ts.TosaSerializerAttribute(), ["x"]
    window = params["kernel"], params["stride"], params["pad"]
    if op == "AVG_POOL2D":
        attribute.AvgPool2dAttribute(*window, getattr(ts.DType, params["acc_type"]))
        for name in ("input_zp", "output_zp"):
            graph.addConst([1], dtype, np.array([params[name]], x.dtype), name)
            inputs.append(name)
    else:
        attribute.MaxPool2dAttribute(*window, getattr(ts.NanPropagationMode, params["nan_mode"]))
    graph.addOperator(getattr(ts.Op, op), inputs, ["y"], attribute)
    try:
        outputs, status = model.run(graph.serialize(), [x.view(np.uint8)])
    except ValueError:
        return None
    if status != model.GraphStatus.TOSA_VALID:
        return None
    return np.frombuffer(outputs[0].tobytes(), x.dtype).reshape(shape)


def generate_values(rng: random.Random, dtype: str, count: int) -> list[float]:
    if "int" in dtype:
        return sample_integer_population(rng, count, dtype, small_values=range(-4, 4))
    nan_values = [np.nan] * 5 + [-np.inf]
    return sample_float_population(rng, count, [-1, -0.0, 0.0], nan_values, [2, 2, 1, 4, 2])


def generate_case(rng: random.Random) -> tuple[str, Params, np.ndarray, str]:
    """Return a random op, params, input, and the defect that invalidates them ("" if valid)."""
    op = rng.choice(["AVG_POOL2D"] * 3 + ["MAX_POOL2D"] * 2)
    dtype = rng.choice(["int8", "int8", "int16", "float16", "float16", "bfloat16", "float32"])
    defect = (
        rng.choice(DEFECTS + AVERAGE_DEFECTS * (op == "AVG_POOL2D")) if rng.random() < 0.12 else ""
    )
    is_global, defective_axis = rng.random() < 0.07, rng.randrange(2)
    params: Params = {"kernel": [], "stride": [], "pad": []}
    sizes: list[int] = []
    while len(sizes) < 2:
        extent, kernel, stride = (
            rng.randint(1, 9),
            rng.randint(1, 5),
            rng.choice([1, 2, 2, 3, 3, 4]),
        )
        pad_begin, pad_end = rng.randrange(kernel), rng.randrange(kernel)
        if is_global and not defect:
            kernel, pad_begin, pad_end = extent, 0, 0
        axis_defect = defect if len(sizes) == defective_axis else ""
        pad_begin = {DEFECTS[1]: kernel, DEFECTS[2]: -1}.get(axis_defect, pad_begin)
        if axis_defect == DEFECTS[4]:
            kernel = pad_begin = pad_end = 0
        span = extent + pad_begin + pad_end - kernel
        if (span % stride != 0) == (axis_defect == DEFECTS[0]) and (span < 0) == (
            axis_defect == DEFECTS[5]
        ):
            sizes.append(extent)
            params["kernel"].append(kernel)
            params["stride"].append(0 if axis_defect == DEFECTS[3] else stride)
            params["pad"] += [pad_begin, pad_end]
    dtype = {DEFECTS[6]: "int32", AVERAGE_DEFECTS[0]: rng.choice(["int16", "float32"])}.get(
        defect, dtype
    )
    if op == "MAX_POOL2D":
        params["nan_mode"] = rng.choice(["PROPAGATE", "IGNORE"])
    else:
        params["acc_type"] = "INT32" if "int" in dtype else "FP32"
        if dtype == "float16":
            params["acc_type"] = rng.choice(["FP16", "FP32"])
        for name in ("input_zp", "output_zp"):
            params[name] = rng.choice([0, -128, 127, *rng.sample(range(-60, 60), 4)]) * (
                dtype == "int8"
            )
        if defect == AVERAGE_DEFECTS[0]:
            params[rng.choice(["input_zp", "output_zp"])] = 3
        if defect == AVERAGE_DEFECTS[1]:
            params["acc_type"] = "INT32" if dtype == "float16" else "FP16"
    shape = (rng.choice([1, 1, 2]), *sizes, rng.randint(1, 3))
    return (
        op,
        params,
        np.array(generate_values(rng, dtype, int(np.prod(shape))), dtype).reshape(shape),
        defect,
    )


def record_case(rng: random.Random) -> dict[str, Any]:
    op, params, x, defect = generate_case(rng)
    y = run_graph(op, params, x)
    if y is None and not defect:
        raise SystemExit(f"the model rejected a valid case: {op} {params}")
    case = {"source": SOURCE, "op": op, "params": params, "input": encode_array(x)}
    case |= {"error": defect} if y is None else {"output": encode_array(y)}
    tags = [] if np.isfinite(x).all() else ["nonfinite"]
    if defect and y is not None:  # The specification forbids the case, but the model runs it.
        tags.append("upstream-bug")
    return case | {"tags": tags} if tags else case


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=300)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    write_cases(args.output, "tosa", [record_case(rng) for _ in range(args.count)])


if __name__ == "__main__":
    main()
