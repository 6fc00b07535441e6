"""Record Pooling2d golden vectors from Arm NN's reference backend (CpuRef).

Install (Debian 12):  apt-get install python3-pyarmnn libarmnn-cpuref-backend22
Run with Debian's own interpreter:  python3 record_armnn.py SEED OUT.jsonl.gz
"""

import json
import random
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import pyarmnn as ann
from case_format import create_argument_parser, encode_array, write_cases
from random_values import sample_float_population, sample_integer_population

Params = dict[str, Any]
SOURCE = f"Arm NN 20.08 CpuRef (pyarmnn, API {ann.GetVersion()})"
DTYPE_NAMES = {
    "float32": "Float32",
    "float16": "Float16",
    "uint8": "QAsymmU8",
    "int8": "QAsymmS8",
    "int16": "QSymmS16",
    "int32": "Signed32",
}
ENUM_PREFIXES = {
    "pool_type": "PoolingAlgorithm",
    "padding_method": "PaddingMethod",
    "output_shape_rounding": "OutputShapeRounding",
    "data_layout": "DataLayout",
}
CASE_WEIGHTS = {
    "regular": 72,
    "large-padding": 13,
    "global": 7,
    "mismatched-global": 2,
    "large-kernel": 2,
    "stride": 2,
    "type": 1,
}
AXIS_PARAMS = (
    ("pool_height", "stride_y", "pad_top", "pad_bottom"),
    ("pool_width", "stride_x", "pad_left", "pad_right"),
)


def run_pool(params: Params, x: np.ndarray) -> np.ndarray:
    """Run a network of one pooling layer, with the output shape that Arm NN infers."""
    descriptor = ann.Pooling2dDescriptor()
    for key, value in params.items():
        if not key.endswith(("_scale", "_zero_point")):
            value = getattr(ann, f"{ENUM_PREFIXES[key]}_{value}") if key in ENUM_PREFIXES else value
            setattr(descriptor, "m_" + key.title().replace("_", ""), value)
    runtime = ann.IRuntime(ann.CreationOptions())

    def make_tensor_info(shape: tuple[int, ...], side: str) -> Any:
        dtype = getattr(ann, "DataType_" + DTYPE_NAMES[x.dtype.name])
        scale, zero_point = params.get(f"{side}_scale", 0.0), params.get(f"{side}_zero_point", 0)
        return ann.TensorInfo(ann.TensorShape(shape), dtype, scale, zero_point)

    def optimize_network(shape: tuple[int, ...]) -> Any:
        net = ann.INetwork()
        input_layer, layer = net.AddInputLayer(0), net.AddPooling2dLayer(descriptor)
        input_layer.GetOutputSlot(0).Connect(layer.GetInputSlot(0))
        layer.GetOutputSlot(0).Connect(net.AddOutputLayer(0).GetInputSlot(0))
        input_layer.GetOutputSlot(0).SetTensorInfo(make_tensor_info(x.shape, "input"))
        layer.GetOutputSlot(0).SetTensorInfo(make_tensor_info(shape, "output"))
        backends = [ann.BackendId("CpuRef")]
        return ann.Optimize(net, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())[0]

    # The binding reports the inferred shape only in the error message for a mismatched one.
    shape: tuple[int, ...] = (99, 99, 99, 99)
    try:
        optimize_network(shape)
    except RuntimeError as error:
        shape = tuple(json.loads(re.findall(r"\[[\d,]+\]", str(error))[-1]))
    if max(shape) > 1000:
        raise RuntimeError("the inferred output size overflowed")
    net_id, _ = runtime.LoadNetwork(optimize_network(shape))
    inputs = ann.make_input_tensors([(0, make_tensor_info(x.shape, "input"))], [x])
    outputs = ann.make_output_tensors([(0, make_tensor_info(shape, "output"))])
    runtime.EnqueueWorkload(net_id, inputs, outputs)
    return np.array(outputs[0][1].get_memory_area()).reshape(shape)


def try_pool(params: Params, x: np.ndarray) -> np.ndarray | None:
    """Run in a child process, because a failed assertion aborts. Return None on an error."""
    with ProcessPoolExecutor(1) as executor:
        try:
            return executor.submit(run_pool, params, x).result()
        except (BrokenProcessPool, RuntimeError):
            return None


def generate_values(rng: random.Random, dtype: str, count: int) -> list[float]:
    if "int" in dtype:
        return sample_integer_population(rng, count, dtype, small_values=range(8))
    return sample_float_population(rng, count, [-1, -0.0, 0.0, 2], [np.nan], [3, 2, 1, 3, 1.2])


def generate_case(rng: random.Random) -> tuple[Params, np.ndarray, str]:
    """Return random params, an input, and the defect that makes them invalid ("" if valid)."""
    dtype = rng.choice(["float32", "float32", "float16", "uint8", "int8", "int16"])
    params: Params = {
        "pool_type": rng.choice(["Max", "Average", "Average", "L2"]),
        "padding_method": rng.choice(["IgnoreValue", "Exclude"]),
        "output_shape_rounding": rng.choice(["Floor", "Ceiling"]),
        "data_layout": rng.choice(["NCHW", "NHWC"]),
    }
    (kind,) = rng.choices(list(CASE_WEIGHTS), list(CASE_WEIGHTS.values()))
    sizes = [rng.randint(1, 8), rng.randint(1, 8)]
    for extent, keys in zip(sizes, AXIS_PARAMS, strict=False):
        kernel, stride = rng.randint(1, 4), rng.randint(1, 4)
        pad_begin, pad_end = (
            rng.randint(0, kernel + 2 if kind == "large-padding" else kernel - 1) for _ in range(2)
        )
        padded_extent = extent + pad_begin + pad_end
        kernel = padded_extent + 1 if kind == "large-kernel" else min(kernel, padded_extent)
        if kind.endswith("global"):
            kernel = extent if kind == "global" else rng.choice([0, 2])
            stride = pad_begin = pad_end = 0
        params.update(zip(keys, (kernel, stride, pad_begin, pad_end), strict=False))
    if "int" in dtype:
        for side in ("input", "output"):
            params[f"{side}_scale"] = float(np.float32(rng.choice([1, 0.5, 0.25, 0.1, 0.3, 0.37])))
            zero_point = rng.choice([0, 0, 3, 128, 255, rng.randint(0, 255)])
            params[f"{side}_zero_point"] = {
                "uint8": zero_point,
                "int8": zero_point - 128,
                "int16": 0,
            }[dtype]
        if rng.random() < 0.4:
            params.update(
                output_scale=params["input_scale"], output_zero_point=params["input_zero_point"]
            )
    if kind == "stride":
        params[rng.choice(["stride_x", "stride_y"])] = 0
    dtype = "int32" if kind == "type" else dtype
    batch_size, channels = rng.choice([1, 1, 2]), rng.randint(1, 3)
    shape = (
        (batch_size, channels, *sizes)
        if params["data_layout"] == "NCHW"
        else (batch_size, *sizes, channels)
    )
    x = np.array(generate_values(rng, dtype, int(np.prod(shape))), dtype).reshape(shape)
    defects = {
        "large-kernel": "kernel larger than the padded input",
        "stride": "only one stride is zero",
        "type": "unsupported data type",
    }
    return params, x, defects.get(kind, "")


def compute_tags(params: Params, x: np.ndarray, y: np.ndarray | None, defect: str) -> list[str]:
    """Return the sorted tags of a case."""
    tags = set() if np.isfinite(x).all() else {"nonfinite"}
    if defect.startswith("kernel"):
        tags.add("upstream-bug")
    elif not defect and y is None:
        tags |= {"empty-window", "upstream-bug"}
    elif y is not None:
        first_spatial_axis = 2 if params["data_layout"] == "NCHW" else 1
        for axis, keys in enumerate(AXIS_PARAMS, first_spatial_axis):
            kernel, stride, pad_begin, _ = (params[key] for key in keys)
            extent, starts = x.shape[axis], [i * stride - pad_begin for i in range(y.shape[axis])]
            empty_indices = [
                i for i, start in enumerate(starts) if start + kernel <= 0 or start >= extent
            ]
            if empty_indices:
                tags.add("empty-window")
            zero_point = params.get("output_zero_point", 0)
            if (y.take(empty_indices, axis) != zero_point).any() or (
                stride == 0 and kernel != extent
            ):
                tags.add("upstream-bug")
        if x.dtype == np.float16:  # Later releases round float16 ties to even.
            float32_output = try_pool(params, x.astype(np.float32))
            if float32_output is not None and not np.array_equal(
                float32_output.astype(x.dtype), y, equal_nan=True
            ):
                tags.add("fp16-tie")
    return sorted(tags)


def record_case(rng: random.Random) -> dict[str, Any]:
    params, x, defect = generate_case(rng)
    y = try_pool(params, x)
    case = {"source": SOURCE, "op": "Pooling2d", "params": params, "input": encode_array(x)}
    if y is None:
        case["error"] = defect or "aborts on quantising the NaN of an empty window"
    else:
        case["output"] = encode_array(y)
    if tags := compute_tags(params, x, y, defect):
        case["tags"] = tags
    return case


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=300)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    np.seterr(over="ignore")
    rng = random.Random(args.seed)
    write_cases(args.output, "armnn", [record_case(rng) for _ in range(args.count)])


if __name__ == "__main__":
    main()
