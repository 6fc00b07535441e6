"""Failover and scale-out under verified load, behind HAProxy with the shipped configuration.

As in compose, replicas have the same ports on different addresses, and HAProxy finds them in DNS.
"""

import collections
import contextlib
import os
import signal
import socket
import socketserver
import struct
import sys
import threading
import time

import numpy as np
import pytest

from poolserve_client import Client, PoolError
from poolserve_client.loadtest.verification import Sample
from poolserve_client.loadtest.workloads import parse_workloads
from support.servers import Server, wait_until
from support.subprocesses import DEPLOY_DIRECTORY, find_free_ports, requires_programs, start_process
from support.transport_marks import parametrize_transport, parametrize_transport_extended_tcp

pytestmark = [
    requires_programs("haproxy"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8"),
]
CALLER_COUNT = 8


class DnsHandler(socketserver.BaseRequestHandler):
    """Responds to every A query with `server.hosts`."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]
        hosts = list(self.server.hosts) if question[-4:-2] == b"\0\1" else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4)
        records = b"".join(record + socket.inet_aton(host) for host in hosts)
        connection.sendto(header + question + records, self.client_address)


class Cluster:
    def __init__(self, stack):
        self._stack = stack
        proxy_port, self._port, self._admin_port = find_free_ports(3)
        self.address = f"127.0.0.1:{proxy_port}"
        self._dns_server = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), DnsHandler))
        self._dns_server.hosts = set()
        threading.Thread(target=self._dns_server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(self._dns_server.shutdown)
        self.replicas = [self.start_replica(replica_index) for replica_index in range(2)]
        variables = {
            "PROXY_LISTEN": self.address,
            "NAMESERVER": f"127.0.0.1:{self._dns_server.server_address[1]}",
            "REPLICAS": f"poolserve.test:{self._port}",
            "REPLICA_STATUS_PORT": str(self._admin_port),
        }
        config = DEPLOY_DIRECTORY / "haproxy.cfg"
        stack.enter_context(
            start_process("haproxy", "-db", "-f", config, env=os.environ | variables)
        )

    def start_replica(self, replica_index):
        host = f"127.0.0.{replica_index + 2}"
        flags = f"--listen={host}:{self._port}", f"--metrics-listen={host}:{self._admin_port}"
        replica = self._stack.enter_context(Server(*flags))
        self._dns_server.hosts.add(host)
        return replica


@pytest.fixture
def cluster():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


def count_successes(replica):
    return replica.get_metric("requests_total", code="OK")


def wait_for_successes(replica, target_count):
    wait_until(lambda: count_successes(replica) > target_count, timeout_seconds=60)


def wait_for_load(*replicas):
    for replica in replicas:
        wait_for_successes(replica, count_successes(replica) + 200)


@contextlib.contextmanager
def run_verified_load(cluster, shared_memory):
    """Generate load during the block, and assert that every call returns the expected output."""
    rng = np.random.default_rng(0)
    workloads = parse_workloads(["lenet", "resnet50-head"] * (CALLER_COUNT // 2))
    samples = [Sample(workload, rng) for workload in workloads]
    outcomes, stop_event = [], threading.Event()

    def run_caller(sample):
        while not stop_event.is_set():
            try:
                is_correct = sample.matches_output(client.pool(sample.x, sample.pooling))
                outcomes.append("correct" if is_correct else "incorrect")
            except PoolError as error:
                outcomes.append(repr(error))

    with Client(cluster.address, shared_memory=shared_memory) as client:
        callers = [threading.Thread(target=run_caller, args=(sample,)) for sample in samples]
        for caller in callers:
            caller.start()
        try:
            wait_for_load(*cluster.replicas)
            yield client.stats
        finally:
            stop_event.set()
            for caller in callers:
                caller.join()
        counts = collections.Counter(outcomes)
        print(f"{dict(counts)}, {client.stats.retries} retries")
        assert set(counts) == {"correct"}
        assert bool(client.stats.through_shared_memory) == shared_memory


@pytest.mark.extended
@parametrize_transport
def test_rolling_restart_fails_no_call(cluster, shared_memory):
    with run_verified_load(cluster, shared_memory):
        for replica_index, replica in enumerate(cluster.replicas):
            assert replica.stop() == 0
            wait_for_load(cluster.start_replica(replica_index))


@parametrize_transport_extended_tcp
def test_killed_replica_fails_no_call(cluster, shared_memory):
    killed_replica, remaining_replica = cluster.replicas
    with run_verified_load(cluster, shared_memory) as stats:
        initial_retries = stats.retries
        killed_replica.process.send_signal(signal.SIGSTOP)  # Pending calls accumulate.
        time.sleep(0.2)
        killed_replica.process.kill()
        wait_for_load(remaining_replica)
        assert stats.retries > initial_retries


@pytest.mark.extended
@parametrize_transport
def test_frozen_replica_fails_no_call(cluster, shared_memory):
    frozen_replica, _ = cluster.replicas
    with run_verified_load(cluster, shared_memory) as stats:
        initial_retries, start_time = stats.retries, time.monotonic()
        frozen_replica.suspend_process()
        wait_until(lambda: stats.retries > initial_retries)
    print(f"every call completed after {time.monotonic() - start_time:.1f} s")
    frozen_replica.process.kill()


@parametrize_transport
@pytest.mark.slow
def test_new_replica_receives_load(cluster, shared_memory):
    with run_verified_load(cluster, shared_memory):
        new_replica = cluster.start_replica(2)
        wait_for_load(new_replica)
        replicas = [*cluster.replicas, new_replica]
        initial_counts = np.array([count_successes(replica) for replica in replicas])
        for _ in range(3):
            wait_for_load(*replicas)
        call_counts = [count_successes(replica) for replica in replicas] - initial_counts
        print(f"shares: {call_counts / call_counts.sum()}")
        assert call_counts[-1] / call_counts.sum() > 0.2
