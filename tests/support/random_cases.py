"""Hypothesis strategies for jobs that reach every schedule and its edge cases, and random data."""

import math
import os

import hypothesis
import numpy as np
from hypothesis import strategies as st

from poolserve_client import Descriptor, PoolError, Quantization
from poolserve_client.core.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, INTEGER_RANGES
from poolserve_client.job import Operation, create_job

BASE_SEED = int(os.environ.get("POOLSERVE_TEST_SEED", "0"))
EXAMPLE_SCALE = int(os.environ.get("POOLSERVE_TEST_SCALE", "1"))
MAX_SIZES = {1: (3, 9, 40, 130, 700), 2: (2, 7, 18, 45), 3: (3, 6, 12)}  # By spatial rank.
CHANNEL_COUNTS = (1, 2, 3, 4, 7, 8, 16, 19, 40, 70)
MAX_TAPS_PER_PLANE = 12_000  # It bounds the reference implementation's time.


def for_examples(example_count, *strategies, shard=0):
    """Like `hypothesis.given`, with `example_count` examples that depend only on the seeds."""
    settings = hypothesis.settings(
        max_examples=example_count * EXAMPLE_SCALE,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    seed = hypothesis.seed(100 * BASE_SEED + shard)
    return lambda function: seed(settings(hypothesis.given(*strategies)(function)))


def _draw_window_fields(choose, sizes):
    style = choose(["small"] * 5 + ["overlapping"] * 2 + ["wide", "global", "adaptive"])
    if style == "global":
        return {}
    if style == "adaptive":
        return {"output_size": [choose([None, 1, 2, 3, 7, size + 2]) for size in sizes]}
    lengths = {"small": range(1, 5), "overlapping": range(5, 21), "wide": range(5, 81)}[style]
    window = [choose(lengths) for _ in sizes]
    if style != "small":
        window = [min(length, size + 3) for length, size in zip(window, sizes, strict=True)]
    strides = {"small": (1, 1, 2, 2, 3, 5), "overlapping": (1,), "wide": (2, 9, 30)}[style]
    fields = {"window": window, "stride": [choose(strides) for _ in sizes]}
    if choose(range(5)) == 4:
        fields["dilation"] = [choose(range(1, 4)) for _ in sizes]
    padding = choose([0, 0, "half", "half", "half", "beyond", "same", "same_lower"])
    if padding in ("half", "beyond"):
        limits = [length // 2 if padding == "half" else length + 1 for length in window]
        padding = [(choose(range(limit + 1)), choose(range(limit + 1))) for limit in limits]
    return fields | {"padding": padding, "rounding": choose(["floor", "ceil"])}


def _draw_max_fields(choose, dtype, operation):
    counts_padding = operation.is_forward and choose(range(10)) == 9
    fields = {"reduction": choose(["max", "max", "min"]), "count_padding": counts_padding}
    if dtype in FLOAT_DTYPES:
        fields["nan"] = choose(["propagate", "ignore"])
        fields["initial"] = choose([None, None, -math.inf, -1.0])
    if operation is Operation.POOL_WITH_INDICES:
        spaces = ["plane", "sample", "tensor", "tensor_column_major", "window"]
        fields |= {"index_space": choose(spaces), "missing_index": choose([-1, -7])}
    if operation is Operation.POOL_BACKWARD and fields["initial"] is None:
        fields["gradient"] = choose(["standard", "all_ties"])
    return fields


def _draw_sum_fields(choose, dtype, operation):
    reduction = choose(["average"] * 4 + ["l2", "lp", "power_mean", "sum"])
    fields = {"reduction": reduction, "empty": 1}
    if reduction in ("lp", "power_mean"):
        infinities = [math.inf, -math.inf] if dtype in FLOAT_DTYPES and reduction == "lp" else []
        fields["p"] = choose([1, 2, 3, 2.5, *infinities])
    if reduction not in ("lp", "sum"):
        fields["count_padding"] = choose([False, True])
        fields["divisor"] = choose([None] * 5 + [3, -2 if reduction == "average" else 2])
    if reduction == "average" and dtype in INTEGER_DTYPES:
        fields["integer_rounding"] = choose(["nearest", "toward_zero"])
    if reduction in ("average", "l2") and dtype == "float16" and operation.is_forward:
        fields["accumulator"] = choose(["accurate", "float16_sum"])
    return fields


def _draw_quantization(choose, dtype, reduction):
    lowest, highest = INTEGER_RANGES[dtype]
    fields = {
        f"{side}_zero_point": choose(range(lowest, highest)) // 2 for side in ("input", "output")
    }
    if reduction != "average" or choose(range(5)) < 3:
        fields |= {"input_scale": choose([0.1, 0.25]), "output_scale": choose([0.1, 0.3])}
    return Quantization(**fields)


@st.composite
def jobs(draw, operation=Operation.POOL):
    """A strategy for valid jobs of `operation`."""

    def choose(options):
        return draw(st.sampled_from(options))

    rank = choose([1, 2, 2, 2, 3])
    sizes = [choose(range(1, choose(MAX_SIZES[rank]) + 1)) for _ in range(rank)]
    if choose(range(3)) == 2:
        sizes[-1] = 8 * math.ceil(sizes[-1] / 8)  # A GPU then loads rows without staging.
    dtypes = FLOAT_DTYPES if operation is Operation.POOL_BACKWARD else FLOAT_DTYPES + INTEGER_DTYPES
    dtype = choose(("float32",) * 4 + dtypes)
    is_max = operation is Operation.POOL_WITH_INDICES or choose(range(5)) < 2
    fields = (_draw_max_fields if is_max else _draw_sum_fields)(choose, dtype, operation)
    fields |= _draw_window_fields(choose, sizes)
    can_quantize = dtype in ("int8", "uint8", "int16") and "p" not in fields
    can_quantize &= fields["reduction"] != "sum"
    if operation.is_forward and can_quantize and choose([False, True]):
        quantization = _draw_quantization(choose, dtype, fields["reduction"])
        fields |= {
            "quantization": quantization,
            "empty": None if operation is Operation.POOL else 1,
        }
    if operation.is_forward and choose(range(7)) == 6:
        fields["clamp"] = (0, 6)
    batch_size, channels = choose(range(1, 4)), choose(CHANNEL_COUNTS)
    layout, shape = "channels_first", (batch_size, min(channels, 11), *sizes)
    if choose([False, True]):
        layout, shape = "channels_last", (batch_size, *sizes, channels)
    try:
        job = create_job(operation, Descriptor(layout=layout, **fields), shape, dtype)
    except PoolError:
        hypothesis.reject()
    may_be_empty = any(axis.may_be_empty for axis in job.geometry.axes)
    is_undefined = may_be_empty and job.pooling.quantization and job.pooling.empty is None
    hypothesis.assume(not is_undefined)
    hypothesis.assume(job.tap_count <= MAX_TAPS_PER_PLANE * batch_size * job.geometry.channels)
    return job


def create_random_tensor(seed, shape, dtype, *, special=False):
    """Return values with many ties. With `special`, some are NaN or infinite."""
    rng = np.random.default_rng(seed)
    if dtype in INTEGER_DTYPES:
        return rng.integers(*INTEGER_RANGES[dtype], shape, dtype, endpoint=True)
    x = rng.standard_normal(shape)
    x = np.where(rng.random(shape) < 0.3, np.round(x), x)
    if special:
        special_values = rng.choice([np.nan, np.inf, -np.inf, -np.inf], shape)
        x = np.where(rng.random(shape) < rng.choice([0.002, 0.05, 0.6]), special_values, x)
    return x.astype(DTYPES[dtype])
