"""Turns a job into kernel launches. Gradients and split reductions need more than one."""

import dataclasses
import math
from typing import NamedTuple

from poolserve_client.core.descriptor import Descriptor, Gradient, IndexSpace
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.core.geometry import Axis, Geometry, ceil_div, is_channels_last
from poolserve_client.job import Job, Operation

from .abi import BUFFER_COUNT
from .heuristics.cpu import select_cpu_schedule
from .heuristics.cpu_tiling import MAX_BLOCK_CHANNELS
from .heuristics.gpu import GpuTuning, select_gpu_schedule
from .launch import KernelLaunch, create_launch
from .lowering import create_repair_spec, lower_forward, lower_sum_gradient, pack_scalar_params
from .schedule_config import Schedule
from .spec import UNIT_AXIS, ComputeSpec, Divisor, OpKind, ShapeParams, Target

# The block lengths of a split reduction.
CPU_SPLIT_ELEMENTS, GPU_PLANAR_SPLIT_LENGTH, MIN_SPLIT_LENGTH = 1 << 17, 1 << 12, 1 << 6
MIN_SEPARATED_OVERLAP = 14  # Window over stride. A smaller window fits a GPU's register tile.
MIN_VECTOR_CHANNELS = 8
DEFAULT_TUNING = GpuTuning()
_MASKED_BUFFERS = 0, 2, 1  # The input, the output and the mask.


class ProgramKey(NamedTuple):
    """All of a job that its plan depends on. It names no device and no batch size."""

    operation: Operation
    pooling: Descriptor
    geometry: Geometry
    dtype: str


class Plan(NamedTuple):
    launches: tuple[KernelLaunch, ...]
    temporary_sizes: tuple[int, ...]  # Bytes per sample.


def get_program_key(job: Job) -> ProgramKey:
    return ProgramKey(job.operation, job.pooling, job.geometry, job.dtype)


def create_plan(
    target: Target,
    key: ProgramKey,
    schedule: Schedule | None = None,
    tuning: GpuTuning = DEFAULT_TUNING,
) -> Plan:
    """Return the launches that compute `key` on `target`.

    `schedule` replaces the heuristics' selection in every launch, and must be able to compute each.
    `tuning` holds the parameters of the GPU heuristics. Raises ValueError if no tile of `schedule`
    fits the scratch space or the shared memory.
    """
    return _Planner(target, key, schedule, tuning).create_plan()


def create_repair_plan(target: Target, key: ProgramKey) -> Plan:
    """Return the plan that a CPU runs after a kernel has reported STATUS_RANGE_ERROR."""
    return _Planner(target, key, None, DEFAULT_TUNING).create_repair_plan()


class _Planner:
    """Buffers are numbered in one sequence: the job's inputs, its outputs, then the temporaries."""

    def __init__(
        self, target: Target, key: ProgramKey, schedule: Schedule | None, tuning: GpuTuning
    ) -> None:
        self._operation, pooling, geometry, dtype = key
        self._pooling, self._dtype, self._is_gpu = pooling, dtype, target.uses_gpu_schedules
        self._target, self._schedule, self._tuning = target, schedule, tuning
        self._scalar_params = pack_scalar_params(pooling.without_windows, dtype)
        is_masked = self._operation is Operation.POOL_MASKED
        self._compute, divisor = lower_forward(
            pooling.without_windows, dtype, geometry.axes, is_masked
        )
        is_row_major = pooling.index_space != IndexSpace.TENSOR_COLUMN_MAJOR
        axes = _canonicalize_axes(geometry.axes, may_merge=is_row_major)
        interleaved = geometry.channels if geometry.channels_last else 1
        self._shape = ShapeParams(*axes, interleaved, geometry.channels // interleaved, divisor)
        self._launches: list[KernelLaunch] = []
        self._temporary_sizes: list[int] = []

    def create_plan(self) -> Plan:
        if self._operation is Operation.POOL:
            self._add_forward()
        elif self._operation is Operation.POOL_MASKED:
            self._add_launch(self._compute, self._shape, *_MASKED_BUFFERS)
        elif self._operation is Operation.POOL_WITH_INDICES:
            self._add_launch(self._add_indexing(self._compute, OpKind.ARGMAX), self._shape, 0, 1, 2)
        elif self._operation is Operation.POOL_BACKWARD_WITH_INDICES:
            self._add_indexed_backward()
        elif self._operation is not Operation.POOL_BACKWARD:
            self._add_unpooling()
        elif self._compute.kind is OpKind.FLOAT_SUM:
            self._add_sum_backward()
        else:
            self._add_max_backward()
        return Plan(tuple(self._launches), tuple(self._temporary_sizes))

    def create_repair_plan(self) -> Plan:
        if self._operation is Operation.POOL:
            self._add_launch(create_repair_spec(self._compute), self._shape, 0, 1)
        elif self._operation is Operation.POOL_MASKED:
            self._add_launch(create_repair_spec(self._compute), self._shape, *_MASKED_BUFFERS)
        else:
            passes = lower_sum_gradient(self._compute, self._pooling)
            first_pass, second_pass = map(create_repair_spec, passes)
            self._add_scaled_backward(first_pass._replace(repairs=False), second_pass)
        return Plan(tuple(self._launches), tuple(self._temporary_sizes))

    def _add_forward(self) -> None:
        compute, shape = self._compute, self._shape
        depth, height, width = shape[:3]
        is_sequential = compute.is_ordered or compute.is_scaled
        is_splittable = compute.kind is not OpKind.INTEGER_SUM and not is_sequential
        block_length = CPU_SPLIT_ELEMENTS // shape.channels + MIN_SPLIT_LENGTH
        is_one_work_item = MIN_VECTOR_CHANNELS <= shape.channels <= MAX_BLOCK_CHANNELS
        if is_one_work_item:
            block_length = CPU_SPLIT_ELEMENTS // 4 // shape.channels + MIN_SPLIT_LENGTH
        if self._is_gpu:
            has_vectors = shape.channels >= MIN_VECTOR_CHANNELS
            block_length = MIN_SPLIT_LENGTH if has_vectors else GPU_PLANAR_SPLIT_LENGTH
        length = width.input_size
        if is_splittable and width.is_global and height == UNIT_AXIS and length > 4 * block_length:
            # One huge window has no parallelism, so its blocks are reduced first.
            block_count = ceil_div(length, block_length)
            first = shape._replace(width=Axis(length, block_count, block_length, block_length))
            divisor = self._pooling.divisor or length
            second = shape._replace(width=Axis(block_count, 1, block_count), divisor=divisor)
            mode = compute.divisor if compute.divisor is Divisor.NONE else Divisor.FIXED
            compute = compute._replace(divisor=mode, is_compensated=True)
            self._add_split_reduction(compute, first, second, Divisor.NONE)
        elif (
            is_splittable and self._is_gpu and _should_use_separable_passes(compute, height, width)
        ):
            first = shape._replace(width=_make_identity_axis(length))
            depth, height = (_make_identity_axis(axis.output_size) for axis in (depth, height))
            second = shape._replace(depth=depth, height=height)
            first_divisor = Divisor.NONE if compute.divisor is Divisor.FIXED else compute.divisor
            self._add_split_reduction(compute, first, second, first_divisor)
        else:
            self._add_launch(compute, shape, 0, 1)

    def _add_split_reduction(
        self, compute: ComputeSpec, first: ShapeParams, second: ShapeParams, first_divisor: Divisor
    ) -> None:
        # A GPU's second pass cannot repair its own outputs, since it does not read the input.
        needs_repair_launch = compute.detects_range_errors and self._is_gpu
        if needs_repair_launch:
            compute = compute._replace(detects_range_errors=False)
        dtype = compute.accumulator_dtype
        partial_results = self._add_temporary(2, first, dtype)
        first_pass = compute._replace(output_dtype=dtype, root=1.0, divisor=first_divisor)
        first_pass = first_pass._replace(
            has_gain=False, has_clamp=False, has_scales=False, has_empty=False
        )
        self._add_launch(first_pass, first, 0, partial_results)
        second_pass = compute._replace(input_dtype=dtype, power=1.0, has_signed_powers=True)
        if compute.kind is OpKind.FLOAT_SUM:
            second_pass = second_pass._replace(has_zero_points=False)
        self._add_launch(second_pass, second, partial_results, 1)
        if needs_repair_launch:
            self._add_launch(create_repair_spec(self._compute), self._shape, 0, 1)

    def _add_sum_backward(self) -> None:
        shape, (x, grad_y, grad_x) = self._shape, range(3)
        first_pass, second_pass = lower_sum_gradient(self._compute, self._pooling)
        # A fused kernel divides once for each element of each window, so a CPU needs no overlap.
        is_fusable = self._is_gpu or (
            first_pass.divisor in (Divisor.NONE, Divisor.FIXED)
            and all(axis.window <= axis.stride for axis in shape[:3] if not axis.is_global)
        )
        if is_fusable and first_pass.is_linear and all(axis.dilation == 1 for axis in shape[:3]):
            fused = first_pass._replace(kind=second_pass.kind, output_dtype=self._dtype)
            self._add_launch(fused, shape, grad_y, grad_x, x)
        elif self._is_gpu and first_pass.detects_range_errors:
            self._add_scaled_backward(first_pass, second_pass)
        else:
            window_gradients = self._add_temporary(3, shape, first_pass.output_dtype)
            self._add_launch(first_pass, shape, x, window_gradients, grad_y)
            self._add_launch(second_pass, shape, window_gradients, grad_x, x)

    def _add_scaled_backward(self, first_pass: ComputeSpec, second_pass: ComputeSpec) -> None:
        shape, dtype, (x, grad_y, grad_x) = self._shape, first_pass.accumulator_dtype, range(3)
        window_gradients, scales = (self._add_temporary(3, shape, dtype) for _ in range(2))
        first_pass, second_pass = (
            each._replace(is_scaled=True, detects_range_errors=False)
            for each in (
                first_pass._replace(output_dtype=dtype),
                second_pass._replace(input_dtype=dtype),
            )
        )
        self._add_launch(first_pass, shape, x, window_gradients, grad_y, scales)
        self._add_launch(second_pass, shape, window_gradients, grad_x, x, scales)

    def _add_max_backward(self) -> None:
        compute, shape, dtype, (x, grad_y, grad_x) = (
            self._compute,
            self._shape,
            self._dtype,
            range(3),
        )
        y = self._add_temporary(3, shape, dtype)
        gradient = ComputeSpec(OpKind.MAX_GRAD, dtype, dtype, compute.accumulator_dtype)
        gradient = gradient._replace(magnitude_sign=compute.magnitude_sign)
        if self._pooling.gradient == Gradient.ALL_TIES:
            self._add_launch(compute, shape, x, y)
            self._add_launch(gradient._replace(all_ties=True), shape, grad_y, grad_x, y, x)
            return
        indices = self._add_temporary(3, shape, "int64")
        if self._pooling.missing_index != -1:  # The caller's value may be a valid position.
            pooling = dataclasses.replace(self._pooling, missing_index=-1)
            self._scalar_params = pack_scalar_params(pooling, dtype)
        argmax = self._add_indexing(compute, OpKind.ARGMAX)._replace(index_space=IndexSpace.PLANE)
        self._add_launch(argmax, shape, x, y, indices)
        # Accumulating in the output would round a 16-bit float after every addition.
        can_scatter = dtype == compute.accumulator_dtype and not compute.magnitude_sign
        if can_scatter and shape.channels < MIN_VECTOR_CHANNELS and not self._is_gpu:
            scatter = gradient._replace(kind=OpKind.SCATTER_ADD, allows_missing_index=True)
            self._add_launch(scatter, shape, grad_y, grad_x, indices)
        else:
            self._add_launch(gradient, shape, grad_y, grad_x, indices, x)

    def _add_indexed_backward(self) -> None:
        shape, dtype, (grad_y, indices, grad_x) = self._shape, self._dtype, range(3)
        if dtype == self._compute.accumulator_dtype and not self._is_gpu:
            self._add_launch(
                self._create_index_reader(OpKind.SCATTER_ADD), shape, grad_y, grad_x, indices
            )
            return
        gradient = ComputeSpec(OpKind.MAX_GRAD, dtype, dtype, self._compute.accumulator_dtype)
        self._add_launch(
            self._add_indexing(gradient, OpKind.MAX_GRAD), shape, grad_y, grad_x, indices
        )
        # That kernel ignores an invalid index. A gather, whose result is unused, reports it.
        unused_values = self._add_temporary(3, shape, dtype)
        self._add_launch(
            self._create_index_reader(OpKind.GATHER), shape, grad_x, unused_values, indices
        )

    def _create_index_reader(self, kind: OpKind) -> ComputeSpec:
        """Return the computation of a scatter or a gather on the caller's indices."""
        dtype = self._dtype
        may_be_empty = any(axis.may_be_empty for axis in self._shape[:3])
        return self._add_indexing(ComputeSpec(kind, dtype, dtype, dtype), kind)._replace(
            allows_missing_index=may_be_empty or self._pooling.initial is not None
        )

    def _add_unpooling(self) -> None:
        shape, (values, indices, output) = self._shape, range(3)
        kind = OpKind.SCATTER if self._operation is Operation.UNPOOL else OpKind.GATHER
        compute = self._create_index_reader(kind)
        if kind is OpKind.GATHER or not self._is_gpu:
            self._add_launch(compute, shape, values, output, indices)
            return
        owner_dtype = "int32" if _count_outputs(shape) < 2**31 else "int64"
        depth, height, width = (_make_identity_axis(axis.input_size) for axis in shape[:3])
        unpooled_shape = shape._replace(depth=depth, height=height, width=width)
        owners = self._add_temporary(3, unpooled_shape, owner_dtype)
        for kind in (OpKind.CLEAR_OWNERS, OpKind.CLAIM_OWNERS, OpKind.GATHER_OWNERS):
            compute = compute._replace(kind=kind, accumulator_dtype=owner_dtype)
            self._add_launch(compute, shape, values, output, indices, owners)

    def _add_indexing(self, compute: ComputeSpec, kind: OpKind) -> ComputeSpec:
        """Return `compute` as `kind`, with the fields that define its indices."""
        max_position = math.prod([max(axis.input_size, axis.span) for axis in self._shape[:3]])
        space, layout = self._pooling.index_space, self._pooling.layout
        counts_channels = space not in (IndexSpace.PLANE, IndexSpace.WINDOW)
        return compute._replace(
            kind=kind,
            index_space=space,
            indexes_channels_last=counts_channels and is_channels_last(layout),
            has_wide_positions=max_position >= 2**31,
        )

    def _add_temporary(self, job_buffer_count: int, shape: ShapeParams, dtype: str) -> int:
        """Add a buffer with the output size of `shape`, and return its number."""
        self._temporary_sizes.append(_count_outputs(shape) * DTYPES[dtype].itemsize)
        return job_buffer_count + len(self._temporary_sizes) - 1

    def _add_launch(self, compute: ComputeSpec, shape: ShapeParams, *buffers: int) -> None:
        target, schedule = self._target, self._schedule
        if self._is_gpu:
            selection = select_gpu_schedule(target, compute, shape, schedule, self._tuning)
        else:
            selection = select_cpu_schedule(target, compute, shape, schedule)
        if selection is None:
            raise ValueError(f"no tile of {schedule} fits the shape {shape}")
        all_buffers = (buffers * 2)[:BUFFER_COUNT]
        self._launches.append(create_launch(target, selection, self._scalar_params, all_buffers))


def _count_outputs(shape: ShapeParams) -> int:
    return math.prod([axis.output_size for axis in shape[:3]]) * shape.channels * shape.planes


def _make_identity_axis(size: int) -> Axis:
    return Axis(size, size, 1)


def _canonicalize_axes(axes: tuple[Axis, ...], *, may_merge: bool) -> tuple[Axis, Axis, Axis]:
    """Return exactly three axes. With `may_merge`, adjacent global axes become one."""
    result = [UNIT_AXIS] * 3
    for axis in axes:
        if not axis.is_global:
            result.append(axis)
            continue
        size = axis.input_size
        if may_merge and result[-1].is_global:
            size *= result.pop().input_size
        if size > 1 or len(result) < 3:
            result.append(Axis(size, 1, size))
    return result[-3], result[-2], result[-1]


def _should_use_separable_passes(compute: ComputeSpec, height: Axis, width: Axis) -> bool:
    """Return whether a GPU loads much less by reducing the columns in a launch of their own."""
    if compute.padding_is_zero or height.may_be_empty or width.may_be_empty or compute.has_empty:
        return False
    window = min(height.window, width.window)
    return 1 <= width.stride <= 2 and window >= MIN_SEPARATED_OVERLAP * width.stride
