"""The clients across a fork. Each scenario has its own process, with no other gRPC channel."""

import asyncio
import concurrent.futures
import os
import signal
import threading
import traceback

import numpy as np
import pytest

from poolserve_client import AsyncClient, Client, Descriptor, UnavailableError
from support.servers import Server, run_python

X = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
MAX_POOLING = Descriptor(reduction="max", window=2)
EXPECTED = X[..., 1::2, 1::2]


def start_child(function):
    if pid := os.fork():
        return pid
    signal.alarm(20)
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_child(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def fork_during_calls(address, fork_count):
    client, async_client = (cls(address, shared_memory=False) for cls in (Client, AsyncClient))
    is_finished = threading.Event()

    def call_server():
        np.testing.assert_array_equal(client.pool(X, MAX_POOLING), EXPECTED)
        np.testing.assert_array_equal(asyncio.run(async_client.pool(X, MAX_POOLING)), EXPECTED)
        assert client.server_info().version

    def call_until_finished():
        while not is_finished.is_set():
            call_server()

    call_server()
    with concurrent.futures.ThreadPoolExecutor() as executor:
        callers = [executor.submit(call_until_finished) for _ in range(2)]
        try:
            for _ in range(int(fork_count)):
                wait_for_child(start_child(call_server))
        finally:
            is_finished.set()
    for caller in callers:
        caller.result()


@pytest.mark.parametrize("fork_count", [10, pytest.param(40, marks=pytest.mark.extended)])
@pytest.mark.parametrize("env", [{}, {"GRPC_ENABLE_FORK_SUPPORT": "1"}], ids=["default", "enabled"])
def test_fork_during_tcp_calls_keeps_parent_and_child_usable(server, env, fork_count):
    result = run_python(
        fork_during_calls, server.address, fork_count, env=env | {"GRPC_VERBOSITY": "INFO"}
    )
    # If gRPC skips its fork handlers, the child can abort intermittently.
    assert "skipping fork() handlers" not in result.stderr


def fork_until_call_completes(address):
    future = Client(address, shared_memory=False, timeout=20).submit(X, MAX_POOLING)
    while not future.done():
        wait_for_child(start_child(lambda: None))
    np.testing.assert_array_equal(future.result(), EXPECTED)


def test_repeated_forks_do_not_starve_a_long_call():
    with Server("--max-wait-ms", 1200) as server:  # Longer than the first drain timeout.
        run_python(fork_until_call_completes, server.address)


def fork_with_open_stream(address):
    client = Client(address, shared_memory=False)

    def expect_error():
        for call in (lambda: client.pool(X, MAX_POOLING), client.server_info):
            with pytest.raises(UnavailableError, match=r"'spawn'.*GRPC_ENABLE_FORK_SUPPORT"):
                call()
        assert client.stats.retries == 0

    client.pool(X, MAX_POOLING)
    wait_for_child(start_child(expect_error))
    np.testing.assert_array_equal(client.pool(X, MAX_POOLING), EXPECTED)


def test_child_error_suggests_spawn_when_grpc_fork_support_is_disabled(server):
    run_python(fork_with_open_stream, server.address, env={"GRPC_ENABLE_FORK_SUPPORT": "False"})


def fork_with_shared_arrays(address):
    client, closed_client = Client(address), AsyncClient(address)
    x, out = client.empty(X.shape), client.empty(EXPECTED.shape)
    orphaned_view = closed_client.empty((3000,))[1000:]
    asyncio.run(closed_client.close())
    del closed_client
    x[...], out[...], orphaned_view[...] = X, -1, 7
    read_descriptor, write_descriptor = os.pipe()

    def check_child_arrays():
        os.read(read_descriptor, 1)  # The parent has now overwritten its arrays.
        np.testing.assert_array_equal(x, X)
        assert (out == -1).all() and (orphaned_view == 7).all()
        x[...], orphaned_view[...] = X + 200, 9
        wait_for_child(start_child(lambda: x.fill(0)))
        np.testing.assert_array_equal(client.pool(x, MAX_POOLING, out=out), EXPECTED + 200)

    pid = start_child(check_child_arrays)
    x[...], orphaned_view[...] = X + 100, 8
    client.pool(x, MAX_POOLING, out=out)
    os.write(write_descriptor, b"1")
    wait_for_child(pid)
    np.testing.assert_array_equal(x, X + 100)
    np.testing.assert_array_equal(out, EXPECTED + 100)
    assert (orphaned_view == 8).all()
    assert client.stats.through_shared_memory == 1


def test_shared_arrays_are_private_after_a_fork_and_keep_their_contents(server):
    run_python(fork_with_shared_arrays, server.address)
