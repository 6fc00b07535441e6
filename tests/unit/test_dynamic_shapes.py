"""A replayed trace gives what full validation and planning give, or declines."""

import itertools
import math
import random

import numpy as np
import pytest

from benchmarks.kernels.local_api import create_local_api, warm_up
from poolserve import Descriptor, InvalidArgumentError, layer
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.dynamic_shapes import DynamicShapePath
from poolserve.engine.tracing import Trace, TraceResult, compile_traces
from poolserve.kernels.planner import create_plan, get_program_key
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.job import Operation, create_job
from support import reference
from support.random_cases import create_random_tensor, for_examples, jobs

BACKEND = CpuBackend(1)
MAX_POOLING = Descriptor(reduction="max", window=3, stride=2)


def count_correct_replays(pooling, dtype, traced_shapes, other_shapes):
    path = DynamicShapePath(BACKEND, pooling, dtype)
    results = [result for shape in traced_shapes if (result := path._trace(shape))]
    replay, replay_count = compile_traces(results) if results else lambda *shape: None, 0
    for shape in other_shapes:
        if replayed := replay(*shape):
            job = create_job(Operation.POOL, pooling, shape, dtype)
            launches, temporary_sizes = create_plan(BACKEND.target, get_program_key(job))
            (output_dtype, kernels), *sizes = replayed
            assert output_dtype == DTYPES[job.outputs[0].dtype]
            assert [kernel[:2] for kernel in kernels] == [
                (BACKEND.kernels.get_window_variant(each), each.scalar_params) for each in launches
            ]
            assert sizes == [
                job.outputs[0].shape,
                (job.batch_size, job.nbytes),
                temporary_sizes,
                *(launch.shape.flatten() for launch in launches),
            ]
            replay_count += 1
    return replay_count


def test_replay_matches_the_plan_of_nearby_shapes():
    replay_counts = []

    @for_examples(100, jobs())
    def check_job(job):
        rng = random.Random(0)
        shapes = [
            tuple(max(size + rng.randint(-3, 9), 0) for size in job.inputs[0].shape)
            for _ in range(24)
        ]
        replay_counts.append(count_correct_replays(job.pooling, job.dtype, shapes[:4], shapes[4:]))

    check_job()
    assert sum(replay_counts) > 2 * len(replay_counts)


@pytest.mark.parametrize(
    "pooling",
    [
        layer("torch", "max_pool2d", kernel_size=3, stride=2, padding=1, ceil_mode=True),
        layer("torch", "adaptive_avg_pool2d", output_size=(None, 61)),
        layer("caffe", "Pooling", pool="AVE", kernel_size=3, stride=2, pad=1),
        layer("caffe", "Pooling", global_pooling=True),
        layer("onnx", "AveragePool", kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER"),
        Descriptor(reduction="average", layout="NHWC", window=3, stride=2, padding="same"),
    ],
    ids=repr,
)
def test_few_traces_cover_most_shapes(pooling):
    shapes = list(itertools.product([1, 2], *[range(32, 56)] * 3))
    sample = random.Random(0).sample(shapes, 80)
    assert count_correct_replays(pooling, "float32", sample[:20], sample[20:]) >= 45


def test_new_shapes_skip_planning_and_keep_their_results_and_errors():
    api = create_local_api(1)
    for size in range(20, 60):
        x = create_random_tensor(size, (1, 2, 5, size), "float32", special=size > 55)
        np.testing.assert_array_equal(api.pool(x, MAX_POOLING), reference.pool(x, MAX_POOLING))
    assert api.cpu.get_program.cache_info().misses < 16
    with pytest.raises(InvalidArgumentError, match="spans 3 elements"):
        api.pool(np.ones((1, 2, 2, 30), np.float32), MAX_POOLING)
    x = create_random_tensor(0, (1, 2, 5, 70), "float32")
    warm_up(api, lambda: api.pool(x, MAX_POOLING))
    assert api.cpu.get_program(create_job(Operation.POOL, MAX_POOLING, x.shape, "float32")).is_final


def test_split_reduction_is_replayed():
    api, pooling = create_local_api(2), Descriptor(reduction="average", layout="NWC")
    for length in range(5000, 5016):
        x = create_random_tensor(length, (1, length, 64), "float32")
        np.testing.assert_allclose(api.pool(x, pooling), x.mean(1, float, keepdims=True), atol=1e-7)
    assert api.cpu.get_program.cache_info().misses < 16


@pytest.mark.parametrize(
    "function",
    [
        lambda n: max(n - 5, 0) * 3 + 10 // n,
        lambda n: math.gcd(n, 6) + n,
        lambda n: len(range(n)) + (n % 2 or 7),
        lambda n: {3: 1}.get(n, 0) + abs(4 - n),
        lambda n: int(n * 0.5) + n.bit_length() + (n < 6.5),
    ],
)
def test_replay_never_differs_from_the_function(function):
    traces = [Trace([value]) for value in (3, 8)]
    replay = compile_traces([TraceResult(t, None, [[function(*t.inputs)]]) for t in traces])
    replayed = {value: replay(value) for value in range(1, 20) if replay(value)}
    assert {3, 8} <= set(replayed)
    assert replayed == {value: (None, (function(value),)) for value in replayed}
