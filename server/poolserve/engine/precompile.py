"""Compiles kernels at start-up, so that their first calls do not wait."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator

import numpy as np

from poolserve_client.core.descriptor import Descriptor
from poolserve_client.core.dtypes import DTYPES, FLOAT_DTYPES
from poolserve_client.core.errors import InvalidArgumentError
from poolserve_client.job import Job, Operation, create_job

from .cache import SPECIALIZATION_THRESHOLD_BYTES
from .cpu import CpuBackend
from .device_router import DeviceRouter

_DTYPES = ("float32", "float16", "int8")
# The window, stride and padding, and a plane size. A kernel also serves other sizes.
_GEOMETRIES = [
    (3, 2, 1, 56),
    (2, 2, 0, 56),
    (3, 1, 1, 56),
    (3, 2, 0, 55),
    (None, None, 0, 7),
    (None, None, 0, 56),
]


def generate_common_jobs() -> Iterator[Job]:
    """Yield a job for each family, the most common first."""
    families = itertools.product(_DTYPES, _GEOMETRIES, ("max", "average"), ("NCHW", "NHWC"))
    for dtype, (window, stride, padding, size), reduction, layout in families:
        pooling = Descriptor(
            reduction=reduction, window=window, stride=stride, padding=padding, layout=layout
        )
        shape = (1, 64, size, size) if layout == "NCHW" else (1, size, size, 64)
        yield create_job(Operation.POOL, pooling, shape, dtype)


def precompile_kernels(backend: CpuBackend, should_stop: Callable[[], bool]) -> None:
    """Compile one kernel at a time on `backend`, until all are done or `should_stop()`."""
    for job in generate_common_jobs():
        if should_stop():
            return
        for kernel in backend.get_program(job).kernels:
            kernel.compile()


def compile_job(router: DeviceRouter, job: Job) -> None:
    """Compile every kernel that a call of `job` would wait for, and specialize those of the CPU."""
    if not job.is_nonempty:
        return
    for kernel in router.cpu.get_program(job).kernels:
        while not kernel.is_final:
            kernel.get_code(SPECIALIZATION_THRESHOLD_BYTES)
            router.cpu.kernels.wait_for_compilation()
    # The CPU's NaN-safe kernels and the GPU's kernels are selected only when a job runs.
    tensors = [
        np.full(spec.shape, np.nan if spec.dtype in FLOAT_DTYPES else 1, DTYPES[spec.dtype])
        for spec in job.inputs + job.outputs
    ]
    with contextlib.suppress(InvalidArgumentError):  # An index of 1 may be out of range.
        # A batch of such jobs may be large enough for the GPU, even if one job is not.
        router.run_without_cpu_kernel([(job, tensors)], nbytes=sys.maxsize)
        router.cpu.run_batch([(job, tensors)])
