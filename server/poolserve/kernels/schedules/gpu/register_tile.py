"""A thread computes a tile of outputs, whose windows share their loads and partial reductions.

The windows are compiled in, so the code has no loop. Rows are loaded when first needed and outputs
are stored when complete, which keeps only about one window's height of rows in registers.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...axes import SymbolicAxis, Taps, TransposedAxis
from ...context import Coordinates, OutputSlice, State, ravel
from ...gpu_arithmetic import prevent_folding
from ...ir import (
    I64,
    Condition,
    Int,
    Value,
    Variable,
    as_value,
    ceil_div,
    concatenate,
    if_then,
    iota,
    minimum,
)
from ...reductions import InputSlice, Reduction, create_reduction
from ...schedule_config import GpuRegisterTileSchedule
from ...spec import OpKind
from ..common import load_predicated, shuffle_state
from .block import GpuContext, WorkItem, all_true
from .repair import repair_range_errors

Offsets = tuple[int, ...]


class TileAxis(NamedTuple):
    """A tile along one axis. Its inputs are counted from `origin`, so they are Python integers."""

    axis: SymbolicAxis
    first: Int
    length: int

    @property
    def origin(self) -> Int:
        return self._get_origin(self.first)

    def get_taps(self, output: int) -> Taps:
        axis = self.axis
        if isinstance(axis, TransposedAxis):
            first = ceil_div(output + axis.pad_begin - axis.span + 1, axis.stride)
            return Taps(first, (output + axis.pad_begin) // axis.stride + 1 - first)
        return Taps(axis.get_start(output), axis.window, axis.dilation)

    def has_input(self, offset: int) -> Condition:
        """Return whether `origin + offset` is in bounds. Checks that no tile fails are left out."""
        index, size = self.origin + offset, self.axis.input_extent
        always_fits = (self._get_origin(self._get_last_first()) + offset < size) is True
        return all_true([offset >= 0 or index >= 0, always_fits or index < size])

    def has_output(self, offset: int) -> Condition:
        always_fits = (
            offset == 0 or (self._get_last_first() + offset < self.axis.output_extent) is True
        )
        return always_fits or self.first + offset < self.axis.output_extent

    def _get_origin(self, first: Int) -> Int:
        stride = self.axis.stride
        return first // stride if isinstance(self.axis, TransposedAxis) else first * stride

    def _get_last_first(self) -> Int:
        return (self.axis.output_extent - 1) // self.length * self.length


def emit_register_tile(context: GpuContext, schedule: GpuRegisterTileSchedule) -> None:
    reduction = create_reduction(context)
    channel_lanes = 1 if context.is_planar else schedule.lanes
    for item in context.iterate_work_items(context.channels // channel_lanes):
        with repair_range_errors(context, reduction, item, channel_lanes):
            _Tile(context, schedule, reduction, item).emit()


class _Tile:
    """Loads are vectors of channels or, in a plane of one channel, aligned vectors of a row."""

    def __init__(
        self,
        context: GpuContext,
        schedule: GpuRegisterTileSchedule,
        reduction: Reduction,
        item: WorkItem,
    ) -> None:
        self._context, self._reduction = context, reduction
        self._schedule = schedule
        self._plane, self._channel = item.plane, item.vector_index * schedule.lanes
        self._axes = list(map(TileAxis, context.axes, item.coordinates, schedule.thread_tile))
        self._lanes = 1 if context.is_planar else schedule.lanes
        origins = [axis.origin for axis in self._axes]
        self._origin_position = context.get_input_position(origins)
        self._input_origin = self._create_origin(
            context.get_input_offset(self._plane, origins, self._channel)
        )
        self._output_origin = self._create_origin(
            context.get_output_slice(self._plane, item.coordinates, self._channel, 1).offset
        )
        self._load = functools.cache(self._emit_load)
        self._has_input = functools.cache(lambda axis, offset: self._axes[axis].has_input(offset))
        self._get_reducer = functools.cache(self._create_reducer)

    def emit(self) -> None:
        store_width = self._schedule.store_width
        outputs = list(itertools.product(*(range(axis.length) for axis in self._axes)))
        for first in range(0, len(outputs), store_width):
            states = [self._reduce(output) for output in outputs[first : first + store_width]]
            state = tuple(concatenate(parts) for parts in zip(*states, strict=True))
            output_slice = self._get_output_slice(outputs[first], store_width)
            is_in_bounds = all_true(list(map(TileAxis.has_output, self._axes, outputs[first])))
            if self._context.compute.kind in (OpKind.FLOAT_SUM, OpKind.INTEGER_SUM):
                # With only the store in the branch, outputs share their divisors' reciprocals.
                self._reduction.write(state, output_slice._replace(is_in_bounds=is_in_bounds))
            else:
                with if_then(is_in_bounds):
                    self._reduction.write(state, output_slice)

    def _create_origin(self, offset: Int) -> Value:
        """Return `offset` in a form to which a constant is added within the access instruction."""
        context = self._context
        type = I64 if self._schedule.split_axis is None else context.index_type
        return prevent_folding(as_value(offset, context.index_type), context.target).cast(type)

    def _get_output_slice(self, output: Sequence[Int], columns: int) -> OutputSlice:
        context = self._context
        *outer, column = (axis.first + n for axis, n in zip(self._axes, output, strict=True))
        offset = _add_distance(self._output_origin, output, context.get_output_strides())
        coordinates = (*outer, column + iota(columns, context.index_type))
        return OutputSlice(offset, self._lanes * columns, self._plane, coordinates, self._channel)

    def _reduce(self, output: Offsets) -> State:
        if self._schedule.use_van_herk:
            return self._get_reducer((), output[1:])(output[0])
        output_slice = None
        if self._context.compute.kind is OpKind.MAX_GRAD:  # It reads x at the output.
            pairs = zip(output, self._axes, strict=True)
            output_slice = self._get_output_slice(
                [minimum(n, a.axis.output_extent - 1 - a.first) for n, a in pairs], 1
            )
        taps = list(map(TileAxis.get_taps, self._axes, output))
        return self._reduction.fold_window(
            taps, self._lanes, lambda offsets: self._read(offsets, output_slice)
        )

    def _create_reducer(self, outer: Offsets, inner: Offsets) -> Callable[[int], State]:
        """Reduce along one axis, at inputs `outer` of earlier axes and outputs `inner` of later."""

        def read(offset: int) -> State:
            if not inner:
                return self._read((*outer, offset), None)
            return self._get_reducer((*outer, offset), inner[1:])(inner[0])

        return _create_van_herk_reducer(self._reduction, self._axes[len(outer)].axis, read)

    def _read(self, offsets: Coordinates, output_slice: OutputSlice | None) -> State:
        *outer, column = offsets
        assert isinstance(column, int)
        lane = column % self._schedule.lanes if self._context.is_planar else 0
        loaded = self._load((*outer, column - lane), output_slice)
        return shuffle_state(loaded, [lane]) if self._context.is_planar else loaded

    def _emit_load(self, offsets: Offsets, output_slice: OutputSlice | None) -> State:
        context, lanes = self._context, self._schedule.lanes
        offset = _add_distance(self._input_origin, offsets, context.get_input_strides())
        position = self._origin_position + ravel(
            offsets, [axis.input_extent for axis in context.axes]
        )
        coordinates = tuple(axis.origin + n for axis, n in zip(self._axes, offsets, strict=True))
        input_slice = InputSlice(offset, lanes, position, output_slice, coordinates)
        is_in_bounds = all_true([self._has_input(*pair) for pair in enumerate(offsets)])
        reduction = self._reduction
        if reduction.stored_identity is None or lanes == 1 or isinstance(is_in_bounds, bool):
            return load_predicated(
                reduction, is_in_bounds, lanes, lambda: reduction.read(input_slice)
            )
        # Narrow elements fill fewer registers before they are converted than after.
        stored = Variable([as_value(reduction.stored_identity, reduction.input.memory.type, lanes)])
        with if_then(is_in_bounds):
            stored.set([reduction.load_stored(input_slice)])
        return reduction.read(
            input_slice._replace(stored=prevent_folding(stored.get()[0], context.target))
        )


def _add_distance(origin: Value, offsets: Sequence[Int], strides: Sequence[Int]) -> Value:
    distance = sum(n * stride for n, stride in zip(offsets, strides, strict=True))
    return origin + as_value(distance, origin.type)


def _create_van_herk_reducer(
    reduction: Reduction, axis: SymbolicAxis, read: Callable[[int], State]
) -> Callable[[int], State]:
    """Return a function that reduces window `i` by the van Herk/Gil-Werman algorithm.

    With the axis divided into blocks of one window's length, each window is a suffix of one block
    and a prefix of the next. That takes at most three merges per input, for any window.
    """
    window, stride, pad_begin = axis.window, axis.stride, axis.pad_begin
    assert isinstance(window, int) and isinstance(stride, int) and isinstance(pad_begin, int)

    @functools.cache
    def reduce_suffix(index: int) -> State:
        state = read(index - pad_begin)
        return reduction.merge(state, reduce_suffix(index + 1)) if (index + 1) % window else state

    @functools.cache
    def reduce_prefix(index: int) -> State:
        state = read(index - pad_begin)
        return reduction.merge(reduce_prefix(index - 1), state) if index % window else state

    @functools.cache
    def reduce_window(index: int) -> State:
        start = index * stride
        if start % window == 0:
            return reduce_suffix(start)
        return reduction.merge(reduce_suffix(start), reduce_prefix(start + window - 1))

    return reduce_window
