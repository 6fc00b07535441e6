"""LLVM ends the process on code that it cannot lower, so each family is built for each target."""

import functools
import importlib.util
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from poolserve import Descriptor, PoolError, Quantization
from poolserve.engine.compiler import CUDA_TARGETS, PORTABLE_TARGETS, compile_to_assembly
from poolserve.kernels import schedule_config
from poolserve.kernels.module import emit_module
from poolserve.kernels.planner import create_plan, create_repair_plan, get_program_key
from poolserve.kernels.spec import OpKind
from poolserve_client.core.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from poolserve_client.job import Operation, create_job

GPU_TARGET = CUDA_TARGETS[80]
GEOMETRIES = [
    ((1, 4, 32, 64), {"window": 3, "stride": 2, "padding": 1}),
    ((1, 32, 32, 64), {"window": 3, "stride": 2, "padding": 1, "layout": "NHWC"}),
    ((1, 4, 300, 300), {}),
    ((1, 4, 7, 7), {"window": 3, "stride": 1, "padding": 1}),
    ((1, 14, 14, 64), {"layout": "NHWC"}),
    ((1, 32, 32, 64), {"window": 9, "stride": 1, "layout": "NHWC"}),
    ((1, 4, 32, 64), {"output_size": 5}),
    ((1, 4, 64, 64), {"window": 15, "stride": 1}),
]
UNALIGNED_GEOMETRIES = [
    ((1, 4, 55, 55), {"window": 3, "stride": 2}),
    ((1, 4, 99, 3001), {"window": 3, "stride": 2}),
    ((1, 4, 7, 7), {}),
    ((1, 225, 225, 3), {"window": 2, "layout": "NHWC"}),
]
REDUCTIONS = [
    {"reduction": "min"},
    {"reduction": "sum"},
    {"reduction": "max"},
    {"reduction": "average"},
    {"reduction": "max", "nan": "ignore", "initial": 0, "index_space": "tensor_column_major"},
    {"reduction": "average", "accumulator": "float16"},
    {"reduction": "average", "integer_rounding": "fixed_point"},
    {"reduction": "l2", "quantization": Quantization(input_scale=0.1), "clamp": (0, 6)},
    {"reduction": "lp", "p": 2.5},
]


def plan_launches(target, operation, pooling, shape, dtype):
    """Return the launches of `operation` on an unpooled tensor of `shape`, repairs included."""
    pooled_shape = create_job(Operation.POOL, pooling, shape, dtype).outputs[0].shape
    shapes = {"unpool": (pooled_shape, shape), "unpool_backward": (shape, pooled_shape)}
    shapes["pool_backward_with_indices"] = shapes["unpool"]
    first_shape, other_shape = shapes.get(operation, (shape, None))
    key = get_program_key(create_job(operation, pooling, first_shape, dtype, other_shape))
    launches = create_plan(target, key).launches
    if not target.is_ptx and launches[0].generic_kernel.compute.detects_range_errors:
        launches += create_repair_plan(target, key).launches
    return launches


@functools.cache
def get_family_launches(target):
    """Return a launch for each reduction with each dtype, and with each schedule variant."""
    launches, covered_pairs = [], set()
    dtypes = ("float32", *FLOAT_DTYPES, *INTEGER_DTYPES)
    for (shape, window_fields), dtype, fields, operation in itertools.product(
        GEOMETRIES, dtypes, REDUCTIONS, Operation
    ):
        try:
            pooling = Descriptor(**window_fields, **fields)
            candidates = plan_launches(target, operation, pooling, shape, dtype)
        except PoolError:
            continue
        for launch in candidates:
            compute, schedule = launch.generic_kernel.compute, launch.generic_kernel.schedule
            flags = [v for k, v in vars(schedule).items() if k.startswith(("use_", "split_"))]
            kind = compute.kind, compute.repairs, compute.is_masked
            pairs = {(kind, dtype, str(fields)), (kind, schedule.name, *flags)}
            if not pairs <= covered_pairs:
                covered_pairs |= pairs
                launches.append(launch)
    return launches


def generate_kernels(target):
    for index, launch in enumerate(get_family_launches(target)):
        launch = launch.with_index_bits(32 if target.is_ptx and index % 2 else 64)
        kernel = launch.generic_kernel
        yield launch.specialize_shape() if index % 3 == 0 else kernel
        if kernel.compute.assume_no_nan:
            yield kernel._replace(compute=kernel.compute._replace(assume_no_nan=False))


@pytest.mark.extended
def test_families_cover_every_reduction_and_schedule():
    kernels = [*generate_kernels(PORTABLE_TARGETS["avx2"]), *generate_kernels(GPU_TARGET)]
    schedule_types = {
        t for t in vars(schedule_config).values() if isinstance(t, type) and "name" in vars(t)
    }
    assert {kernel.compute.kind for kernel in kernels} == set(OpKind)
    assert {type(kernel.schedule) for kernel in kernels} == schedule_types


@pytest.mark.extended
@pytest.mark.parametrize("name", PORTABLE_TARGETS)
def test_cpu_code_needs_no_external_symbol(name):
    for kernel in generate_kernels(PORTABLE_TARGETS[name]):
        code, compute = compile_to_assembly(kernel), kernel.compute
        assert not re.search(r"^\s*(callq?|blr?)\s", code, re.MULTILINE), kernel
        if compute.assume_no_nan and compute.input_dtype == compute.accumulator_dtype:
            has_dead_scalar_code = compute.kind is OpKind.ARGMAX and not kernel.is_hot
            quiet_comparison = r"cmp\w+_[ou]q" if has_dead_scalar_code else r"ucomis|cmp\w+_[ou]q"
            assert not re.search(
                quiet_comparison, code.split("ldmxcsr", 1)[1]
            )  # It would hide NaN.
        is_scalar = kernel.schedule.name == "scatter_gather" or kernel.schedule.lanes == 1
        if (
            name == "aarch64"
            and not is_scalar
            and compute.kind not in (OpKind.MAX_GRAD, OpKind.SUM_GRAD_SCALE)
        ):
            assert re.search(r"\bv\d+\.(16b|8b|8h|4h|4s|2d)\b", code), kernel


@functools.cache
def find_tool(name):
    if package := importlib.util.find_spec("nvidia"):
        for directory in package.submodule_search_locations:
            for path in Path(directory).glob(f"*/bin/{name}"):
                return path
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def assemble(ptx, architecture, directory):
    """Write `directory`/elf.o, and return the report of ptxas."""
    (directory / "kernel.ptx").write_text(ptx)
    command = [find_tool("ptxas"), f"-arch={architecture}", "-v", "kernel.ptx"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stderr


def compile_forward_kernel(pooling, shape, dtype):
    launch = plan_launches(GPU_TARGET, Operation.POOL, pooling, shape, dtype)[0]
    return compile_to_assembly(launch.with_index_bits(32).specialize_shape())


@pytest.mark.extended
@pytest.mark.parametrize(("capability", "architecture"), [(75, "sm_75"), (80, "sm_90")])
def test_gpu_code_assembles_without_spills(tmp_path, capability, architecture):
    for kernel in generate_kernels(CUDA_TARGETS[capability]):
        ptx = compile_to_assembly(kernel)
        assert ".func" not in ptx and ".local" not in ptx, kernel
        # A fused or approximate operation would round differently. Only a division corrects that.
        assert set(re.findall(r"\w+\.approx", ptx)) <= {"rcp.approx"}, kernel
        assert "fma." not in ptx or "llvm.fma" in emit_module(kernel), kernel
        report = assemble(ptx, architecture, tmp_path)
        assert " 0 bytes spill stores, 0 bytes spill loads" in report, (kernel, report)


@pytest.mark.parametrize(
    "dtype", ["uint8", *(pytest.param(d, marks=pytest.mark.extended) for d in ("int8", "int16"))]
)
@pytest.mark.parametrize("reduction", ["max", "average"])
@pytest.mark.parametrize("window", [2, None])
def test_ptxas_adds_no_conversion_to_a_narrow_store(tmp_path, dtype, reduction, window):
    """These kernels hold integers in float registers, whose narrow store ptxas would convert."""
    pooling = Descriptor(reduction=reduction, layout="NHWC", window=window)
    for channels in (1, 4, 8):
        assemble(compile_forward_kernel(pooling, (1, 7, 7, channels), dtype), "sm_90", tmp_path)
        command = [find_tool("nvdisasm"), "-c", tmp_path / "elf.o"]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
        assert "EXIT" in listing and "F2I" not in listing


@pytest.mark.parametrize(("shape", "window_fields"), GEOMETRIES[:3] + UNALIGNED_GEOMETRIES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_gpu_loads_are_16_bytes_wide(shape, window_fields, dtype):
    ptx = compile_forward_kernel(Descriptor(reduction="max", **window_fields), shape, dtype)
    assert re.search(r"ld\.global\.nc\.(v4\.[bfu]32|v2\.[bfu]64)|cp\.async\.cg\..*, 16;", ptx)
