"""A symbolic output shape is right for every input size that its guards admit."""

import random

import pytest

from poolserve import Descriptor, PoolError, layer, output_shape
from poolserve_client.job import Operation, create_job
from support import golden

OTHER_POOLINGS = [
    Descriptor(reduction="max", window=3, stride=(2, 5), padding="same"),
    Descriptor(reduction="max", window=2, stride=3, padding=3, rounding="ceil"),
    Descriptor(reduction="max", window=2, output_size=(3, None)),
    Descriptor(reduction="max", window=1, stride=2**40),
    Descriptor(reduction="average", output_size=(9, None)),
    Descriptor(reduction="average", layout="NHWC"),
    layer("caffe", "Pooling", global_pooling=True),
    layer("paddle_legacy", "pool", pool_type="max-projection", size_x=3, stride=2),
    layer("tosa", "MAX_POOL2D", kernel=[3, 3], stride=[2, 3], pad=[0] * 4),
    layer("tosa_2021", "MAX_POOL2D", kernel=[3, 3], stride=[2, 3], pad=[0, 1, 1, 0]),
]


def check_symbolic_shape(pooling, shape, dtype):
    """Compare with the concrete shapes for other sizes. Return whether no size was specialized."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    from poolserve_client.torch.shapes import infer_output

    is_unpooling = getattr(pooling, "is_unpooling", False)
    operation, environment = Operation.UNPOOL if is_unpooling else Operation.POOL, ShapeEnv()
    sizes = list(shape)
    indices = [index for index, size in enumerate(shape) if index and size > 1]
    symbols = {}
    for index in indices:
        source = ConstantSource(f"size_{index}")
        symbols[index] = environment.create_symbol(shape[index], source, DimDynamic.DYNAMIC)
        sizes[index] = environment.create_symintnode(symbols[index], hint=shape[index])
    symbolic_shape, _ = infer_output(operation, pooling, sizes, dtype)
    expressions = [size if type(size) is int else size.node.expr for size in symbolic_shape]
    generator, comparison_count = random.Random(0), 0
    other_sizes = [[shape[index] for index in indices]]
    other_sizes += [[size] * len(indices) for size in range(2, 14)]
    other_sizes += [[generator.randrange(2, 60) for _ in indices] for _ in range(12)]
    for other in other_sizes:
        other_shape = tuple(
            dict(zip(indices, other, strict=True)).get(*item) for item in enumerate(shape)
        )
        values = {symbols[index]: other_shape[index] for index in indices}
        try:
            expected = create_job(operation, pooling, other_shape, dtype).outputs[0].shape
        except PoolError:
            continue
        if all(guard.expr.xreplace(values) for guard in environment.guards):
            actual = [size if type(size) is int else size.xreplace(values) for size in expressions]
            assert tuple(actual) == expected, (pooling, shape, other_shape)
            comparison_count += 1
    assert comparison_count
    return not environment.replacements


@pytest.mark.parametrize("pooling", OTHER_POOLINGS, ids=repr)
def test_symbolic_shape_is_exact(api, pooling):
    assert check_symbolic_shape(pooling, (2, 9, 9, 9), "float32")


@pytest.mark.parametrize(
    "pooling",
    [
        layer("paddle", "max_pool2d", kernel_size=4, stride=3),
        layer("paddle_legacy", "pool", pool_type="cudnn-max-pool", size_x=3, img_size=3),
    ],
    ids=["no_whole_window", "declared_size"],
)
def test_size_with_no_general_rule_is_specialized(api, pooling):
    assert not check_symbolic_shape(pooling, (1, 1, 3, 3), "float32")


@pytest.mark.parametrize("case_count", [8, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("system", golden.SYSTEMS)
def test_symbolic_shape_of_recorded_layer_is_exact(api, system, case_count):
    cases = [case for case in golden.load_cases(system) if "output" in case]
    random.Random(0).shuffle(cases)
    results = []
    for case in cases[:case_count]:
        pooling = layer(system, case["op"], **case["params"])
        shape, dtype = tuple(case["input"]["shape"]), case["input"]["dtype"]
        try:
            output_shape(shape, pooling, dtype)
        except PoolError:  # For example, the layer is valid only with indices.
            continue
        results.append(check_symbolic_shape(pooling, shape, dtype))
    assert sum(results) > len(results) / 2
