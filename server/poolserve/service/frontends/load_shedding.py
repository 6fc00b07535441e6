"""Frees the memory of messages that gRPC is still receiving, by ending their calls."""

import functools
import operator
import time
from collections.abc import Callable

from poolserve_client.core.errors import OverloadedError

from .grpc_server import GrpcServer
from .session_manager import SessionManager

MIN_WAIT_SECONDS = 0.05  # A message that started more recently holds little memory.
# An idle stream looks like one with a slow message, so streams are exempt for this many checks.
MAX_UNARY_ONLY_CHECKS = 3


def shed_uploads(server: GrpcServer, session_manager: SessionManager, check_count: int) -> None:
    """End the half of the calls that have waited longest for a message.

    `check_count` is the number of consecutive checks that have found too much memory in use.
    """
    error = OverloadedError("the server is at its memory limit, and dropped this upload", "request")
    uploads: list[tuple[float, Callable[[], None]]] = [
        (call.receive_start_time, functools.partial(call.reject, error))
        for call in server.list_receiving_calls()
    ]
    if check_count > MAX_UNARY_ONLY_CHECKS:
        sessions = session_manager.list_sessions()
        uploads += [
            (session.last_read_time, functools.partial(session.abort, error))
            for session in sessions
            if not session.uses_shared_memory
        ]
    max_start_time = time.monotonic() - MIN_WAIT_SECONDS
    uploads = sorted(
        [upload for upload in uploads if upload[0] < max_start_time], key=operator.itemgetter(0)
    )
    for _, end_call in uploads[: (len(uploads) + 1) // 2]:
        end_call()
