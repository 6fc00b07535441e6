"""Export to the `PoolConfig` of Paddle's first release."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, ReductionFamily

generate_global_candidates = common.generate_no_candidates


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    height, width = common.get_plane_axes(axes)
    required_params: common.Params = {
        "size_x": width.window,
        "stride": width.stride,
        "start": max(-width.pad_begin, 0) or None,
        "padding": max(width.pad_begin, 0) or None,
        "size_y": None if height.window == width.window else height.window,
        "stride_y": None if height.stride == width.stride else height.stride,
        "padding_y": None if height.pad_begin == width.pad_begin else height.pad_begin,
    }
    is_square = all(
        getattr(height, name) == getattr(width, name) for name in ("input_size", "window", "stride")
    )
    # The projection types run without a GPU, but support only square shapes without padding.
    reduction = "max" if family is ReductionFamily.MAX else "avg"
    is_unpadded = height.pad_begin == width.pad_begin <= 0
    pool_types = [f"{reduction}-projection"] if is_square and is_unpadded else []
    pool_types += [f"cudnn-{reduction}-pool"] + ["cudnn-avg-excl-pad-pool"] * (reduction == "avg")
    for pool_type in pool_types:
        yield Candidate("pool", required_params | {"pool_type": pool_type}, {})


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    fields = [
        f'  {name}: "{value}"' if isinstance(value, str) else f"  {name}: {value}"
        for name, value in common.get_ordered_params(layer).items()
    ]
    return "\n".join(["pool_conf {", *fields, "}"])
