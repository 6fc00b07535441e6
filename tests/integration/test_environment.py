"""Environment variables, and features missing from the operating system or the Python build.

The client is imported inside functions, after a scenario has removed those features.
"""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from poolserve.service.environment import check_environment
from poolserve_client import InvalidArgumentError
from support.servers import EPHEMERAL_PORT_FLAGS, POOLSERVE_COMMAND, Server, run_python

X = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
KUBERNETES_VARIABLES = {
    "POOLSERVE_PORT": "tcp://192.0.2.1:50051",
    "POOLSERVE_PORT_50051_TCP": "tcp://192.0.2.1:50051",
    "POOLSERVE_PORT_50051_TCP_ADDR": "192.0.2.1",
    "POOLSERVE_PORT_50051_TCP_PORT": "50051",
    "POOLSERVE_PORT_50051_TCP_PROTO": "tcp",
    "POOLSERVE_SERVICE_HOST": "192.0.2.1",
    "POOLSERVE_SERVICE_PORT": "50051",
    "POOLSERVE_SERVICE_PORT_GRPC": "50051",
    "POOLSERVE_METRICS_PORT": "tcp://192.0.2.2:9464",
    "POOLSERVE_METRICS_SERVICE_HOST": "192.0.2.2",
}
# Simulates a Python build for an old glibc.
REMOVE_MEMFD = """
import fcntl, os
for module, prefixes in ((os, ("memfd_", "MFD_")), (fcntl, ("F_SEAL", "F_ADD_SEALS"))):
    for name in [name for name in dir(module) if name.startswith(prefixes)]:
        delattr(module, name)
"""
REMOVE_POSIX_FEATURES = """
import signal, socket, sys
del signal.SIGHUP, socket.AF_UNIX
sys.modules["fcntl"] = None
"""


def run_poolserve(*arguments, env):
    command = [*POOLSERVE_COMMAND, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=30)


def make_startup_environment(directory, code):
    """Return the variables that make every new interpreter run `code` first."""
    (directory / "sitecustomize.py").write_text(code)
    search_path = [str(directory), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}


def test_misspelt_variable_stops_start_up():
    result = run_poolserve("serve", *EPHEMERAL_PORT_FLAGS, env={"POOLSERVE_TOKENFILE": "secret"})
    assert result.returncode == 1
    assert result.stderr == (
        "poolserve: unknown environment variable POOLSERVE_TOKENFILE: "
        "the nearest setting is POOLSERVE_TOKEN_FILE\n"
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("POOLSERVE_TOKEN", "POOLSERVE_TOKEN_FILE"),
        ("poolserve_token_file", "POOLSERVE_TOKEN_FILE"),
        ("POOLSERVER_TOKEN_FILE", "POOLSERVE_TOKEN_FILE"),
        ("POOL_SERVE_TLS_CERT", "POOLSERVE_TLS_CERT"),
        ("POOLSERVE_METRICS_PORT", "POOLSERVE_METRICS_LISTEN"),
    ],
)
def test_unknown_variable_names_the_nearest_setting(name, expected):
    with pytest.raises(InvalidArgumentError, match=f"{name}: the nearest setting is {expected}$"):
        check_environment({name: "1"})


def test_kubernetes_and_library_variables_are_accepted():
    library_variables = {"POOLSERVE_CPU": "native", "POOLSERVE_THREADS": "1", "POOLSERVER": "1"}
    with Server(env=KUBERNETES_VARIABLES | library_variables) as server:
        assert server.http_get("/readyz") == "200 OK\n"


def call_addresses(*addresses):
    from poolserve_client import Client

    for address in addresses:
        with Client(address, timeout=5) as client:
            assert client.max_pool(X).item() == 3
            assert client.server_info().version


def test_loopback_addresses_bypass_the_proxy(server):
    port = server.address.rpartition(":")[2]
    hosts = ["127.0.0.1", "localhost", "LOCALHOST", "dns:///localhost", "ipv4:127.0.0.1"]
    with socket.socket() as proxy:  # Bound but not listening, so it rejects connections.
        proxy.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        env |= dict.fromkeys(["no_proxy", "no_grpc_proxy"], "")
        run_python(call_addresses, *[f"{host}:{port}" for host in hosts], env=env)


def test_only_local_addresses_are_exempt_from_the_proxy():
    from poolserve_client.transport.channel import is_local_address

    local_addresses = [
        "unix:s",
        "unix-abstract:s",
        "[::1]:1",
        "::1",
        "ipv6:[::1]:1,[::1]:2",
        "127.8.0.1",
    ]
    local_addresses += ["[::ffff:127.0.0.1]:1", "pool.localhost.:1", "0.0.0.0:1", "dns:localhost:1"]
    remote_addresses = ["pool.example:1", "localhost.example:1", "192.0.2.1:1", "[2001:db8::1]:1"]
    remote_addresses += ["dns://127.0.0.1:53/pool.example:1"]
    assert list(filter(is_local_address, local_addresses + remote_addresses)) == local_addresses


def call_through_shared_memory(address):
    from poolserve_client import Client

    assert not hasattr(os, "memfd_create")
    with Client(address) as client:
        assert client.max_pool(X).item() == 3
        assert client.stats.through_shared_memory == 1


def test_shared_memory_works_without_os_memfd_create(tmp_path):
    env = make_startup_environment(tmp_path, REMOVE_MEMFD)
    with Server(env=env) as server:
        run_python(call_through_shared_memory, server.address, env=env)
    report = json.loads(run_poolserve("doctor", "--json", env=env).stdout)
    assert report["shared_memory_works"] is True


def call_without_posix_features(address):
    loop = asyncio.new_event_loop()  # Linux's event loop needs AF_UNIX, unlike that of Windows.
    del socket.AF_UNIX, os.fork, os.register_at_fork
    sys.modules["fcntl"] = None
    assert "poolserve_client.client" not in sys.modules
    from poolserve_client import AsyncClient, Client

    with Client(address, timeout=5) as client:
        x = client.empty(X.shape)
        x[...] = X
        assert client.max_pool(x).item() == 3
    assert loop.run_until_complete(AsyncClient(address, timeout=5).max_pool(X)).item() == 3


def test_clients_work_without_posix_features(server):
    run_python(call_without_posix_features, server.address)


def test_serve_prints_one_line_without_posix_features(tmp_path):
    env = make_startup_environment(tmp_path, REMOVE_POSIX_FEATURES)
    result = run_poolserve("serve", *EPHEMERAL_PORT_FLAGS, env=env)
    assert result.returncode == 1
    assert re.fullmatch(r"poolserve: serve is supported on Linux: .*AF_UNIX\n", result.stderr)
    assert "doctor" in run_poolserve("--help", env=env).stdout  # It imports every command.
