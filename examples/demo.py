"""Start a server, pool tensors through it from many threads, and check every response.

Arguments are passed to `poolserve serve`. The default is `--device cuda` where CUDA works.
"""

import concurrent.futures
import json
import subprocess
import sys
import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from poolserve_client import Client, layer

POOLSERVE_COMMAND = [sys.executable, "-m", "poolserve"]
CALL_COUNT, THREAD_COUNT = 4000, 16
TORCH_LAYER = layer("torch", "max_pool2d", kernel_size=3, stride=2)
CAFFE_LAYER = layer("caffe", "Pooling", pool="MAX", kernel_size=3, stride=2)


def print_output_shapes(client):
    x = np.zeros((1, 64, 112, 112), np.float32)
    for pooling in (TORCH_LAYER, CAFFE_LAYER):
        print(f"{pooling}\n    {x.shape} -> {client.pool(x, pooling).shape}")


def pool_concurrently(client):
    inputs = np.random.default_rng(0).random((100, 1, 16, 17, 17), np.float32)
    expected = sliding_window_view(inputs, (3, 3), (3, 4))[:, :, :, ::2, ::2].max((-2, -1))

    def measure_call(call_index):
        start_time = time.perf_counter()
        y = client.pool(inputs[call_index % 100], TORCH_LAYER)
        seconds = time.perf_counter() - start_time
        if not np.array_equal(y, expected[call_index % 100]):
            sys.exit(f"response {call_index} does not match NumPy")
        return seconds

    serial_latencies = [measure_call(call_index) for call_index in range(200)]
    initial_counts, start_time = (
        (client.stats.requests, client.stats.batched_with),
        time.perf_counter(),
    )
    with concurrent.futures.ThreadPoolExecutor(THREAD_COUNT) as executor:
        concurrent_latencies = list(executor.map(measure_call, range(CALL_COUNT)))
    calls_per_second = CALL_COUNT / (time.perf_counter() - start_time)
    mean_batch_size = (client.stats.batched_with - initial_counts[1]) / (
        client.stats.requests - initial_counts[0]
    )
    p50, p99 = np.percentile(concurrent_latencies, [50, 99]) * 1000
    print(f"1 thread: median {np.median(serial_latencies) * 1000:.2f} ms")
    latency = f"median {p50:.2f} ms, p99 {p99:.2f} ms"
    print(f"{THREAD_COUNT} threads: {calls_per_second:,.0f} calls/s, {latency}")
    response_count = CALL_COUNT + len(serial_latencies)
    print(f"mean batch size {mean_batch_size:.1f}; all {response_count} responses match NumPy")
    print(f"calls by device: {dict(client.stats.by_device)}")


def select_device():
    report = json.loads(subprocess.check_output([*POOLSERVE_COMMAND, "doctor", "--json"]))
    return "cuda" if report["cuda_works"] else "cpu"


def main():
    listen_flags = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command = [
        *POOLSERVE_COMMAND,
        "serve",
        *listen_flags,
        *(sys.argv[1:] or ["--device", select_device()]),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline()
            if not line.startswith("{"):
                sys.exit(line)
            startup_record = json.loads(line)
            print(f"serving on {startup_record['listen']} ({startup_record['device']})")
            with Client(startup_record["listen"]) as client:
                print_output_shapes(client)
                pool_concurrently(client)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
