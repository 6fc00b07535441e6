"""Compares the scheduler's cost estimate with the measured time of CPU kernels, on one thread."""

import argparse
import random
import statistics
import timeit

import numpy as np

from poolserve import Descriptor, PoolError
from poolserve.engine.cpu import CpuBackend
from poolserve_client.arrays import allocate_array
from poolserve_client.job import Operation, create_job

from ..tables import print_header, print_row

MIN_SECONDS, MAX_SECONDS = 50e-6, 0.2


def generate_job(rng):
    """Return a random job, with windows and dilations far larger than a network's."""
    channels, rank = rng.choice([1, 3, 16, 64]), rng.choice([1, 2, 2])
    size = rng.choice([3000, 120_000] if rank == 1 else [14, 56, 300])
    is_planar, reduction = rng.random() < 0.5, rng.choice(["max", "average", "lp"])
    fields = {"reduction": reduction, "layout": "channels_first" if is_planar else "channels_last"}
    if rng.random() < 0.9:
        fields |= {"window": rng.choice([2, 3, 7, 31, 201]), "stride": rng.choice([1, 1, 2, 5])}
        fields["dilation"] = rng.choice([1, 1, 1, 2, size // 4])
    if reduction == "lp":
        fields["p"] = rng.choice([2, 3, 2.5])
    shape = (1, channels, *[size] * rank) if is_planar else (1, *[size] * rank, channels)
    operation = rng.choice([Operation.POOL, *list(Operation)[:3]])
    dtype = rng.choice(["float32", "float32", "float16", "float64", "int8"])
    return create_job(operation, Descriptor(**fields), shape, dtype)


def measure_seconds(backend, job):
    rng = np.random.default_rng(0)
    inputs = [(1 + rng.random(spec.shape)).astype(spec.dtype) for spec in job.inputs]
    requests = [(job, inputs + [allocate_array(spec) for spec in job.outputs])]
    return min(timeit.repeat(lambda: backend.run_batch(requests), number=1, repeat=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    rng, backend, results = random.Random(args.seed), CpuBackend(1), []
    while len(results) < args.count:
        try:
            job = generate_job(rng)
        except PoolError:
            continue
        if MIN_SECONDS < (estimate := backend.get_program(job).sample_seconds) < MAX_SECONDS:
            name = f"{job.operation} {job.dtype} {job.inputs[0].shape} {job.pooling}"
            results.append((measure_seconds(backend, job) / estimate, name))
    results.sort()
    print_header("case", "measured over estimated")
    for ratio, name in results[:4] + results[-8:]:
        print_row(name, ratio)
    print(
        f"\nThe median of {len(results)} is {statistics.median(ratio for ratio, _ in results):.2f}."
    )


if __name__ == "__main__":
    main()
