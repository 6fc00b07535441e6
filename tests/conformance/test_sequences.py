"""`convert_to_sequence` on classic networks and recorded cases, also in the real frameworks."""

import collections
import random

import numpy as np
import pytest
from hypothesis import strategies as st

import poolserve
from poolserve import Descriptor, layer
from poolserve.porting.comparison import resolve_pooling
from poolserve.porting.sequence.conversion import find_sequence
from poolserve_client.dialects import SYSTEMS
from support import golden, random_cases
from support.sequence_runners import RUNNERS


def make_cases(pooling, *sizes):
    """Return `pooling` with a two-channel input shape for each of `sizes`."""
    is_channels_last = pooling.spec.is_channels_last(pooling.params)
    return [(pooling, (1, n, n, 2) if is_channels_last else (1, 2, n, n)) for n in sizes]


def make_caffe_layer(pool, kernel_size, stride, pad=0):
    return layer("caffe", "Pooling", pool=pool, kernel_size=kernel_size, stride=stride, pad=pad)


def make_torch_layer(reduction, kernel_size, stride, padding=0, **params):
    window_params = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return layer("torch", f"{reduction}_pool2d", **window_params, **params)


def make_keras_layer(reduction, pool_size, strides, padding="valid"):
    window_params = {"pool_size": pool_size, "strides": strides, "padding": padding}
    return layer("keras", f"{reduction}Pooling2D", **window_params)


TORCH_GLOBAL = layer("torch", "adaptive_avg_pool2d", output_size=1)
KERAS_GLOBAL = layer("keras", "GlobalAveragePooling2D")
# The pooling layers of each network in its usual definitions, with their input sizes.
NETWORKS = {
    "resnet": [
        *make_cases(make_torch_layer("max", 3, 2, 1), 112),
        *make_cases(TORCH_GLOBAL, 7),
        *make_cases(make_caffe_layer("MAX", 3, 2), 112),
        *make_cases(make_caffe_layer("AVE", 7, 1), 7),
        *make_cases(make_keras_layer("Max", 3, 2), 114),
        *make_cases(KERAS_GLOBAL, 7),
    ],
    "googlenet": [
        *make_cases(make_caffe_layer("MAX", 3, 2), 56, 28, 14),
        *make_cases(make_caffe_layer("MAX", 3, 1, 1), 28, 14, 7),
        *make_cases(make_caffe_layer("AVE", 5, 3), 14),
        *make_cases(make_torch_layer("max", 3, 2, ceil_mode=True), 112, 56, 28),
        *make_cases(make_torch_layer("max", 3, 1, 1, ceil_mode=True), 28, 14, 7),
        *make_cases(make_torch_layer("max", 2, 2, ceil_mode=True), 14),
        *make_cases(layer("torch", "adaptive_avg_pool2d", output_size=4), 14),
    ],
    "inception_v3": [
        *make_cases(make_torch_layer("max", 3, 2), 147, 71, 35, 17),
        *make_cases(make_torch_layer("avg", 3, 1, 1), 35, 17, 8),
        *make_cases(make_torch_layer("avg", 5, 3), 17),
        *make_cases(TORCH_GLOBAL, 8, 1),
        *make_cases(make_keras_layer("Average", 3, 1, "same"), 35, 17, 8),
    ],
    "densenet": [
        *make_cases(make_torch_layer("avg", 2, 2), 56, 28, 14),
        *make_cases(make_keras_layer("Average", 2, 2), 56, 28, 14),
    ],
    "tiny_yolo": [
        *make_cases(make_keras_layer("Max", 2, 2, "same"), 416, 208, 104, 52, 26),
        *make_cases(make_keras_layer("Max", 2, 1, "same"), 13),
        *make_cases(layer("onnx", "MaxPool", kernel_shape=[2, 2], auto_pad="SAME_UPPER"), 13),
    ],
}
# The number of those layers for which a target lacks an op. The four have no gather for the
# adaptive windows of GoogLeNet's auxiliary heads. `tosa_2021` pads a maximum only with zeros, and
# `paddle_legacy` has no op but pooling.
MISSING_COUNTS = {"caffe": 1, "tosa": 1, "tosa_2021": 17, "paddle_legacy": 6}

# Each needs a step that no network does.
STEP_CASES = [
    (Descriptor(reduction="min", window=3, stride=2, padding=1), (2, 2, 8, 7)),
    (Descriptor(reduction="sum", window=2, padding=((1, 0), (0, 1))), (2, 2, 7, 7)),
    (Descriptor(reduction="max", window=2, clamp=(-0.5, 0.25), layout="CW"), (2, 9)),
    (Descriptor(reduction="average", window=3, stride=2, padding=2), (2, 2, 6, 7)),
    (Descriptor(reduction="average", window=2, padding=-1, output_size=2), (2, 2, 8, 8)),
    (make_torch_layer("avg", 3, 2, 1, count_include_pad=False), (2, 2, 8, 8)),
    (layer("torch", "adaptive_avg_pool2d", output_size=4), (2, 2, 14, 14)),
    (layer("torch", "adaptive_max_pool2d", output_size=(5, 2)), (2, 2, 7, 4)),
    (make_caffe_layer("AVE", 3, 2, 1), (2, 2, 6, 6)),
    (layer("keras", "MaxPooling1D", pool_size=4, strides=1, padding="same"), (2, 9, 3)),
]


def assert_same_result(sequence, pooling, x, run_code=None):
    """Assert that `sequence`, or its source code under `run_code`, computes `pooling` on `x`."""
    if x.dtype.kind not in "iu":  # NaN and infinities are listed as differences.
        x = np.where(np.abs(x.astype(np.float64)) < 1e30, x, x.dtype.type(1))
    if run_code:
        actual = run_code(str(sequence), x.transpose(sequence.transpose))
        actual = (
            actual.transpose(np.argsort(sequence.transpose)) if actual.ndim == x.ndim else actual
        )
    else:
        actual = sequence.run(x)
    expected = poolserve.pool(x, pooling)
    if "rounding" not in dict(sequence.differences):
        golden.assert_matches(actual, expected)
    else:
        tolerance = 1 if x.dtype.kind in "iu" else 0.02 * np.abs(x.astype(float)).max()
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, tolerance)


def check_cases(cases, target, run_code=None):
    """Return the number of `cases` that do not convert to `target`, and check the others."""
    missing_count = 0
    for pooling, shape in cases:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        sequence = find_sequence(resolve_pooling(pooling, shape, "float32"), target)
        missing_count += sequence is None
        try:
            if sequence:
                assert_same_result(sequence, pooling, x, run_code)
        except Exception as error:
            error.add_note(f"{pooling} on {shape}:\n{sequence}")
            raise
    return missing_count


@pytest.mark.extended
@pytest.mark.parametrize("target", sorted(SYSTEMS))
def test_every_layer_of_the_classic_networks_converts(target):
    cases = [case for cases in NETWORKS.values() for case in cases]
    assert check_cases(cases, target) == MISSING_COUNTS.get(target, 0)


LIVE_TARGETS = [
    pytest.param(target, marks=pytest.mark.live) for target in ("tensorflow", "keras", "paddle")
]
EXTENDED_TARGETS = [
    pytest.param(target, marks=pytest.mark.extended)
    for target in ("torch", "onnxruntime", "tflite")
]


@pytest.mark.parametrize("target", [*EXTENDED_TARGETS, *LIVE_TARGETS])
def test_printed_sequences_run_in_the_framework(target):
    cases = [*NETWORKS["resnet"], *NETWORKS["inception_v3"][-9:], *NETWORKS["tiny_yolo"][-2:]]
    assert check_cases(cases, target, RUNNERS[target]) == 0
    # TFLite has no op for an arbitrary clamp.
    assert check_cases(STEP_CASES, target, RUNNERS[target]) <= (target == "tflite")


def check_recorded_cases(target, case_count, run_code=None):
    """Check `case_count` recorded cases of each system. Return how many were run."""
    counts = collections.Counter()
    for system in set(golden.SYSTEMS) - {target}:
        cases = [case for case in golden.load_valid_cases(system) if not case[0].is_unpooling]
        for pooling, x in random.Random(target).sample(cases, case_count):
            if run_code and x.dtype.name in ("float16", "bfloat16"):
                continue  # The frameworks round after each step, or lack the kernel.
            sequence = find_sequence(resolve_pooling(pooling, x.shape, x.dtype), target)
            if sequence is None or (len(sequence.steps) == 1 and not run_code):
                continue
            try:
                assert_same_result(sequence, pooling, x, run_code)
            except Exception as error:
                error.add_note(f"{pooling} on {x.dtype}{x.shape}:\n{sequence}")
                raise
            counts.update(type(step).__name__ for step in sequence.steps)
    print(target, dict(counts))
    return counts["Pool"]


@pytest.mark.slow
@pytest.mark.parametrize("target", sorted(SYSTEMS.keys() - {"paddle_legacy"}))
def test_sequences_of_recorded_cases_are_correct(target):
    assert check_recorded_cases(target, 20) > 5


@pytest.mark.slow
@random_cases.for_examples(1000, random_cases.jobs(), st.sampled_from(sorted(SYSTEMS)))
def test_sequences_of_random_descriptors_are_correct(job, target):
    x = random_cases.create_random_tensor(0, job.inputs[0].shape, job.dtype)
    if sequence := find_sequence(resolve_pooling(job.pooling, x.shape, x.dtype), target):
        assert_same_result(sequence, job.pooling, x)


@pytest.mark.live
@pytest.mark.parametrize(
    "target", ["torch", "onnxruntime", "tflite", "tensorflow", "keras", "paddle"]
)
def test_sequences_of_recorded_cases_run_in_the_framework(target):
    assert check_recorded_cases(target, 40, RUNNERS[target]) > 20
