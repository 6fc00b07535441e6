"""Admission control: the memory that requests may reserve, in total and for each client."""

import threading
from collections.abc import Sequence

from poolserve_client.limits import Limits, make_limit_error, make_overloaded_error

from . import metrics
from .request import Request

# Small requests may exceed max_queued_bytes by this fraction of it, so that large ones cannot lock
# them out. A client qualifies while it holds less than the same fraction of that reserve.
SMALL_REQUEST_RESERVE = 1 / 8
MAX_CLIENT_SHARE = 1 / 2  # A client that holds this much of max_queued_bytes gets no more.


class AdmissionController:
    """Owns the count of bytes reserved by admitted requests."""

    def __init__(self, limits: Limits, recorder: metrics.Recorder) -> None:
        self._limits, self._recorder = limits, recorder
        self._reserve_bytes = limits.max_queued_bytes * SMALL_REQUEST_RESERVE
        self._queued_bytes = self.released_count = 0
        self._bytes_by_client: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether every admitted request has been released."""
        return not self._queued_bytes

    def admit_request(self, request: Request) -> None:
        """Reserve `request.reserved_bytes` until `release_requests`.

        Raises LimitExceededError if they can never fit, and OverloadedError if they do not fit now.
        """
        size, client_id = request.reserved_bytes, request.caller.client_id
        max_bytes = self._limits.max_queued_bytes
        if size > max_bytes:
            usage = f"the request needs {size} bytes with its buffers"
            raise make_limit_error(usage, "max_queued_bytes", self._limits)
        with self._lock:
            client_bytes = self._bytes_by_client.get(client_id, 0)
            total_bytes = self._queued_bytes + size
            if total_bytes > max_bytes or client_bytes >= max_bytes * MAX_CLIENT_SHARE:
                may_use_reserve = (
                    request.prepared.is_small
                    and client_bytes < self._reserve_bytes * SMALL_REQUEST_RESERVE
                    and total_bytes <= max_bytes + self._reserve_bytes
                )
                if not may_use_reserve:
                    raise make_overloaded_error("max_queued_bytes", self._limits)
            self._queued_bytes, self._bytes_by_client[client_id] = total_bytes, client_bytes + size
            self._recorder.set(metrics.QUEUED_BYTES, total_bytes)

    def release_requests(self, requests: Sequence[Request]) -> None:
        """Release the reservations of `requests`, which is not empty and has only one client."""
        size = sum([request.reserved_bytes for request in requests])
        client_id = requests[0].caller.client_id
        with self._lock:
            self._queued_bytes -= size
            self.released_count += len(requests)
            if client_bytes := self._bytes_by_client.pop(client_id) - size:
                self._bytes_by_client[client_id] = client_bytes
            self._recorder.set(metrics.QUEUED_BYTES, self._queued_bytes)
