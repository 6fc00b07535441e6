"""The kernel benchmarks' cases. `kernels.regression` requires that only public API is used here."""

import dataclasses
import functools
import math
import random

import ml_dtypes  # noqa: F401  (registers the NumPy dtype "bfloat16")
import numpy as np

from poolserve import Descriptor, Layer, layer


@dataclasses.dataclass(frozen=True)
class Case:
    """`shape` is channels first in both layouts. `window=None` is global or adaptive pooling."""

    name: str
    reduction: str
    shape: tuple[int, ...]
    window: int | None = None
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    ceil: bool = False
    p: float = 2
    output_size: int | None = None
    channels_last: bool = False
    dtype: str = "float32"
    operation: str = "pool"
    dialect_layer: Layer | None = None  # The same windows, with one system's semantics.

    @property
    def label(self):
        suffixes = [self.dtype] * (self.dtype != "float32") + [
            "last" if self.channels_last else "first"
        ]
        return f"{self.name}, {'x'.join(map(str, self.shape))} {' '.join(suffixes)}"

    @property
    def pooling(self):
        fields = {
            "layout": "channels_last" if self.channels_last else "channels_first",
            "p": self.p,
        }
        if self.window:
            fields |= {name: getattr(self, name) for name in ("window", "stride", "padding")}
            fields |= {"dilation": self.dilation, "rounding": "ceil" if self.ceil else "floor"}
        descriptor = Descriptor(reduction=self.reduction, output_size=self.output_size, **fields)
        return self.dialect_layer or descriptor

    @property
    def memory_shape(self):
        batch, channels, *sizes = self.shape
        return (batch, *sizes, channels) if self.channels_last else self.shape

    def scale_batch(self, input_bytes):
        """Return this case with the smallest batch whose input has at least `input_bytes`."""
        sample_bytes = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return self.replace(shape=(math.ceil(input_bytes / sample_bytes), *self.shape[1:]))

    def create_input(self):
        x = np.random.default_rng(0).random(self.memory_shape, np.float32)
        return (x * 100).astype(self.dtype)

    def bind_operation(self, api, x):
        """Return a function that runs this case's operation on `x` through `api`."""
        inputs = [x, api.pool(x, self.pooling)] if self.operation == "pool_backward" else [x]
        return functools.partial(getattr(api, self.operation), *inputs, self.pooling)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


RESNET_STEM = Case("ResNet max 3/2", "max", (1, 64, 112, 112), 3, 2, 1)
INCEPTION_BRANCH = Case("Inception avg 3/1", "average", (1, 192, 35, 35), 3, 1, 1)
CLASSIC_NETWORKS = [
    RESNET_STEM,
    Case("ResNet global avg", "average", (1, 2048, 7, 7)),
    Case("VGG max 2/2", "max", (1, 64, 224, 224), 2, 2),
    Case("VGG max 2/2", "max", (1, 512, 28, 28), 2, 2),
    Case("AlexNet max 3/2", "max", (1, 96, 55, 55), 3, 2),
    Case("AlexNet max 3/2", "max", (1, 256, 13, 13), 3, 2),
    INCEPTION_BRANCH,
    Case("Inception max 3/1", "max", (1, 480, 14, 14), 3, 1, 1),
    Case("Inception max 3/2 ceil", "max", (1, 192, 56, 56), 3, 2, ceil=True),
    Case("DenseNet avg 2/2", "average", (1, 128, 56, 56), 2, 2),
    Case("DenseNet avg 2/2", "average", (1, 512, 14, 14), 2, 2),
]
OTHER_NETWORKS = [
    Case("MobileNet global avg", "average", (1, 960, 7, 7)),
    Case("EfficientNet squeeze", "average", (1, 96, 56, 56)),
    *(
        Case(f"YOLO max {window}/1", "max", (1, 256, 20, 20), window, 1, window // 2)
        for window in (5, 9, 13)
    ),
    Case("audio max 4/4", "max", (1, 128, 4000), 4, 4),
    Case("audio avg 3/2", "average", (1, 256, 1500), 3, 2, 1),
    Case("video max 2/2", "max", (1, 64, 8, 56, 56), 2, 2),
    Case("video max 3/2", "max", (1, 64, 8, 28, 28), 3, 2, 1),
]


def expand_layouts(cases):
    return [
        case.replace(channels_last=channels_last)
        for case in cases
        for channels_last in (False, True)
    ]


def generate_random_cases(seed):
    rng = random.Random(seed)
    shape_generators = {
        "odd width": lambda: (1, rng.randint(8, 64), rng.randint(20, 99), rng.randint(20, 99) | 1),
        "odd channels": lambda: (2, rng.randint(5, 75) | 1, rng.randint(9, 60), rng.randint(9, 60)),
        "RGB": lambda: (1, 3, rng.randint(200, 700), rng.randint(200, 700)),
        "one channel": lambda: (4, 1, rng.randint(100, 400), rng.randint(100, 400)),
        "tiny planes": lambda: (8, rng.randint(100, 600), rng.randint(4, 8), rng.randint(4, 8)),
        "huge plane": lambda: (1, 1, rng.randint(3000, 4000), rng.randint(3000, 4000)),
    }
    for family, generate_shape in shape_generators.items():
        for reduction in ("max", "average"):
            window = rng.randint(2, 4)
            stride, padding = rng.randint(1, window), rng.randint(0, (window - 1) // 2)
            name = f"{family} {reduction} {window}/{stride}"
            yield Case(name, reduction, generate_shape(), window, stride, padding)


def generate_feature_cases():
    average = RESNET_STEM.replace(name="avg 3/2", reduction="average")
    yield from (RESNET_STEM.replace(dtype=dtype) for dtype in EXTRA_DTYPES)
    yield from (average.replace(dtype=dtype) for dtype in EXTRA_DTYPES if dtype != "int32")
    yield INCEPTION_BRANCH.replace(name="global avg", window=None, dtype="int8")
    yield RESNET_STEM.replace(name="L2 2/2", reduction="l2", window=2, padding=0)
    yield from (
        RESNET_STEM.replace(name=f"L{p} 3/2", reduction="lp", p=p, padding=0) for p in (2, 3)
    )
    yield RESNET_STEM.replace(name="max with indices", operation="pool_with_indices")
    yield RESNET_STEM.replace(name="max backward", operation="pool_backward")
    yield average.replace(name="avg backward", operation="pool_backward")
    yield INCEPTION_BRANCH.replace(
        name="global avg backward", window=None, operation="pool_backward"
    )
    yield RESNET_STEM.replace(name="dilated max", dilation=2)
    for reduction in ("average", "max"):
        yield Case(f"adaptive {reduction}", reduction, (1, 256, 38, 38), output_size=7)


EXTRA_DTYPES = ("float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64")


def generate_dialect_cases():
    arm_params = {"stride_x": 2, "stride_y": 2, "data_layout": "NHWC"}
    tflite_params = {
        "stride_w": 2,
        "stride_h": 2,
        "filter_width": 3,
        "filter_height": 3,
        "padding": "VALID",
    }
    tosa_params = {"kernel": [3, 3], "stride": [2, 2], "pad": [0, 0, 0, 0]}
    max_case = Case("", "max", (1, 64, 113, 113), 3, 2)
    average_case = max_case.replace(reduction="average", channels_last=True)
    armnn_params = {"input_scale": 0.1, "output_scale": 0.2, "pool_width": 3, "pool_height": 3}
    for case, pooling_layer in [
        (max_case, layer("onnx", "MaxPool", kernel_shape=[3, 3], strides=[2, 2])),
        (max_case, layer("caffe", "Pooling", kernel_size=3, stride=2)),
        (
            average_case.replace(channels_last=False),
            layer("paddle", "avg_pool2d", kernel_size=3, stride=2),
        ),
        (max_case.replace(channels_last=True), layer("tflite", "MAX_POOL_2D", **tflite_params)),
        (
            average_case.replace(dtype="int8"),
            layer("tosa", "AVG_POOL2D", input_zp=3, **tosa_params),
        ),
        (
            average_case.replace(dtype="int8"),
            layer("armnn", "Pooling2d", pool_type="Average", **arm_params, **armnn_params),
        ),
        (
            average_case.replace(dtype="float16"),
            layer("acl", "PoolingLayer", pool_type="AVG", pool_size=3, **arm_params),
        ),
    ]:
        yield case.replace(
            name=f"{pooling_layer.system} {case.reduction}", dialect_layer=pooling_layer
        )


def get_cpu_groups(seed):
    batched = [
        case.replace(shape=(32, *case.shape[1:]))
        for case in CLASSIC_NETWORKS[:2] + CLASSIC_NETWORKS[3:8] + OTHER_NETWORKS[:3]
    ]
    return {
        "classic NCHW": CLASSIC_NETWORKS,
        "classic NHWC": [case.replace(channels_last=True) for case in CLASSIC_NETWORKS],
        "other networks": expand_layouts(OTHER_NETWORKS),
        "batch 32": expand_layouts(batched),
        "random shapes": expand_layouts(generate_random_cases(seed)),
        "types and features": expand_layouts(generate_feature_cases()),
        "dialects": list(generate_dialect_cases()),
    }


def select_cpu_groups(seed, substring):
    """Return, by group, the CPU cases that have `substring` in their group name or label."""
    return {
        group: selected
        for group, cases in get_cpu_groups(seed).items()
        if (selected := [case for case in cases if substring in f"{group} {case.label}"])
    }


GPU_DTYPES = ("float32", "float16", "bfloat16", "int8")
ODD_SHAPES = [
    Case("Inception max 3/2", "max", (1, 64, 147, 147), 3, 2),
    Case("Inception avg 3/1", "average", (1, 768, 17, 17), 3, 1, 1),
    Case("Inception avg 5/3", "average", (1, 768, 17, 17), 5, 3),
    Case("squeeze global avg", "average", (1, 288, 35, 35)),
    Case("RGB avg 2/2", "average", (1, 3, 224, 224), 2, 2),
    Case("RGB max 3/2", "max", (1, 3, 479, 641), 3, 2, 1),
]


def get_gpu_groups(seed):
    """Return the GPU benchmarks' cases by group. Each benchmark scales the batch itself."""
    networks = expand_layouts(CLASSIC_NETWORKS + OTHER_NETWORKS + ODD_SHAPES)
    features = [case for case in generate_feature_cases() if case.dtype not in GPU_DTYPES[1:]]
    features += [
        Case(f"{operation} 2/2", "max", (1, 64, 112, 112), 2, 2, operation=operation)
        for operation in ("unpool", "unpool_backward")
    ]
    rng = random.Random(seed)
    return {
        **{dtype: [case.replace(dtype=dtype) for case in networks] for dtype in GPU_DTYPES},
        "random shapes": [
            case.replace(dtype=rng.choice(GPU_DTYPES))
            for case in expand_layouts(generate_random_cases(seed))
        ],
        "other types and operations": expand_layouts(features),
    }
