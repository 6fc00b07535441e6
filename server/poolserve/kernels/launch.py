"""One kernel launch, and the variants of its kernel with more sizes as compile-time constants."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from poolserve_client.core.geometry import Axis

from .abi import pack_shape_params
from .axes import MAX_UNROLLED_TAPS
from .heuristics.common import ScheduleSelection
from .schedule_config import VECTOR_UNROLL, Schedule, SeparableWidthSchedule
from .spec import (
    AXIS_NAMES,
    SHAPE_PARAM_NAMES,
    UNIT_AXIS,
    ComputeSpec,
    KernelSpec,
    ShapeParams,
    Target,
)

Constants = tuple[int | None, ...]
# A generic CPU kernel takes any other power and root as arguments.
_COMMON_EXPONENTS = {(1, 1), (2, 0.5), (2, 1), (1, 0.5)}


class KernelLaunch(NamedTuple):
    generic_kernel: KernelSpec  # With the fewest constants, so that many shapes share it.
    shape: ShapeParams
    scalar_params: bytes
    buffers: tuple[int, ...]  # The planner's buffer numbers. Unused slots repeat earlier ones.
    exponents: tuple[float, float]  # The power and the root, which may not be in `generic_kernel`.

    @property
    def arguments(self) -> bytes:
        return pack_shape_params(*self.shape.flatten()) + self.scalar_params

    @property
    def compute(self) -> ComputeSpec:
        power, root = self.exponents
        return self.generic_kernel.compute._replace(power=power, root=root)

    def specialize_window(self) -> KernelSpec:
        """Return the kernel with its small windows, and any short inner loop, as constants."""
        kernel, shape = self.generic_kernel, self.shape
        names = [
            f"{name}.{field}"
            for name, axis in zip(AXIS_NAMES, shape[:3], strict=True)
            if axis.output_size > 1 and axis.stride and axis.window <= MAX_UNROLLED_TAPS
            for field in ("window", "stride")
        ]
        if not kernel.target.uses_gpu_schedules:
            if len(names) == 2 * sum([axis != UNIT_AXIS for axis in shape[:3]]):
                names.append("divisor")
            names += _get_short_loop_params(kernel.schedule, shape)
        constants, sizes = list(kernel.constants), shape.flatten()
        for index in map(SHAPE_PARAM_NAMES.index, names):
            constants[index] = int(sizes[index])
        return kernel._replace(constants=tuple(constants), is_hot=True)

    def specialize_shape(self) -> KernelSpec:
        """Return the kernel with every size but the plane count as a constant."""
        sizes = zip(SHAPE_PARAM_NAMES, self.shape.flatten(), strict=True)
        constants = tuple([None if name == "planes" else size for name, size in sizes])
        return self.generic_kernel._replace(compute=self.compute, constants=constants, is_hot=True)

    def with_index_bits(self, index_bits: int) -> "KernelLaunch":
        return self._replace(generic_kernel=self.generic_kernel._replace(index_bits=index_bits))


def create_launch(
    target: Target, selection: ScheduleSelection, scalar_params: bytes, buffers: tuple[int, ...]
) -> KernelLaunch:
    compute, schedule, shape, static_params = selection
    sizes = shape.flatten()
    depth, height, width = shape[:3]
    static_fields = _get_static_fields(depth), _get_static_fields(height), _get_static_fields(width)
    select_constants = _create_constant_selector(static_fields, shape.channels == 1, static_params)
    exponents = compute.power, compute.root
    if exponents not in _COMMON_EXPONENTS and not target.uses_gpu_schedules:
        power, root = (
            value if value == 1 else math.copysign(math.inf, value) for value in exponents
        )
        compute = compute._replace(power=power, root=root)
    # `int` fixes the value of a traced size.
    constants = [size if size is None else int(size) for size in select_constants((*sizes, None))]
    kernel = KernelSpec(target, compute, schedule, tuple(constants))
    return KernelLaunch(kernel, shape, scalar_params, buffers, exponents)


def _get_short_loop_params(schedule: Schedule, shape: ShapeParams) -> list[str]:
    """Return the sizes of a CPU's inner loop, if it is so short that its set-up would dominate."""
    max_length = VECTOR_UNROLL * schedule.lanes
    if not isinstance(schedule, SeparableWidthSchedule):
        return ["channels"] * (shape.channels < max_length)
    if shape.channels * shape.width.input_size >= max_length:
        return []
    width_names = [f"width.{field}" for field in Axis._fields]
    return [*width_names, "channels", "tile_width", "scratch_pitch", "tap_group_size"]


def _get_static_fields(axis: Axis) -> tuple[str, ...]:
    """Return the fields that determine which code `axis` needs."""
    if axis == UNIT_AXIS:
        return Axis._fields
    if axis.is_adaptive:
        return ("stride", "dilation", "pad_begin", "pad_end")
    if axis.window == axis.stride == axis.dilation == 1 and not axis.pad_begin:
        return ("window", "stride", "dilation", "pad_begin")
    return ("dilation",) if axis.dilation == 1 else ()


@functools.cache
def _create_constant_selector(
    static_fields: tuple[tuple[str, ...], ...], is_planar: bool, static_params: tuple[str, ...]
) -> Callable[[Constants], Constants]:
    """Return a function from `(*sizes, None)` to the sizes, with None for each run-time one."""
    axes = zip(AXIS_NAMES, static_fields, strict=True)
    names = [f"{axis}.{field}" for axis, fields in axes for field in fields]
    names += [*static_params, *["channels"] * is_planar]
    return operator.itemgetter(*[i if n in names else -1 for i, n in enumerate(SHAPE_PARAM_NAMES)])
