"""Client-side flow control: calls over the in-flight limit wait in a backlog.

A backlogged call can expire or be cancelled at no cost. In a socket buffer, neither peer could
measure its queue time or cancel it.
"""

import collections
from collections.abc import Callable

from ..limits import MAX_STREAM_CALLS, Limits, get_max_stream_bytes, should_use_lifo
from .call import Call

# These limits saturate a server, and are well below those at which it stops reading the stream.
MAX_IN_FLIGHT_CALLS = MAX_STREAM_CALLS // 4
STREAM_BYTES_DIVISOR = 16
MIN_IN_FLIGHT_CALLS = 4  # Allowed regardless of size, so that large calls are pipelined.


class FlowController:
    """Limits in-flight calls and bytes to a fraction of the server's `limits` for one stream."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._available_bytes = get_max_stream_bytes(limits) // STREAM_BYTES_DIVISOR
        self._in_flight_count = 0
        self._backlog = collections.OrderedDict[Call, float]()  # Values are enqueue times.

    def try_acquire(self, call: Call) -> bool:
        """Return True if `call` can be sent now. Otherwise add it to the backlog."""
        if not self.has_capacity():
            self._backlog[call] = self._clock()
            return False
        self._in_flight_count += 1
        self._available_bytes -= call.job.nbytes
        return True

    def release(self, call: Call) -> list[Call]:
        """Remove `call` from the backlog, or release its flow-control credit.

        Return the backlogged calls that can now be sent.
        """
        if self._backlog.pop(call, None) is None:
            self._in_flight_count -= 1
            self._available_bytes += call.job.nbytes
        sendable_calls = []
        while self._backlog and self.has_capacity():
            oldest_call, enqueue_time = next(iter(self._backlog.items()))
            next_call, _ = self._backlog.popitem(
                should_use_lifo(enqueue_time, oldest_call.deadline, self._clock())
            )
            self.try_acquire(next_call)
            sendable_calls.append(next_call)
        return sendable_calls

    def has_capacity(self) -> bool:
        max_calls = MAX_IN_FLIGHT_CALLS if self._available_bytes > 0 else MIN_IN_FLIGHT_CALLS
        return self._in_flight_count < max_calls
