"""A plan bound to a GPU's kernels, and its launches for a given batch size."""

import functools
import math
import operator
from array import array
from collections.abc import Sequence
from typing import Any

from poolserve_client.core.geometry import Axis

from ..kernels.abi import create_gpu_parameters
from ..kernels.heuristics.gpu import compute_grid
from ..kernels.planner import Plan, ProgramKey
from .cache import KernelCache, TieredKernel
from .cuda import CudaDriver, Stream

MAX_INT32_OFFSET = 1 << 30  # Below this, even the sum of two offsets fits 32 bits.


class GpuProgram:
    def __init__(
        self, driver: CudaDriver, kernels: KernelCache[Any], key: ProgramKey, plan: Plan
    ) -> None:
        self.driver, (self.launches, self.temporary_sizes) = driver, plan
        self.checks_indices = key.operation.reads_indices
        self.get_tiered_kernel = functools.cache(lambda launch: TieredKernel(launch, kernels))
        axes, channels, is_channels_last = key.geometry
        self.max_plane_offset = math.prod(map(_get_max_coordinate, axes))
        self.max_plane_offset *= channels if is_channels_last else 1
        self.get_launcher = functools.lru_cache(maxsize=64)(functools.partial(Launcher, self))


class Launcher:
    """The launches of a program on `batch_size` samples, whose tensors have `nbytes` in all."""

    def __init__(self, program: GpuProgram, batch_size: int, nbytes: int) -> None:
        self.checks_indices = program.checks_indices
        self.temporary_sizes = [batch_size * size for size in program.temporary_sizes]
        self._launch_kernel = program.driver.launch_kernel
        self._batch_size, self._nbytes = batch_size, nbytes
        self._launches = []
        for launch in program.launches:
            blocks, threads, shared_bytes = compute_grid(
                launch.generic_kernel, launch.shape, batch_size
            )
            bounds = blocks * threads, nbytes, program.max_plane_offset, abs(launch.shape.divisor)
            index_bits = 32 if max(bounds) < MAX_INT32_OFFSET else 64
            kernel = program.get_tiered_kernel(launch.with_index_bits(index_bits))
            dimensions = blocks, 1, 1, threads, 1, 1, shared_bytes
            select_buffers = operator.itemgetter(*launch.buffers)
            self._launches.append(
                (kernel, dimensions, array("q", launch.arguments), select_buffers)
            )

    def launch(
        self,
        addresses: Sequence[int],
        status_address: int,
        stream: Stream,
        retained_functions: dict[int, Any] | None = None,
    ) -> None:
        """Queue the kernels on the inputs, outputs and temporaries at `addresses`.

        Each function that is launched is added to `retained_functions`, if that is given.
        """
        for kernel, dimensions, arguments, select_buffers in self._launches:
            function = kernel.get_code(self._nbytes)
            if retained_functions is not None:
                retained_functions[function.ptr] = function
            call_words = self._batch_size, *select_buffers(addresses), status_address
            parameters = create_gpu_parameters(arguments.buffer_info()[0], call_words)
            self._launch_kernel(function.ptr, *dimensions, stream, parameters.buffer_info()[0], 0)


def _get_max_coordinate(axis: Axis) -> int:
    """Return an upper bound on the coordinates that a kernel computes along `axis`."""
    last_start = (axis.output_size + 1) * (axis.stride or axis.input_size)
    padding = abs(axis.pad_begin) + abs(axis.pad_end)
    return last_start + axis.span + axis.dilation + axis.input_size + padding
