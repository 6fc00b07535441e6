"""The token file: its syntax, and reloading it in a running server."""

import json
import os
import signal

import grpc
import numpy as np
import psutil
import pytest

from poolserve_client import Client, InvalidArgumentError, UnauthenticatedError
from poolserve_client.transport.channel import read_tokens
from poolserve_client.wire import pooling_pb2 as pb
from support.grpc_helpers import connect_stub
from support.servers import Server, wait_until
from support.subprocesses import find_worker_processes

X = np.ones((1, 1, 2, 2), np.float32)


def is_accepted(server, token):
    """Each call opens a new connection, so it may reach any worker."""
    metadata = [("authorization", f"Bearer {token}")]
    try:
        connect_stub(server.address).GetServerInfo(pb.GetServerInfoRequest(), metadata=metadata)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAUTHENTICATED
        return False
    return True


def is_rejected(client):
    try:
        client.max_pool(X)
    except UnauthenticatedError:
        return True
    return False


def count_events(server, event):
    return [json.loads(line)["event"] for line in server.log_lines].count(event)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_and_blank_lines_are_skipped(tmp_path, encoding, newline):
    path = tmp_path / "tokens"
    path.write_text("# rotated by Zoé\n\n first \n\t#old\nsec#ond", encoding, newline=newline)
    assert read_tokens(path) == ["first", "sec#ond"]


@pytest.mark.parametrize("line", ["Bearer secret", "secret # comment", "secret\tsecret", "secreté"])
def test_invalid_line_error_omits_the_line_content(tmp_path, line):
    path = tmp_path / "tokens"
    path.write_text(f"# comment\nfirst\n{line}\n")
    with pytest.raises(InvalidArgumentError, match="line 3") as error:
        read_tokens(path)
    assert "secret" not in str(error.value)


def test_file_of_comments_is_rejected(tmp_path):
    (tmp_path / "tokens").write_text("# none yet\n")
    with pytest.raises(InvalidArgumentError, match="at least one token"):
        read_tokens(tmp_path / "tokens")


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_tokens_reload_without_a_restart(tmp_path, worker_count):
    path = tmp_path / "tokens"
    path.write_text("# rotated on monday\nold-secret\nretained-secret\n")
    with Server("--token-file", path, "--workers", worker_count) as server:
        assert not any(is_accepted(server, token) for token in ("#", "on", ""))
        retained_client = Client(server.address, token="retained-secret")
        old_clients = [
            Client(server.address, token="old-secret", shared_memory=is_shared)
            for is_shared in (True, False)
        ]
        assert not any(map(is_rejected, [retained_client, *old_clients]))

        path.write_text("retained-secret\nnew-secret\n")
        processes = [psutil.Process(server.process.pid), *find_worker_processes(server)]
        for process in processes:
            process.send_signal(signal.SIGHUP)
        wait_until(lambda: all(map(is_rejected, old_clients)))  # Their streams were open.
        wait_until(lambda: all(is_accepted(server, "new-secret") for _ in range(10)))
        assert not is_rejected(retained_client) and retained_client.stats.retries == 0
        assert server.get_metric("worker_restarts_total") == 0

        path.unlink()
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: count_events(server, "token_reload_failed"))
        if worker_count > 1:  # A restarted worker must not depend on the file.
            processes[-1].kill()
            wait_until(lambda: server.get_metric("worker_restarts_total"))
            wait_until(lambda: server.get_metric("workers_ready") == worker_count)
        assert all(is_accepted(server, "new-secret") for _ in range(10))
        assert not is_accepted(server, "old-secret")

        path.write_text("# all revoked\n")  # Detected by polling, without SIGHUP.
        wait_until(lambda: is_rejected(retained_client))
        assert not is_accepted(server, "")
        assert server.stop() == 0
    assert count_events(server, "token_reload_failed") == 1
    assert "secret" not in "".join(server.log_lines)


def test_sighup_preserves_tokens_read_from_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"secret\n")
    os.close(write_descriptor)
    with Server("--token-file", f"/proc/{os.getpid()}/fd/{read_descriptor}") as server:
        server.process.send_signal(signal.SIGHUP)
        assert is_accepted(server, "secret")
        assert server.stop() == 0
    os.close(read_descriptor)
    assert count_events(server, "tokens_reloaded") == 0
