"""The service's throughput with each `--device`, as the load tester measures and checks it."""

import argparse
import contextlib
import json
import statistics
import subprocess

from ..server_process import POOLSERVE_COMMAND, start_server
from ..tables import print_header, print_row

DEVICES = ("cpu", "cuda", "auto")
WORKLOADS = {  # The workload, and the calls in flight.
    "max 3/2, 16 KiB": ("shape=1x16x16x16,window=3,stride=2,padding=1", 32),
    "max 3/2, 784 KiB": ("shape=1x16x112x112,window=3,stride=2,padding=1", 32),
    "max 3/2, 24.5 MiB": ("resnet50-stem,batch=8", 4),
}


def measure_throughput(address, workload, concurrency, seconds):
    load = [f"--workload={workload}", f"--concurrency={concurrency}", "--inputs=1"]
    duration = [f"--duration={seconds}", "--warmup=0.5"]
    output = subprocess.check_output(
        [*POOLSERVE_COMMAND, "loadtest", address, *load, *duration, "--json"]
    )
    return json.loads(output)["stages"][0]["calls_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one measurement")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start_server(device)) for device in DEVICES]
        for device, server in zip(DEVICES, servers, strict=True):
            print(f"--device {device}: {server.device}")
        addresses = [server.address for server in servers]
        print_header("calls per second", *DEVICES, "auto over the better")
        for name, load in WORKLOADS.items():
            rounds = [
                [measure_throughput(address, *load, arguments.seconds) for address in addresses]
                for _ in range(arguments.rounds)
            ]
            cpu, cuda, auto = map(statistics.median, zip(*rounds, strict=True))
            print_row(name, cpu, cuda, auto, auto / max(cpu, cuda))


if __name__ == "__main__":
    main()
