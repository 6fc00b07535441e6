"""Device timing and test data for the GPU benchmarks."""

import concurrent.futures
import multiprocessing
import os
import statistics

import cupy
import torch

import poolserve

LAUNCH_COUNT, ROUND_COUNT = 10, 3
QUEUE_DELAY_CYCLES = 2_000_000  # Long enough for the host to queue every launch of a round.


def measure_device_seconds(*calls):
    """Return each call's median device time. Calls are interleaved; host time is excluded."""
    rounds = []
    for _ in range(ROUND_COUNT):
        events = []
        for call in calls:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()
            torch.cuda._sleep(QUEUE_DELAY_CYCLES)
            start.record()
            for _ in range(LAUNCH_COUNT):
                call()
            stop.record()
            events.append((start, stop))
        torch.cuda.synchronize()
        rounds.append([start.elapsed_time(stop) / 1000 / LAUNCH_COUNT for start, stop in events])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def create_copy_call(moved_bytes):
    """Return a device-to-device copy that reads and writes `moved_bytes` in all."""
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def create_inputs(case):
    """Return the random PyTorch CUDA tensors that the case's operation takes."""
    x = (torch.rand(case.memory_shape, device="cuda") * 100).to(getattr(torch, case.dtype))
    if case.operation == "pool_backward":
        return [x, torch.rand(poolserve.output_shape(x.shape, case.pooling), device="cuda").to(x)]
    if case.operation.startswith("unpool"):
        y, indices = map(torch.from_dlpack, poolserve.pool_with_indices(x, case.pooling))
        return [y if case.operation == "unpool" else x, indices]
    return [x]


def count_moved_bytes(case, inputs, result):
    """Return the bytes that the operation must read and write."""
    ignores_x = case.operation == "pool_backward" and case.reduction == "average"
    outputs = result if isinstance(result, tuple) else [result]
    return sum(array.nbytes for array in (*inputs[ignores_x:], *outputs))


def specialize_kernels(backend, call):
    """Repeat `call` until its shape has specialized kernels, and return its result."""
    for _ in range(6):
        result = call()
        backend.kernels.wait_for_compilation()
    return result


def release_memory():
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def run_in_two_phases(prepare, items):
    """Return `prepare(item)()` for each item.

    Processes run `prepare`, which compiles, in parallel. Only when all have finished do they run
    the functions that it returned, one process at a time, on an otherwise idle machine.
    """
    process_count = min(len(os.sched_getaffinity(0)), len(items), 16)
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(process_count, context) as processes,
    ):
        pending = manager.Queue()
        for entry in [*enumerate(items), *[None] * process_count]:
            pending.put(entry)
        arguments = prepare, pending, manager.Barrier(process_count), manager.Lock()
        futures = [processes.submit(_run_worker, *arguments) for _ in range(process_count)]
        results = dict(pair for future in futures for pair in future.result())
    return [results[index] for index in range(len(items))]


def _run_worker(prepare, pending, barrier, lock):
    try:
        try:
            measure_functions = [(index, prepare(item)) for index, item in iter(pending.get, None)]
            release_memory()
        finally:
            barrier.wait()
        with lock:
            results = [(index, measure()) for index, measure in measure_functions]
            release_memory()
            return results
    finally:
        barrier.wait()  # A process that exits would disturb the next one's timing.
