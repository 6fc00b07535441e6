"""Batches of host requests, for tests that call a backend directly."""

import numpy as np

import poolserve
from poolserve_client.arrays import allocate_array
from poolserve_client.job import Operation, create_job
from support.random_cases import create_random_tensor

MAX_POOLING = poolserve.Descriptor(reduction="max", window=2)


def create_requests(pooling=MAX_POOLING, operation=Operation.POOL, batch_sizes=(1, 3, 2)):
    requests = []
    for seed, batch_size in enumerate(batch_sizes):
        job = create_job(operation, pooling, (batch_size, 3, 7, 9), "float32")
        inputs = [create_random_tensor(seed, tensor.shape, tensor.dtype) for tensor in job.inputs]
        requests.append((job, [*inputs, *map(allocate_array, job.outputs)]))
    return requests


def assert_outputs_match_the_cpu(requests):
    for job, tensors in requests:
        inputs, outputs = tensors[: len(job.inputs)], tensors[len(job.inputs) :]
        expected = getattr(poolserve, job.operation)(*inputs, job.pooling)
        np.testing.assert_equal(tuple(outputs) if outputs[1:] else outputs[0], expected)
