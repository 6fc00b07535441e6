"""Generated kernels against the reference implementation, on the CPU and as GPU schedules."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from poolserve import Descriptor
from poolserve.engine.compiler import PORTABLE_TARGETS, get_host_target
from poolserve.kernels import planner
from poolserve.kernels import schedule_config as config
from poolserve.kernels.heuristics import cpu_tiling
from poolserve.kernels.heuristics.gpu import GpuTuning
from poolserve_client.core.dtypes import INTEGER_DTYPES
from poolserve_client.job import Operation, create_job
from support import reference
from support.backends import CpuRunner, EmulatedGpuRunner, GpuRunner
from support.random_cases import create_random_tensor, for_examples, jobs

OPERATIONS = [
    Operation.POOL,
    Operation.POOL_WITH_INDICES,
    Operation.POOL_BACKWARD,
    Operation.POOL_MASKED,
]
EXAMPLES_PER_SHARD = dict(zip(OPERATIONS, (30, 9, 9, 9), strict=True))
DATA_SEEDS = st.integers(0, 5)
GPU_RUNNERS = [EmulatedGpuRunner, pytest.param(GpuRunner, marks=pytest.mark.gpu)]

each_operation = pytest.mark.parametrize("operation", OPERATIONS)
each_shard = pytest.mark.parametrize(
    "shard", [0, *(pytest.param(shard, marks=pytest.mark.extended) for shard in range(1, 4))]
)


@functools.cache
def get_runners(name):
    """Return kernel variants that must all give the same bits."""
    if name == "cpu":
        return [CpuRunner(), CpuRunner("specialize_window"), CpuRunner("specialize_shape")]
    if name in ("emulated-gpu", "gpu"):
        runner_type = GpuRunner if name == "gpu" else EmulatedGpuRunner
        return [runner_type(), runner_type("specialize_shape")]
    if not get_host_target().is_x86:
        pytest.skip("this CPU cannot run x86 code")
    # LLVM splits vectors that are wider than the CPU's, so any x86 can run AVX-512's schedules.
    wide_target = get_host_target()._replace(vector_bytes=64)
    return [CpuRunner(target=wide_target if name == "64-byte" else PORTABLE_TARGETS[name])]


def assert_bitwise_equal(runners, call):
    """Return `call(runner)`, which must have the same bits for every runner."""
    first, *others = map(call, runners)
    for other in others:
        assert other.tobytes() == first.tobytes()
    return first


def assert_close(actual, expected, *, exact):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exact:
        wide_dtype = np.int64 if actual.dtype.kind in "iu" else np.float64
        np.testing.assert_array_equal(actual.astype(wide_dtype), expected.astype(wide_dtype))
    elif actual.dtype.kind in "iu":  # A root is computed in float64, and then rounded.
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-14, 1)
    else:
        tolerance = 8 * float(ml_dtypes.finfo(actual.dtype).eps)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max_magnitude)


def is_exact(job):
    pooling = job.pooling
    is_ordered = pooling.quantization is not None or pooling.accumulator != "accurate"
    is_integer_sum = pooling.reduction in ("average", "sum") and job.dtype in INTEGER_DTYPES
    return pooling.reduction in ("max", "min") or is_ordered or is_integer_sum


def check_values(runners, job, seed):
    pooling = job.pooling
    x = create_random_tensor(seed, job.inputs[0].shape, job.dtype, special=seed % 3 == 2)
    y = assert_bitwise_equal(runners, lambda runner: runner.pool(x, pooling))
    assert_close(y, reference.pool(x, pooling), exact=is_exact(job))


def check_masked_values(runners, job, seed):
    pooling, mask_shape = job.pooling, job.inputs[1].shape
    x = create_random_tensor(seed, job.inputs[0].shape, job.dtype, special=seed % 3 == 2)
    mask = np.random.default_rng(seed).random(mask_shape) < (0.2, 0.8)[seed % 2]
    y = assert_bitwise_equal(runners, lambda runner: runner.pool_masked(x, mask, pooling))
    assert_close(y, reference.pool_masked(x, mask, pooling), exact=is_exact(job))
    other_values = create_random_tensor(seed + 1, x.shape, job.dtype, special=True)
    channel_axis = -1 if job.geometry.channels_last else 1
    altered_x = np.where(np.expand_dims(mask, channel_axis), x, other_values)
    assert runners[0].pool_masked(altered_x, mask, pooling).tobytes() == y.tobytes()


def check_indices_and_unpooling(runners, job, seed):
    pooling = job.pooling
    x = create_random_tensor(seed, job.inputs[0].shape, job.dtype, special=seed % 2)
    for runner in runners:
        y, indices = runner.pool_with_indices(x, pooling)
        assert_close(y, reference.pool(x, pooling), exact=True)
        assert_close(indices, reference.compute_indices(x, pooling), exact=True)
        restored = runner.unpool(y, indices, pooling, shape=x.shape)
        is_written = runner.unpool(np.ones_like(y), indices, pooling, shape=x.shape) == 1
        assert_close(restored, np.where(is_written, x, np.zeros_like(x)), exact=True)
        gathered = runner.unpool_backward(x, indices, pooling)
        assert_close(gathered, np.where(indices >= 0, y, np.zeros_like(y)), exact=True)
        if x.dtype.kind not in "iu" and pooling.clamp is None:
            grad_y = create_random_tensor(seed, y.shape, job.dtype)
            grad_x = runner.pool_backward_with_indices(grad_y, indices, pooling, shape=x.shape)
            assert_close(grad_x, reference.pool_backward(x, grad_y, pooling), exact=False)


def check_gradient(runners, job, seed):
    x, grad_y = (create_random_tensor(seed + i, t.shape, t.dtype) for i, t in enumerate(job.inputs))
    grad_x = assert_bitwise_equal(runners, lambda r: r.pool_backward(x, grad_y, job.pooling))
    assert_close(grad_x, reference.pool_backward(x, grad_y, job.pooling), exact=False)


def check_random_jobs(runners, operation, example_count, shard):
    checks = check_values, check_indices_and_unpooling, check_gradient, check_masked_values

    @for_examples(example_count, jobs(operation), DATA_SEEDS, shard=shard)
    def check_job(job, seed):
        checks[OPERATIONS.index(operation)](runners, job, seed)

    check_job()


@each_shard
@each_operation
@pytest.mark.parametrize(
    "name", ["cpu", "emulated-gpu", "x86-64", "64-byte", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_kernels_match_the_reference(name, operation, shard):
    check_random_jobs(get_runners(name), operation, EXAMPLES_PER_SHARD[operation], shard)


@each_shard
@pytest.mark.parametrize("operation", [Operation.POOL, Operation.POOL_BACKWARD])
def test_small_tiles_match_the_reference(monkeypatch, operation, shard):
    """Small tensors then cross the tile and block boundaries that otherwise need large ones."""
    monkeypatch.setattr(cpu_tiling, "TABLE_LENGTH", 21)
    monkeypatch.setattr(cpu_tiling, "SCRATCH_BYTES", 6 << 10)
    monkeypatch.setattr(cpu_tiling, "L1_CACHE_BYTES", 256)
    monkeypatch.setattr(cpu_tiling, "DIRECT_TILE_ELEMENTS", 8)
    monkeypatch.setattr(cpu_tiling, "MAX_TILE_LOADS", 128)
    for name in ("CPU_SPLIT_ELEMENTS", "GPU_PLANAR_SPLIT_LENGTH", "MIN_SPLIT_LENGTH"):
        monkeypatch.setattr(planner, name, 3)
    example_count = EXAMPLES_PER_SHARD[operation] // 3
    for runners in ([CpuRunner(), CpuRunner("specialize_shape")], [EmulatedGpuRunner()]):
        check_random_jobs(runners, operation, example_count, 10 + shard)


@each_shard
@pytest.mark.parametrize("operation", OPERATIONS[:-1])  # A masked kernel is never staged.
@pytest.mark.parametrize("runner_type", GPU_RUNNERS)
def test_gpu_staging_matches_the_reference(runner_type, operation, shard):
    """With so little shared memory, small tensors are divided along depth, height and width."""
    shared_bytes, thread_bytes = [(1024, 64), (512, 16), (4096, 16), (1024, 16)][shard]
    tuning = GpuTuning(True, shared_bytes, staged_thread_bytes=thread_bytes)
    runners = [runner_type("specialize_shape" if shard % 2 else "generic", tuning)]
    check_random_jobs(runners, operation, EXAMPLES_PER_SHARD[operation] // 2, 20 + shard)


@pytest.mark.parametrize(
    ("reduction", "window", "stride", "channels"),
    [
        ("average", 3, 1, 64),
        ("max", 3, 2, 21),
        ("l2", (5, 2), 3, 16),
        ("average", None, None, 1100),
    ],
)
def test_unrolled_vectors_change_no_bit(reduction, window, stride, channels):
    window_fields = {"window": window, "stride": stride, "padding": 1} if window else {}
    pooling = Descriptor(reduction=reduction, layout="NHWC", **window_fields)
    x, runners = create_random_tensor(0, (2, 15, 4, channels), "float32"), get_runners("cpu")
    y = assert_bitwise_equal(runners, lambda runner: runner.pool(x, pooling))
    assert_close(y, reference.pool(x, pooling), exact=reduction == "max")
    if reduction == "max":
        assert_bitwise_equal(
            runners, lambda runner: runner.pool_with_indices(x.round(), pooling)[1]
        )


SCHEDULE_CASES = [
    ("column_strips", "NCHW", (2, 137, 7, 7), {"window": 3, "stride": 2, "padding": 1}),
    ("column_strips", "NCHW", (1, 2, 151, 25), {"window": (2, 4), "stride": 2, "padding": 1}),
    ("packed_planes", "NCHW", (2, 37, 7, 2), {"window": 3, "stride": 1, "padding": 1}),
    ("packed_planes", "NCHW", (1, 3, 100, 2), {"window": (6, 2), "stride": 1, "padding": "same"}),
    ("line_buffer", "NHWC", (2, 5, 9, 64), {"window": 3, "stride": 1, "padding": 2}),
    (
        "line_buffer",
        "NHWC",
        (1, 6, 14, 67),
        {"window": 5, "stride": 2, "padding": 1, "rounding": "ceil"},
    ),
    ("channel_reduce", "NHWC", (2, 7, 7, 1061), {}),
    ("channel_reduce", "NWC", (1, 1500, 35), {"window": 1100, "stride": 400, "padding": 30}),
]


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        ("average", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.extended)
            for pair in [
                ("max", "float32"),
                ("max", "int8"),
                ("average", "uint8"),
                ("l2", "float16"),
            ]
        ),
    ],
)
@pytest.mark.parametrize(("name", "layout", "shape", "fields"), SCHEDULE_CASES)
def test_narrowly_selected_schedules_match_the_reference(
    name, layout, shape, fields, reduction, dtype
):
    pooling = Descriptor(reduction=reduction, layout=layout, **fields)
    job = create_job(Operation.POOL, pooling, shape, dtype)
    runners = [
        CpuRunner(variant, PORTABLE_TARGETS["x86-64"] if get_host_target().is_x86 else None)
        for variant in ("generic", "specialize_shape")
    ]
    assert runners[0].cpu.get_program(job).kernels[0].launch.generic_kernel.schedule.name == name
    for seed in (0, 2):  # The second has NaN and infinity.
        check_values(runners, job, seed)


@pytest.mark.parametrize(
    "schedule",
    [
        config.DirectSchedule(lanes=4, vector_unroll=2),
        config.LineBufferSchedule(lanes=4, vector_unroll=3),
        config.SeparableWidthSchedule(lanes=16),
        config.SeparableChannelsSchedule(lanes=2, use_vertical_sliding=True),
        config.GpuDirectSchedule(lanes=4, split_axis=2),
        config.GpuRegisterTileSchedule(lanes=2, thread_tile=(1, 2, 3), use_van_herk=True),
        *(config.GpuRegisterTileSchedule(thread_tile=(1, 2, 2), split_axis=n) for n in range(1, 4)),
    ],
    ids=lambda schedule: schedule.name,
)
def test_schedule_override_is_used(schedule):
    pooling = Descriptor(reduction="max", layout="NHWC", window=3, stride=1, padding=1)
    job = create_job(Operation.POOL, pooling, (2, 9, 9, 8), "float32")
    runner_type = EmulatedGpuRunner if isinstance(schedule, config.GpuSchedule) else CpuRunner
    runner = runner_type("specialize_shape", schedule=schedule)
    check_values([runner], job, seed=2)
    backend = runner.gpu if runner_type is EmulatedGpuRunner else runner.cpu
    assert {kernel.schedule for kernel in backend.kernels._code} == {schedule}
