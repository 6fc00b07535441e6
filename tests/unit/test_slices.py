"""Sliced execution of CPU kernels, and the cost estimate that drives it."""

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor
from poolserve.engine import cpu
from poolserve_client.arrays import allocate_array
from poolserve_client.job import Operation, create_job
from support.random_cases import create_random_tensor

X = create_random_tensor(0, (2, 5, 40, 41), "float32")


def start_execution(backend, operation, pooling, *inputs):
    job = create_job(operation, pooling, inputs[0].shape, "float32")
    output = allocate_array(job.outputs[0])
    return backend.run_in_slices([(job, [*inputs, output])], job.nbytes), output


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("operation", [Operation.POOL, Operation.POOL_BACKWARD])
@pytest.mark.parametrize(("reduction", "special_value"), [("max", np.nan), ("l2", 1e30)])
def test_slices_give_the_same_bits_and_never_compile(
    monkeypatch, thread_count, operation, reduction, special_value
):
    monkeypatch.setattr(cpu, "SLICE_SECONDS", 1e-9)
    monkeypatch.setattr(cpu, "TASK_SECONDS", 2e-7)
    pooling, x = Descriptor(reduction=reduction, window=3, stride=2), X.copy()
    x[0, 0, 3, 3] = special_value  # The NaN-safe kernel, or the repair kernel, must also run.
    inputs = (x,) if operation is Operation.POOL else (x, X[:, :, :19, :20].copy())
    backend, slice_count, compile_count = cpu.CpuBackend(thread_count), 0, 0
    execution, output = start_execution(backend, operation, pooling, *inputs)
    for compile_kernel in execution:
        assert backend.kernels.compile_count == compile_count
        if compile_kernel:
            compile_kernel()
            compile_count += 1
        else:
            slice_count += 1
    assert compile_count >= 2 and slice_count > 20
    assert output.tobytes() == getattr(poolserve, operation)(*inputs, pooling).tobytes()


def test_short_compiled_kernel_is_not_suspended():
    backend, pooling = cpu.CpuBackend(1), Descriptor(reduction="max", window=2)
    (compile_kernel,) = start_execution(backend, Operation.POOL, pooling, X)[0]
    assert compile_kernel is not None
    assert list(start_execution(backend, Operation.POOL, pooling, X)[0]) == []


def test_cost_estimate_counts_powers_but_not_dilation():
    def estimate_seconds(operation=Operation.POOL, **fields):
        pooling = Descriptor(**{"reduction": "lp", "window": 3, "stride": 1} | fields)
        job = create_job(operation, pooling, (1, 1, 200_000), "float32")
        return cpu.CpuBackend(1).get_program(job).sample_seconds

    assert estimate_seconds(p=2.5) > 3 * estimate_seconds(p=2)
    backward = Operation.POOL_BACKWARD
    assert estimate_seconds(backward, dilation=50_000) < 20 * estimate_seconds(backward)
