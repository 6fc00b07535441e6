"""Host-side GPU costs: a small call on a resident tensor, batching, and host tensors."""

import functools
import time

import cupy
import torch

import poolserve
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.device_router import DeviceRouter
from poolserve.local import Local
from poolserve_client.arrays import allocate_array
from poolserve_client.job import Device, Operation, create_job

from .. import cases
from ..tables import print_header, print_row
from ..timing import measure_interleaved
from . import timing

SMALL_SHAPE = (1, 16, 16, 16)


def measure_host_seconds(*calls, call_count=200, round_count=25):
    """Return each call's host time in its best round. A round is too short to fill the queue."""

    def measure(call):
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        return (time.perf_counter() - start_time) / call_count

    rounds = [list(map(measure, calls)) for _ in range(round_count)]
    return list(map(min, zip(*rounds, strict=True)))


def report_small_calls():
    x, functional = torch.rand(SMALL_SHAPE, device="cuda"), torch.nn.functional
    cupy_x, out = cupy.asarray(x), torch.empty(1, 16, 8, 8, device="cuda")
    print_header("16 KiB resident call", "host µs", "PyTorch, µs", "ratio")
    for name, baseline in (("max", functional.max_pool2d), ("avg", functional.avg_pool2d)):
        pooling = poolserve.layer("torch", f"{name}_pool2d", kernel_size=3, stride=2, padding=1)
        function = getattr(poolserve, f"{name}_pool")
        calls = {
            "a PyTorch tensor": functools.partial(poolserve.pool, x, pooling),
            "a PyTorch tensor, out=": functools.partial(poolserve.pool, x, pooling, out=out),
            "a CuPy array": functools.partial(poolserve.pool, cupy_x, pooling),
            f"{name}_pool": functools.partial(function, x, 3, stride=2, padding=1),
        }
        baseline_call = functools.partial(baseline, x, 3, 2, 1)
        baseline_seconds, *times = measure_host_seconds(baseline_call, *calls.values())
        for label, seconds in zip(calls, times, strict=True):
            print_row(
                f"{name}, {label}",
                seconds * 1e6,
                baseline_seconds * 1e6,
                seconds / baseline_seconds,
            )
        with torch.cuda.stream(torch.cuda.Stream()):
            baseline_seconds, *times = measure_host_seconds(
                baseline_call, *list(calls.values())[:2]
            )
        for label, seconds in zip(calls, times, strict=False):
            label = f"{name}, {label}, on another stream"
            print_row(label, seconds * 1e6, baseline_seconds * 1e6, seconds / baseline_seconds)


def create_requests(count, shape):
    case = cases.RESNET_STEM.replace(shape=shape)
    job = create_job(Operation.POOL, case.pooling, shape, case.dtype)
    return [(job, [case.create_input(), allocate_array(job.outputs[0])]) for _ in range(count)]


def report_batching(gpu):
    requests = create_requests(256, SMALL_SHAPE)
    run_batched = functools.partial(gpu.run_batch, requests)
    timing.specialize_kernels(gpu, run_batched)
    batched_seconds, unbatched_seconds = measure_interleaved(
        run_batched, lambda: [gpu.run_batch([request]) for request in requests]
    )
    print_header("256 requests of 16 KiB", "batched, µs", "one launch each, µs", "speed-up")
    print_row(
        "max 3/2",
        batched_seconds * 1e6,
        unbatched_seconds * 1e6,
        unbatched_seconds / batched_seconds,
    )


def report_break_even(gpu):
    cpus = CpuBackend(1), CpuBackend(2), CpuBackend()
    print_header("host input, KiB", "GPU, µs", *(f"{cpu.thread_count} CPU threads" for cpu in cpus))
    for plane_count in (1, 16, 256, 2048, 16384):
        (request,) = create_requests(1, (1, plane_count, 64, 64))
        calls = [functools.partial(gpu.run_batch, [request])]
        calls += [functools.partial(cpu.run_batch, [request]) for cpu in cpus]
        for backend, call in zip((gpu, *cpus), calls, strict=True):
            timing.specialize_kernels(backend, call)
        print_row(16 * plane_count, *(seconds * 1e6 for seconds in measure_interleaved(*calls)))
    print()
    for cpu in cpus:
        router = DeviceRouter(cpu, on_fallback=print)
        router.start_gpu(Device.AUTO, lambda: gpu)
        print(f"calibrated: {router.detail}")


def main():
    gpu = Local().get_gpu()
    report_small_calls()
    report_batching(gpu)
    report_break_even(gpu)


if __name__ == "__main__":
    main()
