"""The connection pool: load balancing, deadlines and retries."""

import logging
import math
import threading
import time
from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array
from ..core.errors import DeadlineExceededError, PoolError, UnavailableError
from ..job import TensorSpec
from .call import Call, Stats
from .connection import Connection, ConnectionListener
from .protocol import CHUNK_BYTES, Completion
from .retry_policy import RetryPolicy, compute_backoff

INITIAL_PROBE_INTERVAL_SECONDS, MAX_PROBE_INTERVAL_SECONDS = 0.01, 4.0
# Short at first, since the next attempt may reach another server. It grows for a slow network.
INITIAL_HANDSHAKE_TIMEOUT_SECONDS, MAX_HANDSHAKE_TIMEOUT_SECONDS = 2.5, 10.0
TIMER_RESOLUTION_SECONDS = 0.002
CONNECTION_CHECK_INTERVAL_SECONDS = 0.25

ConnectionFactory = Callable[[ConnectionListener, float], Connection]  # With a handshake timeout.


class ConnectionPool:
    """Keeps one connection to each server process behind `address`, up to `max_connections`.

    While calls are concurrent, it periodically opens a probe connection, and retains it if it
    reaches a new process. This balances load over workers, replicas and DNS records, including
    those added later. Timers fire only after `start`, or through `run_timers`.
    """

    def __init__(
        self,
        address: str,
        create_connection: ConnectionFactory,
        max_connections: int,
        retry_policy: RetryPolicy,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.address, self.stats = address, Stats()
        self._create_connection, self._max_connections = create_connection, max_connections
        self._retry_policy, self._clock = retry_policy, clock
        self._lock = threading.Lock()
        self._state_changed = threading.Condition(self._lock)
        self._connections: set[Connection] = set()
        self._ready_connections: list[Connection] = []
        self._connecting: Connection | None = None
        self._active_calls: dict[Call, PoolError | None] = {}  # Values are the last errors.
        # An ordered set of the calls that wait for a connection or for their backoff to end.
        self._waiting_calls: dict[Call, None] = {}
        self._wakeup_time = self._next_probe_time = self._next_check_time = 0.0
        self._duplicate_probe_count = self._failed_connect_count = self._round_robin_index = 0
        self._is_closed = False

    def start(self) -> None:
        threading.Thread(target=self._run_timer_loop, name="poolserve-timer", daemon=True).start()

    def submit_call(self, call: Call, *, may_block: bool = False) -> None:
        """Start `call`. Its completion, including any error, is reported to `call.on_complete`.

        With `may_block`, this thread may wait for the response, which is faster than being woken.
        """
        with self._lock:
            is_closed = self._is_closed
            if not is_closed:
                self._active_calls[call] = None
                self._schedule_wakeup(call.deadline)
        if is_closed:
            call.on_complete(UnavailableError("the client is closed"))
        else:
            self._dispatch_call(call, may_block)

    def cancel_call(self, call: Call) -> bool:
        """Cancel `call`. Return False if it was already completed or cancelled."""
        with self._lock:
            call.is_cancelled = True
            was_active = self._active_calls.pop(call, self) is not self
            self._waiting_calls.pop(call, None)
            connections = list(self._connections)
        for connection in connections:
            connection.cancel_call(call)
        return was_active

    def allocate_array(self, tensor: TensorSpec, timeout: float) -> Array | None:
        """Return an uninitialized array for `tensor` in shared memory, or None if there is none.

        Wait up to `timeout` seconds for a connection.
        """
        with self._lock:
            if not self._ready_connections and not self._is_closed:
                self._open_connection()
                self._state_changed.wait_for(
                    lambda: self._ready_connections or not self._connecting, timeout
                )
            arenas = [
                connection.arena for connection in self._ready_connections if connection.arena
            ]
        return arenas[0].allocate_array(tensor) if arenas else None

    def get_chunk_bytes(self) -> int:
        """Return the size of the chunks into which a large tensor should be split."""
        return min(
            [connection.chunk_bytes for connection in self._ready_connections], default=CHUNK_BYTES
        )

    def is_in_shared_memory(self, array: Array) -> bool:
        """Return whether `array` is in the shared memory of a ready connection."""
        return self._find_owner(array) is not None

    def close(self) -> None:
        """Close every connection. Active and later calls fail with UnavailableError."""
        with self._lock:
            self._is_closed = True
            self._state_changed.notify_all()
            calls, connections = list(self._active_calls), list(self._connections)
        for call in calls:
            self._fail_call(call, UnavailableError("the client is closed"))
        for connection in connections:
            connection.close()

    def run_timers(self) -> None:
        """Fail the expired calls, dispatch those whose backoff has ended, and check connections."""
        with self._lock:
            now = self._clock()
            expired_calls = [item for item in self._active_calls.items() if item[0].deadline <= now]
            due_calls = self._pop_due_calls(now) if self._can_dispatch() else []
            due_connections = list(self._connections) if now >= self._next_check_time else []
            if due_connections:
                self._next_check_time = now + CONNECTION_CHECK_INTERVAL_SECONDS
        for call, last_error in expired_calls:
            reason = f"no response from {self.address} before the deadline"
            self._fail_call(
                call,
                DeadlineExceededError(
                    f"{reason}; last error: {last_error}" if last_error else reason
                ),
            )
        for call in due_calls:
            self._dispatch_call(call)
        for connection in due_connections:
            connection.check_timeouts(CONNECTION_CHECK_INTERVAL_SECONDS)

    def on_ready(self, connection: Connection) -> None:
        """Add `connection` to the rotation, or drain it if its server process is a duplicate."""
        with self._lock:
            self._connections.add(connection)
            self._connecting, self._failed_connect_count = None, 0
            is_new = all(
                other.instance_id != connection.instance_id for other in self._ready_connections
            )
            if is_new and not self._is_closed:
                self._ready_connections = [*self._ready_connections, connection]
                self._duplicate_probe_count = 0
            else:
                self._duplicate_probe_count += 1
            self._schedule_probe()
            is_retained = connection in self._ready_connections
            due_calls = self._pop_due_calls(self._clock())
            self._state_changed.notify_all()
        if not is_retained:
            connection.drain()
        for call in due_calls:
            self._dispatch_call(call)

    def on_draining(self, connection: Connection) -> None:
        """Remove `connection` from the rotation, and close it after its pending calls."""
        with self._lock:
            self._remove_from_rotation(connection)
        connection.drain()

    def on_completions(self, completions: list[Completion]) -> None:
        """Complete each call in `completions`, or schedule a retry if its error allows one."""
        final_completions = []
        with self._lock:
            for call, error in completions:
                if call in self._active_calls and not (
                    error and self._try_schedule_retry(call, error)
                ):
                    del self._active_calls[call]
                    final_completions.append((call, error))
        for call, error in final_completions:
            _run_completion_callback(call, error)

    def on_closed(
        self, connection: Connection, error: PoolError, pending_calls: list[Call]
    ) -> None:
        """Remove `connection`, and retry its `pending_calls` or fail them with `error`."""
        with self._lock:
            self._connections.discard(connection)
            self._remove_from_rotation(connection)
            if connection is self._connecting:
                self._connecting = None
                self._duplicate_probe_count += 1
                self._failed_connect_count += 1
                self._schedule_probe()
                if not self._ready_connections:
                    pending_calls = pending_calls + self._pop_due_calls(self._clock())
                self._state_changed.notify_all()
        self.on_completions([(call, error) for call in pending_calls])

    def _dispatch_call(self, call: Call, may_block: bool = False) -> None:
        while connection := self._select_connection(call):
            try:
                if connection.send_call(call, may_block=may_block):
                    return
            except PoolError as error:
                self._fail_call(call, error)
                return
            self.on_draining(connection)

    def _select_connection(self, call: Call) -> Connection | None:
        """Return the connection for `call`, or None if `call` must wait or is no longer active."""
        with self._lock:
            ready = self._ready_connections
            if call not in self._active_calls:
                return None
            if not ready:
                self._waiting_calls[call] = None
                self._open_connection()
                return None
            if self._has_write_hazard(call):
                self._defer_call(call, TIMER_RESOLUTION_SECONDS)
                return None
            should_probe = len(self._active_calls) > 1 and len(ready) < self._max_connections
            if should_probe and self._clock() >= self._next_probe_time:
                self._open_connection()
            if len(ready) == 1:
                return ready[0]
            self._round_robin_index = start_index = (self._round_robin_index + 1) % len(ready)
            rotated = ready[start_index:] + ready[:start_index]
            least_loaded = min(rotated, key=lambda connection: connection.pending_count)
            return self._find_owner(call.inputs[0]) or least_loaded

    def _find_owner(self, array: Array) -> Connection | None:
        """Return the ready connection whose shared memory contains `array`, if any."""
        for connection in self._ready_connections:
            if connection.arena and connection.arena.get_offset(array) is not None:
                return connection
        return None

    def _has_write_hazard(self, call: Call) -> bool:
        """Return whether the server may yet write a cancelled call's output to `call`'s arrays."""
        for connection in self._connections:
            if connection.cancelled_outputs:
                call_arrays = (*call.inputs, *call.outputs)
                cancelled_arrays = [
                    array
                    for arrays in list(connection.cancelled_outputs.values())
                    for array in arrays
                ]
                if any(
                    np.may_share_memory(lhs, rhs) for lhs in call_arrays for rhs in cancelled_arrays
                ):
                    return True
        return False

    def _open_connection(self) -> None:
        if self._connecting is None:
            timeout = compute_backoff(
                self._failed_connect_count // 2,
                INITIAL_HANDSHAKE_TIMEOUT_SECONDS,
                MAX_HANDSHAKE_TIMEOUT_SECONDS,
            )
            connection = self._create_connection(self, timeout)
            self._schedule_wakeup(self._clock())
            connection.start()  # First: after an interrupt, `_connecting` must be running.
            self._connecting = connection
            self._connections.add(connection)

    def _remove_from_rotation(self, connection: Connection) -> None:
        if connection in self._ready_connections:
            self._ready_connections = [
                other for other in self._ready_connections if other is not connection
            ]
            self._duplicate_probe_count, self._next_probe_time = 0, 0.0

    def _schedule_probe(self) -> None:
        interval = compute_backoff(
            self._duplicate_probe_count, INITIAL_PROBE_INTERVAL_SECONDS, MAX_PROBE_INTERVAL_SECONDS
        )
        self._next_probe_time = self._clock() + interval

    def _try_schedule_retry(self, call: Call, error: PoolError) -> bool:
        """Schedule a retry of `call` after `error`. Return False if the error is final."""
        call.attempt_count += 1
        remaining_seconds = call.deadline - self._clock()
        backoff = self._retry_policy.get_retry_delay(error, call.attempt_count, remaining_seconds)
        if backoff is None:
            return False
        self.stats.add_retry(call)
        self._active_calls[call] = error
        self._defer_call(call, backoff)
        return True

    def _defer_call(self, call: Call, delay_seconds: float) -> None:
        call.resume_time = self._clock() + delay_seconds
        self._waiting_calls[call] = None
        self._schedule_wakeup(call.resume_time)

    def _can_dispatch(self) -> bool:
        return bool(self._ready_connections) or not self._connecting

    def _schedule_wakeup(self, wakeup_time: float) -> None:
        if wakeup_time < self._wakeup_time:
            # Notify first, so that an interrupt cannot lose the wakeup.
            self._state_changed.notify_all()
            self._wakeup_time = wakeup_time

    def _pop_due_calls(self, now: float) -> list[Call]:
        due_calls = [call for call in self._waiting_calls if call.resume_time <= now]
        for call in due_calls:
            del self._waiting_calls[call]
        return due_calls

    def _fail_call(self, call: Call, error: PoolError) -> None:
        if self.cancel_call(call):
            _run_completion_callback(call, error)

    def _run_timer_loop(self) -> None:
        while True:
            self.run_timers()
            with self._lock:
                if self._is_closed:
                    return
                now = self._clock()
                event_times = [call.deadline for call in self._active_calls]
                if self._can_dispatch():
                    event_times += [call.resume_time for call in self._waiting_calls]
                event_times += [self._next_check_time] if self._connections else []
                self._wakeup_time = min(event_times, default=math.inf)
                timeout = max(self._wakeup_time - now, TIMER_RESOLUTION_SECONDS)
                self._state_changed.wait(min(timeout, threading.TIMEOUT_MAX))


def _run_completion_callback(call: Call, error: PoolError | None) -> None:
    try:
        call.on_complete(error)
    except Exception:  # A failing callback must not prevent other calls from completing.
        logging.getLogger("poolserve").exception("a completion callback failed")
