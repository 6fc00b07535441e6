"""Workloads: presets from the pooling layers of real networks, and the `--workload` parser."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..core import validation
from ..core.descriptor import Descriptor
from ..core.dtypes import Shape, get_dtype_name
from ..core.errors import InvalidArgumentError, make_invalid_argument_error
from ..operations import output_shape

MIXED = "mixed"
PRESETS = {
    "lenet": "shape=1x6x28x28,window=2",
    "alexnet": "shape=1x256x27x27,window=3,stride=2",
    "vgg16": "shape=1x512x28x28,window=2",
    "googlenet": "shape=1x192x56x56,window=3,stride=2,rounding=ceil",
    "inception-v3": "shape=1x192x35x35,op=avg,window=3,stride=1,padding=1",
    "resnet50-stem": "shape=1x64x112x112,window=3,stride=2,padding=1",
    "resnet50-head": "shape=1x2048x7x7,op=avg",
    "densenet121": "shape=1x128x56x56,op=avg,window=2",
    "mobilenet-v2": "shape=1x7x7x1280,op=avg,layout=channels_last,dtype=int8",
    "yolov5-sppf": "shape=1x256x20x20,window=5,stride=1,padding=2",
    "c3d": "shape=1x512x4x14x14,window=2",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """One type of request. `window=None` is global pooling. Sizes apply to every spatial axis."""

    name: str
    shape: Shape
    op: str = "max"
    window: int | None = None
    stride: int | None = None
    padding: int = 0
    rounding: str = "floor"
    layout: str = "channels_first"
    dtype: str = "float32"
    weight: int = 1

    @functools.cached_property
    def pooling(self) -> Descriptor:
        """The descriptor that the workload's calls use."""
        field_names = ("window", "stride", "padding", "rounding", "layout")
        return Descriptor(
            reduction=self.op, **{field: getattr(self, field) for field in field_names}
        )


def parse_workloads(specs: Iterable[str]) -> list[Workload]:
    """Return the workloads of `specs`. Raise InvalidArgumentError if one is invalid.

    Each spec is a preset name, KEY=VALUE pairs, or a preset name followed by overriding pairs.
    """
    workloads: list[Workload] = []
    for spec in specs:
        first_item, comma, overrides = spec.partition(",")
        expanded_specs = (
            [name + comma + overrides for name in PRESETS] if first_item == MIXED else [spec]
        )
        try:
            workloads += map(_parse_workload, expanded_specs)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"--workload={spec!r}: {error}", "--workload") from error
    return workloads


def _parse_workload(spec: str) -> Workload:
    pairs = [pair.strip() for pair in spec.split(",")]
    if "=" not in pairs[0]:
        pairs[:1] = validation.lookup_choice("name", pairs[0], PRESETS).split(",")
    fields = {}
    for key, _, value in (pair.partition("=") for pair in pairs):
        fields[key.lower()] = validation.lookup_choice("key", key, _VALUE_PARSERS)(key, value)
    if "shape" not in fields:
        raise make_invalid_argument_error("shape", None, "is required, as in shape=1x64x56x56")
    if "batch" in fields:
        fields["shape"] = (fields.pop("batch"), *fields["shape"][1:])
    workload = Workload(name=spec, **fields)
    output_shape(workload.shape, workload.pooling, workload.dtype)  # Raises if it is invalid.
    if workload.window and workload.padding >= workload.window:
        raise make_invalid_argument_error(
            "padding", workload.padding, "must be less than the window"
        )
    return workload


def _parse_count(key: str, text: str, minimum: int = 1) -> int:
    if not text.isdecimal():
        raise make_invalid_argument_error(key, text, "must be a non-negative integer")
    return validation.parse_int(key, int(text), minimum)


def _make_choice_parser(*names: str) -> Callable[[str, str], str]:
    return lambda key, text: validation.lookup_choice(key, text, {name: name for name in names})


_VALUE_PARSERS: dict[str, Callable[[str, str], Any]] = {
    "shape": lambda key, text: tuple(_parse_count(key, size) for size in text.split("x")),
    "batch": _parse_count,
    "op": _make_choice_parser("max", "min", "avg", "sum", "l2"),
    "window": _parse_count,
    "stride": _parse_count,
    "padding": functools.partial(_parse_count, minimum=0),
    "rounding": _make_choice_parser("floor", "ceil"),
    "layout": _make_choice_parser("channels_first", "channels_last"),
    "dtype": lambda key, text: get_dtype_name(text),
    "weight": _parse_count,
}
