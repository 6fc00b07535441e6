"""The load tester, with a real server and with a fault-injecting proxy."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

import poolserve
from poolserve_client import Client
from poolserve_client.loadtest import driver, report
from poolserve_client.loadtest.cli import command
from poolserve_client.loadtest.plan import Plan, Stage
from poolserve_client.loadtest.statistics import StageStats, merge_stats
from poolserve_client.loadtest.verification import Sample
from poolserve_client.loadtest.workloads import PRESETS, parse_workloads
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire import pooling_pb2_grpc as stubs
from support.servers import POOLSERVE_COMMAND, Server

MODULE_COMMAND = [sys.executable, "-m", "poolserve_client.loadtest"]
SHORT_RUN_FLAGS = ["--duration", "0.3", "--warmup", "0"]
CUSTOM_WORKLOADS = [
    "shape=2x3x17,op=l2,window=4,stride=3,padding=2,rounding=ceil",
    "shape=2x9x8x3,op=avg,window=3,stride=2,padding=1,layout=channels_last,dtype=uint8",
    "shape=1x2x5x6x7,op=avg,window=2,rounding=ceil,dtype=float16",
    "shape=1x2x7x7,window=2,stride=3,padding=1,rounding=ceil,dtype=int64",
    "lenet,op=avg,batch=3,dtype=bfloat16",
    "shape=1x3x9x9,op=min,window=3,padding=1",
    "shape=1x3x9x9,op=sum,window=3,padding=1,dtype=int8",
]


def invoke_loadtest(*arguments):
    return CliRunner().invoke(command, [*SHORT_RUN_FLAGS, *map(str, arguments)])


def run_stages(address, *flags, exit_code=0):
    result = invoke_loadtest(address, "-w", "lenet", "--json", *flags)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)["stages"]


@contextlib.contextmanager
def start_fault_proxy(server, inject_fault):
    """Proxy `server`, calling `inject_fault(response_index, response)` on each response frame.

    Yield the load tester's arguments for the proxy.
    """
    response_indices = itertools.count()

    class ProxyServicer(stubs.PoolServiceServicer):
        def PoolStream(self, requests, context):
            for response in stubs.PoolServiceStub(channel).PoolStream(requests):
                if response.parts:
                    inject_fault(next(response_indices), response)
                yield response

    proxy = grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    stubs.add_PoolServiceServicer_to_server(ProxyServicer(), proxy)
    port = proxy.add_insecure_port("127.0.0.1:0")
    with grpc.insecure_channel(server.address) as channel:
        proxy.start()
        try:
            yield f"127.0.0.1:{port}", "--no-shared-memory"
        finally:
            proxy.stop(0).wait()


@pytest.mark.parametrize("spec", [*PRESETS, *CUSTOM_WORKLOADS])
def test_verification_accepts_only_the_correct_output(spec):
    [workload] = parse_workloads([spec])
    sample = Sample(workload, np.random.default_rng(0))
    y = poolserve.pool(sample.x, sample.pooling, device="cpu")
    corrupted = y.copy()
    corrupted.flat[-1] += 1
    matches = [sample.matches_output(output) for output in (corrupted, y, corrupted, y, y[..., 1:])]
    assert matches == [False, True, False, True, False]


def test_latency_statistics_merge_across_processes():
    worker_stats = [StageStats(), StageStats(), StageStats()]  # The last one stays empty.
    for milliseconds in range(1, 1001):
        worker_stats[milliseconds > 900].record_success(milliseconds / 1e3)
    latencies = merge_stats(pickle.loads(pickle.dumps(worker_stats))).latencies
    actual = [latencies.get_percentile_seconds(percentile) for percentile in (50, 99, 99.9)]
    assert actual == pytest.approx([0.5, 0.99, 0.999], rel=0.002)
    assert latencies.get_mean_seconds() == pytest.approx(0.5005, rel=0.001)
    assert StageStats().latencies.get_percentile_seconds(50) is None


def test_percentile_rank_rounds_up():
    stats = StageStats()
    for seconds in [2e-5] * 59 + [1e8]:  # The rank of p99 is 59.4.
        stats.record_success(seconds)
    actual = [stats.latencies.get_percentile_seconds(percentile) for percentile in (98, 99)]
    assert actual == pytest.approx([2e-5, 1e8], rel=0.001)


def test_worker_shares_sum_to_the_stage_load():
    shares = [
        Stage(seconds=1, in_flight=8, rate=90).get_worker_share(index, 3) for index in range(3)
    ]
    assert [(share.in_flight, share.rate) for share in shares] == [(3, 30), (3, 30), (2, 30)]


def test_sweep_writes_table_json_and_plot(server, tmp_path):
    output_flags = ["--output", tmp_path / "run.json", "--plot", tmp_path / "run.svg"]
    load_flags = f"-w lenet,weight=5 -w {CUSTOM_WORKLOADS[0]} -c 2,16 -p 2 --warmup 0.1".split()
    flags = [*SHORT_RUN_FLAGS, *load_flags, *output_flags]
    arguments = [*POOLSERVE_COMMAND, "loadtest", server.address, *flags]
    terminal_environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    process = subprocess.run(arguments, capture_output=True, text=True, env=terminal_environment)
    assert process.returncode == 0, process.stderr
    assert "16 in flight, warm-up" in process.stderr
    assert "p99.9 ms" in process.stdout
    assert "latency (ms)" in (tmp_path / "run.svg").read_text()
    results = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert [stage["concurrency"] for stage in results] == [2, 16]
    for stage in results:
        assert stage["ok"] > 0 == stage["failed"] == stage["wrong"]
        assert list(stage["latency_ms"].values()) == sorted(stage["latency_ms"].values())
        assert stage["mean_batch_size"] >= 1 and stage["mean_compute_ms"] > 0
        assert stage["shared_memory_fraction"] == (sys.platform == "linux")


def run_with_blocked_verification(server, monkeypatch):
    """Run a closed loop in this process. No output is verified until the stage is over."""
    stage, verify = Stage(seconds=0.5, in_flight=8), Sample.matches_output

    def verify_after_stage(sample, y):
        time.sleep(max(end_time - time.monotonic(), 0))
        return verify(sample, y)

    with Client(server.address) as client:
        plan = Plan(
            client=client, workloads=parse_workloads(["lenet"]), inputs_per_workload=1, seed=0
        )
        load_driver = driver.Driver(plan, 0, lambda stats: None)
        load_driver.verify_samples()
        monkeypatch.setattr(Sample, "matches_output", verify_after_stage)
        end_time = time.monotonic() + stage.seconds
        return report.summarize_stage(stage, load_driver.run_stage(stage))


def test_slow_verification_does_not_lower_the_concurrency(server, monkeypatch):
    monkeypatch.setattr(driver, "MAX_UNVERIFIED_CALLS", 10**6)
    result = run_with_blocked_verification(server, monkeypatch)
    assert result.ok > 2 * result.concurrency
    assert result.mean_in_flight == pytest.approx(result.concurrency)
    assert list(report.find_failures([result], None)) == []


def test_run_fails_if_generator_cannot_sustain_concurrency(server, monkeypatch):
    monkeypatch.setattr(driver, "MAX_UNVERIFIED_CALLS", 2)
    result = run_with_blocked_verification(server, monkeypatch)
    [failure] = report.find_failures([result], max_p99_ms=1e6)
    assert failure.startswith("limited by the load generator at 8 in flight")


@pytest.mark.parametrize("latencies", [(0.004, 0.009), (2e-5, 3e-4), (0.001, 200)])
def test_plot_ticks_are_plain_numbers(tmp_path, latencies):
    results = []
    for seconds in latencies:
        stats = StageStats(
            elapsed_seconds=seconds / 100, client_stats={"requests": 0, "retries": 0}
        )
        stats.record_success(seconds)
        results.append(report.summarize_stage(Stage(seconds=1, in_flight=1), stats))
    report.save_plot(results, "title", tmp_path / "plot.svg")
    labels = re.findall(r"<!-- (.*) -->", (tmp_path / "plot.svg").read_text())
    ticks = [
        label for label in labels[: labels.index("latency (ms)")] if label != "calls per second"
    ]
    assert [tick for tick in ticks if not re.fullmatch(r"[\d,.]+", tick)] == []
    assert len(labels[labels.index("calls per second") + 1 : labels.index("latency (ms)")]) >= 2


def test_open_loop_sends_at_requested_rate(server):
    [stage] = run_stages(server.address, "--rate", 1000, "--no-shared-memory")
    assert 230 < stage["ok"] < 370  # The Poisson mean +/- 4 sigma, at any host speed.
    assert stage["shared_memory_fraction"] == 0


def test_open_loop_terminates_and_counts_dropped_calls_at_excessive_rate(server):
    [stage] = run_stages(server.address, "--rate", 1e8, "--max-backlog", 16, exit_code=1)
    assert stage["ok"] + stage["errors"]["BACKLOG_FULL"] == pytest.approx(3e7, rel=0.01)


def test_open_loop_continues_sending_during_server_stall(server):
    def delay_response(response_index, response):
        if response_index == 1:
            time.sleep(1)

    with start_fault_proxy(server, delay_response) as proxy_arguments:
        [stage] = run_stages(*proxy_arguments, "--rate", 200, "--inputs", 1)
    assert stage["ok"] > 30
    assert stage["latency_ms"]["p50"] > 500


def test_one_incorrect_output_fails_the_run(server):
    def flip_bit(response_index, response):
        if response_index == 4:
            response.payload = bytes([response.payload[0] ^ 1]) + response.payload[1:]

    with start_fault_proxy(server, flip_bit) as proxy_arguments:
        [stage] = run_stages(*proxy_arguments, "-c", 1, exit_code=1)
    assert (stage["wrong"], stage["failed"]) == (1, 0)


def test_failed_calls_are_counted_by_code(server):
    def inject_error(response_index, response):
        if response_index == 4:
            response.parts[0].error.CopyFrom(pb.Error(kind="internal", message="broken"))

    with start_fault_proxy(server, inject_error) as proxy_arguments:
        [stage] = run_stages(*proxy_arguments, "-c", 1, exit_code=1)
    assert stage["errors"] == {"INTERNAL": 1}


def test_p99_above_limit_fails_the_run(server):
    result = invoke_loadtest(server.address, "--max-p99", 0.0001)
    assert result.exit_code == 1
    assert "--max-p99 is 0.0001" in result.stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_loadtest_supports_mutual_tls_and_token(tmp_path):
    cert, key, token = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "token"
    subject_flags = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl_command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject_flags]
    subprocess.run(
        [*openssl_command, "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    token.write_text("first\nsecond\n")
    certificate_flags = ["--tls-cert", cert, "--tls-key", key]
    with Server(*certificate_flags, "--tls-client-ca", cert, "--token-file", token) as tls_server:
        [stage] = run_stages(
            tls_server.address, *certificate_flags, "--tls-ca", cert, "--token-file", token
        )
        unauthenticated_result = invoke_loadtest(
            tls_server.address, *certificate_flags, "--tls-ca", cert
        )
    assert stage["ok"] > 0
    assert unauthenticated_result.exit_code == 1
    assert "token is missing or invalid" in unauthenticated_result.stderr


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-w resnet", "--workload='resnet'"),
        ("-w lenet,widow=3", "widow"),
        ("-w window=3", "shape"),
        ("-w shape=1x2xbig", "shape='big'"),
        ("-w lenet,window=99", "window=99"),
        ("-w lenet,padding=2", "padding=2"),
        ("-c 1,0", "--concurrency"),
        ("-c 1 -p 2", "--concurrency=1"),
        ("-c 1 -r 1", "not both"),
        ("-r nan", "--rate"),
        ("-d inf", "--duration"),
        ("--plot run.txt", "run.txt"),
        ("--output absent/run.json", "absent/run.json"),
        ("--output --no-shared-memory", "expected a file name"),
        (f"--token-file {os.devnull}", "--token-file"),
        (f"--tls-key {os.devnull}", "--tls-cert"),
    ],
)
def test_usage_error_names_the_invalid_flag(server, flags, expected_message):
    result = invoke_loadtest(server.address, *flags.split())
    assert result.exit_code == 2
    assert expected_message in result.stderr


def test_unreachable_server_prints_one_line_error(tmp_path):
    arguments = [*MODULE_COMMAND, f"unix:{tmp_path}/none", "--timeout", "0.3"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert line.startswith("loadtest: ") and "none" in line


def test_loadtest_runs_without_server_package(server, tmp_path):
    for name in ("poolserve", "llvmlite"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not for the load tester')")
    search_path = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    process = subprocess.run(
        [*MODULE_COMMAND, server.address, *SHORT_RUN_FLAGS], capture_output=True, env=environment
    )
    assert process.returncode == 0, process.stderr
