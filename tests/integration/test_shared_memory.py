"""The shared-memory transport: array lifetime, isolation, quota and clean-up."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import poolserve
from poolserve_client import Client, DeadlineExceededError, InvalidArgumentError
from poolserve_client.transport.shared_memory import accept_offer
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire import unix_socket
from support.grpc_helpers import connect_stub, create_max_request
from support.random_cases import create_random_tensor
from support.servers import Server, wait_until

X = create_random_tensor(0, (2, 3, 8, 8), "float32")
MAX_POOLING = poolserve.Descriptor(reduction="max", window=2)


def copy_to_shared_memory(client, array):
    shared_array = client.empty(array.shape, array.dtype)
    shared_array[...] = array
    assert client._pools.get_pool().is_in_shared_memory(shared_array)
    return shared_array


@pytest.fixture
def offer(server):
    stop_event = threading.Event()

    def generate_messages():
        yield pb.PoolStreamRequest(wants_shared_memory=True)
        stop_event.wait()

    stream = connect_stub(server.address).PoolStream(generate_messages())
    yield next(stream).welcome.shared_memory
    stop_event.set()


def test_shared_arrays_are_reclaimed_and_remain_valid_after_close():
    with Server("--shared-bytes-per-client", "1MiB") as server, Client(server.address) as client:
        for _ in range(50):
            x = copy_to_shared_memory(client, np.resize(X, (8, 4, 32, 64)))
            y = client.empty((8, 4, 16, 32))
            assert client.pool(x, MAX_POOLING, out=y) is y
        oversized_input = np.resize(X, (8, 8, 256, 256))
        assert client.empty(oversized_input.shape).shape == oversized_input.shape
        np.testing.assert_array_equal(
            client.pool(oversized_input, MAX_POOLING), poolserve.pool(oversized_input, MAX_POOLING)
        )
    np.testing.assert_array_equal(y, poolserve.pool(x, MAX_POOLING))


def test_timed_out_call_cannot_overwrite_a_later_output(server):
    with Client(server.address) as client:
        large_input = copy_to_shared_memory(client, np.full((8, 64, 128, 128), 1.0))
        out = client.empty((8, 64, 1, 1), float)
        small_input, earlier_output = np.full((8, 64, 1, 1), 2.0), client.pool(X, MAX_POOLING)
        for _ in range(10):
            with pytest.raises(DeadlineExceededError):
                client.with_timeout(0.01).lp_pool(large_input, p=2.5, out=out)
            client.max_pool(small_input, out=out)
            wait_until(lambda: server.get_metric("queued_bytes") == 0)
            assert (out == 2).all()
        np.testing.assert_array_equal(earlier_output, poolserve.pool(X, MAX_POOLING))


def test_concurrent_index_corruption_does_not_crash_the_server(server):
    with Client(server.address) as client:
        y, valid_indices = poolserve.pool_with_indices(np.resize(X, (4, 8, 128, 128)), MAX_POOLING)
        indices, stop_event = copy_to_shared_memory(client, valid_indices), threading.Event()

        def corrupt_indices():
            while not stop_event.is_set():
                indices[...] = random.getrandbits(62)
                indices[...] = valid_indices

        writer_thread, error_count = threading.Thread(target=corrupt_indices), 0
        writer_thread.start()
        for _ in range(200):
            try:
                client.unpool(y, indices, MAX_POOLING)
            except InvalidArgumentError:
                error_count += 1
        stop_event.set()
        writer_thread.join()
        assert error_count and client.stats.retries == 0
        np.testing.assert_array_equal(
            client.unpool(y, indices, MAX_POOLING), poolserve.unpool(y, valid_indices, MAX_POOLING)
        )


def test_new_segment_is_zeroed_and_offsets_are_bounds_checked(offer):
    connection, arena = accept_offer(offer)
    assert not np.frombuffer(arena._memory, np.uint8, 1 << 20).any()
    size, message = len(arena._memory), pb.PoolStreamRequest()
    for offsets in ([0, size - 8], [size, 0], [2**64 - 1, 0], [0]):
        header_bytes = create_max_request(X, data=b"").SerializeToString()
        message.parts.add(id=len(message.parts), request=header_bytes, shared_offsets=offsets)
    with connection:
        framed_socket = unix_socket.FramedSocket(connection)
        assert framed_socket.send_message(message.SerializeToString())
        response = pb.PoolStreamResponse.FromString(wait_until(framed_socket.receive_messages)[0])
    assert [part.error.field for part in response.parts] == ["shared_offsets"] * 4


def test_offer_token_is_single_use_and_segment_size_is_sealed(offer):
    def redeem_token(token):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(offer.socket)
            connection.sendall(token)
            return socket.recv_fds(connection, 64, 1)[1]

    assert redeem_token(bytes(32)) == []
    (descriptor,) = redeem_token(offer.token)
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)
    os.close(descriptor)
    assert redeem_token(offer.token) == []


def test_client_rejects_a_mismatched_server_nonce(offer):
    assert accept_offer(pb.SharedMemoryOffer(socket=offer.socket, token=offer.token)) is None


def test_segment_of_a_killed_client_is_unmapped():
    code = (
        "import os, signal, sys; from poolserve_client import Client; client = Client(sys.argv[1]);"
        "client.max_pool(client.empty((9, 9, 99, 99)), 2);"
        "print(client.stats.through_shared_memory, flush=True);"
        "os.kill(os.getpid(), signal.SIGKILL)"
    )
    with Server() as server:
        result = subprocess.run([sys.executable, "-c", code, server.address], capture_output=True)
        assert (result.returncode, result.stdout) == (-signal.SIGKILL, b"1\n")
        wait_until(server.is_idle)
        process = psutil.Process(server.process.pid)
        wait_until(
            lambda: not any("memfd:poolserve" in mapping.path for mapping in process.memory_maps())
        )


def test_client_falls_back_to_grpc_at_max_shared_bytes():
    with Server("--max-shared-bytes", "1MiB") as server:
        clients = [Client(server.address), Client(server.address)]
        for client in clients:
            np.testing.assert_array_equal(
                client.pool(X, MAX_POOLING), poolserve.pool(X, MAX_POOLING)
            )
        assert [client.stats.through_shared_memory for client in clients] == [1, 0]
        for client in clients:
            client.close()


def test_socket_directory_is_used_and_cleaned_up(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")
    with Server("--socket-dir", directory) as killed_server:
        killed_server.process.kill()
    (stale_socket,) = directory.iterdir()
    os.utime(stale_socket, (0, 0))
    with Server("--socket-dir", directory) as server, Client(server.address) as client:
        np.testing.assert_array_equal(
            client.pool(copy_to_shared_memory(client, X), MAX_POOLING),
            poolserve.pool(X, MAX_POOLING),
        )
    assert list(directory.iterdir()) == []
