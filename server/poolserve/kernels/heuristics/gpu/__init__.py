"""Selects a GPU schedule and its tile sizes.

The selection depends on the computation and on one plane's shape, never on the number of planes
or samples. That fixes the order of every float sum, however a batch is merged or divided.
"""

from .grid import compute_grid
from .selection import select_gpu_schedule
from .tuning import GpuTuning

__all__ = ["GpuTuning", "compute_grid", "select_gpu_schedule"]
