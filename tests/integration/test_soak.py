"""Soak test: a server under randomized clients leaks no memory, descriptors or reservations."""

import concurrent.futures
import contextlib
import random
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import poolserve
from poolserve.service.settings import MIB
from poolserve_client import Client, DeadlineExceededError, UnavailableError
from support.servers import Server, wait_until

MAX_POOLING = poolserve.Descriptor(reduction="max", window=3, stride=2, padding=1)
SAMPLE_COUNT = 100


def run_chaos_client(address, seed, stop_event, completion_counts):
    """Send calls with mixed shapes and timeouts, cancel some, and disconnect during others."""
    rng, values = random.Random(seed), np.random.default_rng(seed).random(2 * MIB, np.float32)
    while not stop_event.is_set():
        with Client(address, shared_memory=rng.random() < 0.5) as client:
            for _ in range(rng.randint(1, 20)):
                channels, max_size = rng.choices([(4, 30), (32, 80), (100, 140)], [40, 8, 1])[0]
                shape = (1, channels, *(rng.randint(max_size // 2, max_size) for _ in range(2)))
                x = values[: np.prod(shape)].reshape(shape)
                timeout_client = client.with_timeout(rng.choice([0.0005, 0.005, 60, 60]))
                futures = [timeout_client.submit(x, MAX_POOLING) for _ in range(rng.randint(1, 8))]
                for future in futures:
                    if rng.random() < 0.1 and future.cancel():
                        continue
                    with contextlib.suppress(DeadlineExceededError):
                        assert np.array_equal(future.result(), poolserve.pool(x, MAX_POOLING))
                        completion_counts[seed] += 1
            pending_call = client.submit(x, MAX_POOLING)
        assert isinstance(pending_call.exception(), UnavailableError | None)


@pytest.mark.parametrize(
    "duration_seconds",
    [1.5, pytest.param(4, marks=pytest.mark.extended), pytest.param(600, marks=pytest.mark.slow)],
)
def test_server_leaks_no_resources_under_soak(duration_seconds):
    stop_event, completion_counts, samples = threading.Event(), Counter(), []
    with (
        Server("--stream-age-seconds", 1) as server,
        concurrent.futures.ThreadPoolExecutor() as executor,
    ):
        process = psutil.Process(server.process.pid)
        initial_fd_count = process.num_fds()
        client_futures = [
            executor.submit(run_chaos_client, server.address, seed, stop_event, completion_counts)
            for seed in range(3)
        ]
        for _ in range(SAMPLE_COUNT):
            time.sleep(duration_seconds / SAMPLE_COUNT)
            rss_mib = process.memory_info().rss / MIB
            samples.append((rss_mib, process.num_fds(), completion_counts.total()))
        stop_event.set()
        for future in client_futures:
            future.result()
        wait_until(server.is_idle)
        wait_until(lambda: process.num_fds() <= initial_fd_count + 2)
        assert server.get_metric("requests_total", code="INTERNAL") == 0
        assert server.get_log_records("error") == []
    early_samples, late_samples = np.array(samples[40:70]), np.array(samples[70:])
    for interval in (early_samples, late_samples):
        rss_mib, fd_count = interval[:, :2].mean(0).round()
        print(f"{rss_mib} MiB, {fd_count} descriptors, {np.ptp(interval[:, 2])} calls")
    if duration_seconds > 60:
        assert late_samples[:, 0].mean() < 1.1 * early_samples[:, 0].mean()
        assert np.ptp(late_samples[:, 2]) > 0.8 * np.ptp(early_samples[:, 2])
