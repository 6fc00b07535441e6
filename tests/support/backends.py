"""Runs operations on one kernel variant: on the CPU, on a GPU, or on an emulated GPU."""

from poolserve.engine.cache import WindowVariant
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.cuda import CudaDriver
from poolserve.engine.device_router import DeviceRouter
from poolserve.engine.gpu import GpuBackend
from poolserve.kernels.planner import DEFAULT_TUNING
from poolserve_client.arrays import get_data_pointer
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.operations import Operations
from support.fake_cuda import FakeCudaDriver, allocate_guarded


class GuardPageRunner(Operations):
    """Runs each job twice, with its tensors against a guard page on one side and then the other."""

    def _execute(self, job, inputs, out):
        results = []
        for at_end in (False, True):
            tensors = [
                allocate_guarded(t.shape, DTYPES[t.dtype], at_end=at_end)
                for t in job.inputs + job.outputs
            ]
            for tensor, array in zip(tensors, inputs, strict=False):
                tensor[...] = array
            self.run(job, tensors)
            results.append(tensors[len(inputs) :])
        assert [a.tobytes() for a in results[0]] == [a.tobytes() for a in results[1]]
        return results[0][0] if len(job.outputs) == 1 else tuple(results[0])


class CpuRunner(GuardPageRunner):
    """`variant` is generic, specialize_window or specialize_shape."""

    def __init__(self, variant="generic", target=None, schedule=None):
        self.cpu = CpuBackend(1, target, schedule=schedule)
        pin_variant(self.cpu.kernels, variant)

    def run(self, job, tensors):
        DeviceRouter(self.cpu).run([(job, tensors)], job.nbytes)


class EmulatedGpuRunner(GuardPageRunner):
    def __init__(self, variant="generic", tuning=DEFAULT_TUNING, schedule=None):
        self.gpu = GpuBackend(FakeCudaDriver(), schedule=schedule, tuning=tuning)
        pin_variant(self.gpu.kernels, variant)

    def run(self, job, tensors):
        """Skip the alignment check: at a guard page, a tensor's size determines its address."""
        if job.is_nonempty:
            launcher = self.gpu.resident._get_launcher(job)
            self.gpu.resident._launch(launcher, list(map(get_data_pointer, tensors)), 0, False)
            self.gpu.driver.synchronize(0)
        else:
            tensors[-1][...] = 0


class GpuRunner(Operations):
    """Each tensor has an allocation of its own, so that compute-sanitizer sees a stray access."""

    def __init__(self, variant="generic", tuning=DEFAULT_TUNING, schedule=None):
        import cupy

        self._cupy, self._gpu = cupy, GpuBackend(CudaDriver(0), schedule=schedule, tuning=tuning)
        pin_variant(self._gpu.kernels, variant)

    def _execute(self, job, inputs, out):
        with self._cupy.cuda.using_allocator(self._allocate_poisoned):
            arrays = [self._cupy.asarray(x) for x in inputs]
            results, _ = self._gpu.resident._run_job(job, arrays, 0, False)
        results = [result.get() for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _allocate_poisoned(self, size):
        memory = self._cupy.cuda.MemoryPointer(self._cupy.cuda.Memory(size), 0)
        memory.memset(0xA5, size)
        return memory


def pin_variant(cache, variant):
    cache.compile_async = lambda kernel, install: True
    if variant != "generic":
        cache.get_window_variant = lambda launch: WindowVariant(
            cache, getattr(launch, variant)(), None
        )
