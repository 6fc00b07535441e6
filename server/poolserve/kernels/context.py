"""The sizes, parameters and buffers of the kernel that is being generated."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from .abi import get_scalar_param_word
from .axes import SymbolicAxis, TransposedAxis
from .buffer import STORAGE_TYPES, TensorBuffer
from .ir import F64, Condition, Int, Pointer, Type, Value, as_value
from .spec import AXIS_NAMES, SHAPE_PARAM_NAMES, KernelSpec

State = tuple[Value, ...]  # A partial reduction.
AxisFactor = Callable[[SymbolicAxis, Int], Int]  # One axis's factor of a per-window quantity.
Coordinates = tuple[Int, ...]


class KernelAbi(Protocol):
    """A kernel's access to its parameters and to its share of the work, on a CPU or a GPU."""

    batch_size: Value

    def load_argument(self, word: int) -> Value: ...

    def get_buffer(self, slot: int, type: Type) -> Pointer: ...

    def report_status(self, status: int) -> None: ...

    def parallel_for(self, count: Int) -> Iterator[Int]:
        """Run the loop body for those of `count` work items that are assigned to this thread."""


Merge = Callable[[State, State], State]


class OutputSlice(NamedTuple):
    """Adjacent elements of the output."""

    offset: Int
    lanes: int
    plane: Int
    coordinates: Coordinates
    channel: Int = 0
    width_factors: Mapping[AxisFactor, Value] | None = None  # If a table already holds them.
    window_factors: Mapping[AxisFactor, Value] | None = None  # The same, over all axes.
    is_in_bounds: Condition = True  # If it is not, a forward sum is computed and not stored.


class CodegenContext:
    def __init__(self, kernel: KernelSpec, abi: KernelAbi) -> None:
        self.target, self.compute, self.schedule = kernel.target, kernel.compute, kernel.schedule
        self.abi = abi
        self.index_type = Type("s", kernel.index_bits)
        sizes: dict[str, Int] = {
            name: abi.load_argument(word).cast(self.index_type) if constant is None else constant
            for word, (name, constant) in enumerate(
                zip(SHAPE_PARAM_NAMES, kernel.constants, strict=True)
            )
        }
        axis_type = TransposedAxis if self.compute.is_transposed else SymbolicAxis
        self.axes: tuple[SymbolicAxis, ...] = tuple(
            axis_type(*(size for name, size in sizes.items() if name.startswith(f"{axis}.")))
            for axis in AXIS_NAMES
        )
        self.channels, self.divisor = sizes["channels"], sizes["divisor"]
        self.tile_height, self.tile_width = sizes["tile_height"], sizes["tile_width"]
        self.scratch_pitch, self.tap_group_size = sizes["scratch_pitch"], sizes["tap_group_size"]
        self.channel_group_size = sizes["channel_group_size"]
        self.tile_planes, self.tile_depth = sizes["tile_planes"], sizes["tile_depth"]
        self.block_threads = sizes["block_threads"]
        self.planes_per_sample = sizes["planes"]
        self.planes = abi.batch_size.cast(self.index_type) * self.planes_per_sample

    def load_scalar_param(self, name: str, type: Type) -> Value:
        word = self.abi.load_argument(get_scalar_param_word(name, is_float=type.is_float))
        return (word.bitcast(F64) if type.is_float else word).cast(type)

    def get_buffer(self, slot: int, dtype: str, *, read_only: bool = False) -> TensorBuffer:
        memory = self.abi.get_buffer(slot, STORAGE_TYPES[dtype])
        on_gpu = self.target.uses_gpu_schedules
        memory = memory._replace(is_aligned=on_gpu, read_only=read_only and on_gpu)
        return TensorBuffer(memory, dtype, self.target)

    def get_input_position(self, coordinates: Sequence[Int]) -> Int:
        """Return the row-major position of an input element within its plane."""
        return ravel(coordinates, [axis.input_extent for axis in self.axes])

    def get_position_offset(self, plane: Int, position: Int, channel: Int = 0) -> Int:
        volume = product([axis.input_extent for axis in self.axes])
        return (plane * volume + position) * self.channels + channel

    def get_input_offset(self, plane: Int, coordinates: Sequence[Int], channel: Int) -> Int:
        """Return the offset of an element in a buffer that has the input's shape."""
        return self.get_position_offset(plane, self.get_input_position(coordinates), channel)

    def get_output_slice(
        self, plane: Int, coordinates: Coordinates, channel: Int, lanes: int
    ) -> OutputSlice:
        pixel_index = ravel((plane, *coordinates), [0, *(axis.output_extent for axis in self.axes)])
        return OutputSlice(
            pixel_index * self.channels + channel, lanes, plane, coordinates, channel
        )

    def multiply_axis_factors(
        self, factor: AxisFactor, output_slice: OutputSlice, type: Type
    ) -> Value:
        """Return the product of `factor` over the axes, for the windows at `output_slice`."""
        if output_slice.window_factors:
            return output_slice.window_factors[factor]
        factors = [
            output_slice.width_factors[factor]
            if output_slice.width_factors and axis is self.axes[-1]
            else as_value(factor(axis, index), type)
            for axis, index in zip(self.axes, output_slice.coordinates, strict=True)
        ]
        return factors[0] * factors[1] * factors[2]


def product(factors: Sequence[Int]) -> Int:
    return math.prod(factors)


def ravel(coordinates: Sequence[Int], sizes: Sequence[Int]) -> Int:
    """Return the row-major index of `coordinates`. The first size is not used."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        index = index * size + coordinate
    return index


def unravel(index: Int, sizes: Sequence[Int]) -> Coordinates:
    """Return the coordinates of a row-major `index`. The first size is not used."""
    coordinates: list[Int] = []
    for size in reversed(sizes[1:]):
        coordinates.append(0 if isinstance(size, int) and size == 1 else index % size)
        index = index // size
    return (index, *reversed(coordinates))
