"""Kernel specifications: hashable values that determine the generated code, and key its cache."""

import struct
from enum import StrEnum, auto
from typing import NamedTuple

from poolserve_client.core.descriptor import Accumulator, IndexSpace, IntegerRounding
from poolserve_client.core.geometry import Axis

from .schedule_config import Schedule


class Target(NamedTuple):
    """A processor. GPU schedules can be compiled for a CPU, which is how they are tested."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    uses_gpu_schedules: bool = False

    @property
    def is_ptx(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_packed_16_bit_floats(self) -> bool:
        """Whether it is a GPU with bfloat16 conversions and two-lane 16-bit maxima."""
        return self.is_ptx and self.cpu != "sm_75"

    @property
    def has_float16_conversion(self) -> bool:
        return not self.is_x86 or "+f16c" in self.features


class OpKind(StrEnum):
    """What a kernel computes. Buffer 0 is its input and buffer 1 its output; others are noted."""

    MAX = auto()
    ARGMAX = auto()  # Also writes indices.
    FLOAT_SUM = auto()
    INTEGER_SUM = auto()
    SUM_GRAD_SCALE = auto()  # Backward pass 1: grad_y times each window's factor of the derivative.
    SUM_GRAD_ACCUMULATE = auto()  # Backward pass 2: sums those for each element. Also reads x.
    MAX_GRAD = auto()  # Sums grad_y at each maximum. Also reads indices (or y), and x.
    SCATTER = auto()  # Writes each value at its index. Reads indices.
    SCATTER_ADD = auto()
    GATHER = auto()  # Reads each value from its index.
    # The three passes of a parallel scatter. An owner is the last value with an element's index.
    CLEAR_OWNERS = auto()
    CLAIM_OWNERS = auto()  # Reads indices, and writes owners with an atomic maximum.
    GATHER_OWNERS = auto()  # Reads owners too.


class Divisor(StrEnum):
    NONE = auto()
    FIXED = auto()
    IN_BOUNDS = auto()
    PADDED = auto()


class ComputeSpec(NamedTuple):
    """What is computed over one window. Its run-time parameters are `ScalarParams`."""

    kind: OpKind
    input_dtype: str
    output_dtype: str
    accumulator_dtype: str

    is_masked: bool = False  # Whether buffer 2 holds a byte for each pixel, which is 0 if absent.
    is_minimum: bool = False  # Whether a maximum compares in the reverse order.
    ignores_nan: bool = False
    assume_no_nan: bool = False  # Uses plain comparisons, and reports STATUS_NAN_DETECTED.
    has_initial: bool = False
    magnitude_sign: int = 0  # 1 selects the maximum of |x|, and -1 the minimum.
    padding_is_zero: bool = False
    index_space: IndexSpace | str = IndexSpace.PLANE
    # Whether indices count in channels-last order. The memory order may be the other one.
    indexes_channels_last: bool = False
    has_wide_positions: bool = False
    allows_missing_index: bool = False

    # In a generic kernel, an infinite `power` or `root` stands for an argument of the same sign.
    power: float = 1.0
    has_signed_powers: bool = True
    root: float = 1.0
    divisor: Divisor = Divisor.NONE
    has_gain: bool = False
    accumulator: Accumulator | str = Accumulator.ACCURATE
    rounding: IntegerRounding | str = IntegerRounding.NEAREST
    is_compensated: bool = False  # For any term count, since it is one pass of a split reduction.
    detects_range_errors: bool = False  # Whether a sum or a power can overflow or underflow.
    is_scaled: bool = False  # Whether it divides each window by a scale, which prevents that.
    repairs: bool = False  # Whether it replaces only the wrong outputs of a plain kernel.
    fits_float32: bool = False  # Whether every integer sum is exact as a float32.
    has_small_sums: bool = False  # Whether every integer sum is below MAX_SMALL_SUM.
    is_packed: bool = False  # Whether a GPU compares two 16-bit lanes in each instruction.
    has_canonical_nan: bool = False  # Whether the hardware gives every NaN result the same bits.

    has_zero_points: bool = False
    has_scales: bool = False
    has_empty: bool = False
    has_clamp: bool = False
    is_linear: bool = False  # A gradient that does not depend on x.
    guards_zero: bool = False
    all_ties: bool = False

    @property
    def is_ordered(self) -> bool:
        """Whether elements must be added sequentially, in row-major order."""
        rounds_each_step = self.has_scales or self.accumulator != Accumulator.ACCURATE
        return rounds_each_step and self.kind is OpKind.FLOAT_SUM

    @property
    def reads_positions(self) -> bool:
        """Whether each lane needs its position, so that a vector cannot mix pixels and channels."""
        return self.is_masked or self.kind is OpKind.ARGMAX

    @property
    def counts_absent_elements(self) -> bool:
        """Whether the result depends on how many of a window's elements are masked."""
        has_count = self.divisor in (Divisor.IN_BOUNDS, Divisor.PADDED)
        return self.is_masked and (has_count or self.has_empty or self.ignores_nan)

    @property
    def is_transposed(self) -> bool:
        """Whether it iterates over the elements of x, and reduces the windows that cover each."""
        return self.kind in (OpKind.SUM_GRAD_ACCUMULATE, OpKind.MAX_GRAD)


class ShapeParams(NamedTuple):
    """Every size that a kernel needs except the batch size. Any can be a compile-time constant."""

    depth: Axis
    height: Axis
    width: Axis
    channels: int  # Interleaved in memory: 1 for channels first.
    planes: int  # Per sample: 1 for channels last.
    divisor: int = 1
    tile_height: int = 1  # Output rows in a tile.
    tile_width: int = 1  # Output columns in a tile.
    scratch_pitch: int = 1  # Elements from one line of scratch space to the next.
    tap_group_size: int = 1  # Taps in one partial result of a grouped reduction.
    channel_group_size: int = 1  # Channel vectors of one pixel that adjacent GPU threads take.
    tile_planes: int = 1  # Planes in a GPU block's tile, or in a CPU's packed group.
    tile_depth: int = 1  # Output layers in a GPU block's tile.
    block_threads: int = 1

    def flatten(self) -> tuple[int, ...]:
        return (*self.depth, *self.height, *self.width, *self[3:])


AXIS_NAMES = ShapeParams._fields[:3]
SHAPE_PARAM_NAMES = (
    *(f"{axis}.{name}" for axis in AXIS_NAMES for name in Axis._fields),
    *ShapeParams._fields[3:],
)


class ScalarParams(NamedTuple):
    """The numeric parameters of a `ComputeSpec`. They are always loaded at run time."""

    initial: float = float("-inf")
    empty: float = 0
    gain: float = 1.0
    clamp_min: float = float("-inf")
    clamp_max: float = float("inf")
    # A plain sum's result is free of range errors if its magnitude is between these.
    min_trusted: float = 0
    max_trusted: float = float("inf")
    input_scale: float = 1.0
    output_scale: float = 1.0
    input_zero_point: int = 0
    output_zero_point: int = 0
    missing_index: int = -1
    nan: float = float("nan")
    power: float = 1.0
    root: float = 1.0

    def pack(self) -> bytes:
        """Return every value as a float64, followed by every value as an int64."""
        integers = [round(min(max(n, -(2**63)), 2**63 - 1)) if n == n else 0 for n in self]
        return struct.pack(f"{len(self)}d{len(self)}q", *self, *integers)


class KernelSpec(NamedTuple):
    target: Target
    compute: ComputeSpec
    schedule: Schedule
    constants: tuple[int | None, ...]  # One for each of SHAPE_PARAM_NAMES, or None to load it.
    index_bits: int = 64
    is_hot: bool = False  # Whether it is compiled with the full optimization pipeline.

    @property
    def name(self) -> str:
        return f"{self.compute.kind}_{self.compute.input_dtype}_{self.schedule.name}"


SCATTER_GATHER_KINDS = (OpKind.SCATTER, OpKind.SCATTER_ADD, OpKind.GATHER)
UNIT_AXIS = Axis(1, 1, 1)

SCRATCH_BYTES = 256 << 10  # The size of each scratch array on a CPU kernel's stack.
TABLE_LENGTH = 4096  # The maximum number of elements in one output row of a CPU tile.
MAX_SLIDING_WINDOWS = 16  # The maximum number of windows that share one partial reduction.
GROUPS_PER_ROW = 32  # The groups of pixels that `channel_reduce` merges into one scratch row.
MAX_SMALL_SUM = 1 << 19  # Below this, a GPU divides an integer sum through float32.
WARP_THREADS, MAX_BLOCK_THREADS = 32, 256
GPU_ACCESS_BYTES = 16
