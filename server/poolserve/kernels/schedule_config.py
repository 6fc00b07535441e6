"""One configuration type for each schedule. Run-time tile sizes are in `ShapeParams`."""

import dataclasses
from typing import ClassVar

VECTOR_UNROLL = 4  # Independent vectors hide each other's latency, and share address arithmetic.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    name: ClassVar[str]
    lanes: int = 1  # Elements in one vector.
    use_compensated_sum: bool = False  # Kahan summation over blocks of terms.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementwiseSchedule(Schedule):
    name = "elementwise"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DirectSchedule(Schedule):
    name = "direct"
    vector_unroll: int = VECTOR_UNROLL


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineBufferSchedule(Schedule):
    name = "line_buffer"
    vector_unroll: int = VECTOR_UNROLL // 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnStripsSchedule(Schedule):
    name = "column_strips"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedPlanesSchedule(Schedule):
    name = "packed_planes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeparableSchedule(Schedule):
    use_vertical_sliding: bool = False  # Van Herk's algorithm along the height.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeparableWidthSchedule(SeparableSchedule):
    name = "separable_width"
    use_grouped_reduction: bool = False  # A two-level reduction along the width.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeparableChannelsSchedule(SeparableSchedule):
    name = "separable_channels"
    use_horizontal_sliding: bool = False  # Van Herk's algorithm along the width.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContiguousReduceSchedule(Schedule):
    name = "contiguous_reduce"
    windows_per_vector: int = 1  # Windows whose final lane reductions share their shuffles.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelReduceSchedule(Schedule):
    name = "channel_reduce"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BroadcastSchedule(Schedule):
    name = "broadcast"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScatterGatherSchedule(Schedule):
    name = "scatter_gather"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuSchedule(Schedule):
    thread_tile: tuple[int, int, int] = (1, 1, 1)  # Outputs per thread along each spatial axis.
    threads_per_window: int = 1
    # With shared-memory staging, the innermost of (plane, depth, height, width) that is divided
    # between blocks. None accesses global memory directly.
    split_axis: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuDirectSchedule(GpuSchedule):
    name = "gpu_direct"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuRegisterTileSchedule(GpuSchedule):
    name = "gpu_register_tile"
    store_width: int = 1  # Adjacent columns of a plane that are stored as one vector.
    use_van_herk: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuWarpReduceSchedule(GpuSchedule):
    name = "gpu_warp_reduce"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuBroadcastSchedule(GpuSchedule):
    name = "gpu_broadcast"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuScatterGatherSchedule(GpuSchedule):
    name = "gpu_scatter_gather"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuElementwiseSchedule(GpuSchedule):
    name = "gpu_elementwise"
