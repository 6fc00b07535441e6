"""One GPU: its compiled kernels, and the two ways to run a job on it."""

from collections.abc import Sequence

from ..kernels.heuristics.gpu import GpuTuning
from ..kernels.planner import DEFAULT_TUNING, create_plan
from ..kernels.schedule_config import Schedule
from .backend import Request, create_program_cache
from .cache import KernelCache
from .cuda import CudaDriver
from .gpu_pipeline import STAGING_BYTES, HostPipeline
from .gpu_program import GpuProgram
from .gpu_resident import ResidentRunner


class GpuBackend:
    """A GPU's `Backend`. `resident` runs calls on arrays that are already on this GPU.

    `schedule` and `tuning` override the heuristics, as in `create_plan`.
    """

    def __init__(
        self,
        driver: CudaDriver,
        staging_bytes: int = STAGING_BYTES,
        schedule: Schedule | None = None,
        tuning: GpuTuning = DEFAULT_TUNING,
    ) -> None:
        self.driver = driver
        self.kernels = KernelCache(driver.compile)
        self.get_program = create_program_cache(
            lambda key: GpuProgram(
                driver, self.kernels, key, create_plan(driver.target, key, schedule, tuning)
            )
        )
        self.resident = ResidentRunner(driver, self.get_program)
        self._pipeline = HostPipeline(driver, self.get_program, staging_bytes)

    def run_batch(self, requests: Sequence[Request]) -> None:
        self._pipeline.run_batch(requests)
