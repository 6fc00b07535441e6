"""Benchmarks a baseline server on a 3x3, stride 2, padding 1 max pool (float32, NCHW).

Run it with the interpreter of the environment that has the baseline installed. It starts the server
on 127.0.0.1, checks its outputs against NumPy, runs closed loops, prints one JSON line per result
and stops the server.

A timed call goes from a NumPy array to a NumPy array, so it includes encoding and decoding.
In the shared-memory modes both arrays are in the shared regions, unless --shm-copy is passed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..serving.h2load import measure_unary_calls
from ..serving.load_generator import (
    HOST,
    TIMEOUT_SECONDS,
    WORKLOADS,
    ClientConfig,
    LaunchSpec,
    LoopStarter,
    ServerConfig,
    is_malloc_tuned,
    measure_load,
    restart_with_tuned_malloc,
    verify_outputs,
)
from . import grpcio_server, triton_server


@dataclass(frozen=True)
class BaselineServer:
    package: str
    modes: tuple[str, ...]
    can_batch: bool
    get_launch_spec: Callable[[ServerConfig], LaunchSpec]
    connect_client: Callable[
        [ServerConfig, ClientConfig], contextlib.AbstractContextManager[LoopStarter]
    ]


BASELINE_SERVERS = {
    "triton": BaselineServer(
        "nvidia-pytriton",
        ("unary", "stream", "unary-shm", "stream-shm", "h2load"),
        True,
        triton_server.get_launch_spec,
        triton_server.connect_client,
    ),
    "grpcio": BaselineServer(
        "grpcio", ("unary",), False, grpcio_server.get_launch_spec, grpcio_server.connect_client
    ),
}


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def wait_until_ready(
    baseline: BaselineServer, server_config: ServerConfig, process: subprocess.Popen[bytes]
) -> None:
    """Wait for a correct response, because the port can open before the model has loaded."""
    probe = ClientConfig("unary", np.zeros((1, 1, 4, 4), np.float32), 1)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            socket.create_connection((HOST, server_config.port), timeout=1).close()
            with baseline.connect_client(server_config, probe) as start_loop:
                verify_outputs(start_loop, probe)
            return
        except (ImportError, AssertionError):
            raise
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{baseline.package} did not become ready") from error
            time.sleep(0.2)


def stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM to the server, then kill the rest of its process group."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            for _ in range(20):  # Its children need time to unlink their semaphores.
                os.killpg(process.pid, signal.SIGTERM)
                time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def start_baseline_server(
    baseline: BaselineServer, instance_count: int, batching: bool
) -> Iterator[ServerConfig]:
    with tempfile.TemporaryDirectory(prefix="baseline-server-") as directory_name:
        server_config = ServerConfig(
            Path(directory_name), find_free_port(), instance_count, batching
        )
        command, extra_environment = baseline.get_launch_spec(server_config)
        log_path = server_config.directory / "server.log"
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(
                command,
                cwd=directory_name,
                env=os.environ | extra_environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=0,
            )
        try:
            wait_until_ready(baseline, server_config, process)
            yield server_config
        except Exception:
            print(log_path.read_text(errors="replace")[-20_000:], file=sys.stderr)
            raise
        finally:
            stop_process_group(process)
            for stale_segment in Path("/dev/shm").glob(f"{server_config.directory.name}*"):
                stale_segment.unlink(missing_ok=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("baseline", choices=BASELINE_SERVERS)
    add("--seconds", type=float, default=3.0, help="length of each timed loop (default: 3)")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--modes", nargs="+", help="default: all of the baseline's modes")
    add(
        "--instances",
        nargs="+",
        type=int,
        default=[1, 2],
        help="Triton instances or grpcio threads (default: 1 2)",
    )
    add("--batching", nargs="+", choices=["on", "off"], default=["on", "off"])
    add("--clients", nargs="+", choices=["sync", "aio"], default=["sync", "aio"])
    add("--stock-malloc", action="store_true", help="leave glibc's malloc untuned on both sides")
    add("--shm-copy", action="store_true", help="copy into and out of shared memory on each call")
    args = parser.parse_args()
    baseline = BASELINE_SERVERS[args.baseline]
    args.modes = args.modes or baseline.modes
    args.batching = args.batching if baseline.can_batch else ["off"]
    if not set(args.modes) <= set(baseline.modes):
        parser.error(f"{args.baseline} has these modes: {', '.join(baseline.modes)}")
    if not 0 < args.seconds <= 600 or min(args.instances) < 1:
        parser.error("--seconds must be in (0, 600] and --instances at least 1")
    try:
        args.version = importlib.metadata.version(baseline.package)
    except importlib.metadata.PackageNotFoundError:
        parser.error(
            f"{baseline.package} is not installed for this Python: run `make bench-service`"
        )
    return args


def generate_client_configs(args: argparse.Namespace) -> Iterator[tuple[str, ClientConfig]]:
    for mode, client, workload in itertools.product(args.modes, args.clients, args.workloads):
        if mode == "h2load" and client != args.clients[0]:
            continue
        shape, max_in_flight = WORKLOADS[workload]
        x = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        shm_copy = args.shm_copy and mode.endswith("shm")
        for in_flight in (1, max_in_flight):
            yield workload, ClientConfig(mode, x, in_flight, client == "aio", shm_copy)


def main() -> None:
    args = parse_arguments()
    baseline = BASELINE_SERVERS[args.baseline]
    if not args.stock_malloc:
        restart_with_tuned_malloc()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda received, frame: sys.exit(128 + received))
    for instance_count, batching in itertools.product(args.instances, args.batching):
        with start_baseline_server(baseline, instance_count, batching == "on") as server_config:
            for workload, config in generate_client_configs(args):
                if config.mode == "h2load":
                    request = triton_server.create_unary_request(config.x)
                    measurement = measure_unary_calls(
                        server_config.target, *request, config, args.seconds
                    )
                else:
                    with baseline.connect_client(server_config, config) as start_loop:
                        measurement = measure_load(start_loop, config, args.seconds)
                labels = {
                    "baseline": args.baseline,
                    "version": f"{baseline.package} {args.version}",
                    "instances": instance_count,
                    "batching": server_config.batching,
                    "tuned_malloc": is_malloc_tuned(),
                    "mode": config.mode,
                    "client": "aio" if config.use_asyncio else "sync",
                    "shm_copy": config.shm_copy,
                    "workload": workload,
                    "in_flight": config.in_flight,
                }
                print(json.dumps(labels | measurement), flush=True)


if __name__ == "__main__":
    main()
