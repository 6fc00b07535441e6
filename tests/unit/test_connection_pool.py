"""The connection pool and the retry policy with a manual clock, and a connection in memory."""

import functools
import queue
import threading

import pytest

from poolserve_client import (
    DeadlineExceededError,
    InvalidArgumentError,
    OverloadedError,
    UnavailableError,
)
from poolserve_client.transport.connection import Connection
from poolserve_client.transport.connection_pool import ConnectionPool
from poolserve_client.transport.handshake import OpenStream
from poolserve_client.transport.retry_policy import MAX_ATTEMPTS, RetryPolicy
from poolserve_client.wire import pooling_pb2 as pb
from support.clock import ManualClock
from support.servers import wait_until
from support.stream_messages import create_call, create_handshake, encode_response

POLICY = RetryPolicy(draw_jitter=lambda low, high: 1)


@pytest.mark.parametrize(
    ("error", "attempt_count", "remaining_seconds", "expected_delay"),
    [
        (UnavailableError(""), 1, 60, 0.01),
        (UnavailableError(""), 4, 60, 0.08),
        (UnavailableError(""), 4, 0.05, None),
        (UnavailableError(""), MAX_ATTEMPTS, 60, None),
        (OverloadedError(""), 10_000, 60, 1),
        (InvalidArgumentError(""), 1, 60, None),
    ],
)
def test_retry_delay(error, attempt_count, remaining_seconds, expected_delay):
    assert POLICY.get_retry_delay(error, attempt_count, remaining_seconds) == expected_delay


class RecordingConnection:
    arena = cancelled_outputs = None

    def __init__(self, handshake_timeout):
        self.handshake_timeout, self.calls, self.is_draining = handshake_timeout, [], False

    @property
    def pending_count(self):
        return len(self.calls)

    def send_call(self, call, may_block):
        self.calls.append(call)
        return True

    def cancel_call(self, call):
        self.calls = [other for other in self.calls if other is not call]

    def drain(self):
        self.is_draining = True

    def start(self, *arguments):
        pass

    check_timeouts = start


class PoolHarness:
    def __init__(self):
        self.clock, self.connections, self.results = ManualClock(), [], []
        self.pool = ConnectionPool("server:1", self._create_connection, 2, POLICY, self.clock)

    def submit(self, timeout=60):
        call = create_call(self.clock.now + timeout, on_complete=self.results.append)
        self.pool.submit_call(call)
        return call

    def accept_connection(self, instance_id):
        connection = self.connections[-1]
        connection.instance_id = instance_id
        self.pool.on_ready(connection)
        return connection

    def advance_clock(self, seconds):
        self.clock.now += seconds
        self.pool.run_timers()

    def _create_connection(self, listener, handshake_timeout):
        self.connections.append(RecordingConnection(handshake_timeout))
        return self.connections[-1]


def test_call_is_retried_after_its_backoff_on_a_new_connection():
    harness = PoolHarness()
    call = harness.submit()
    harness.pool.on_closed(harness.accept_connection("a"), UnavailableError("reset"), [call])
    harness.advance_clock(0.009)
    assert len(harness.connections) == 1
    harness.advance_clock(0.002)
    assert harness.accept_connection("b").calls == [call]
    harness.pool.on_completions([(call, None)])
    assert (harness.results, harness.pool.stats.retries) == ([None], 1)


def test_deadline_cancels_the_call_and_reports_the_last_error():
    harness = PoolHarness()
    call, connection = harness.submit(timeout=5), harness.accept_connection("a")
    harness.pool.on_completions([(call, OverloadedError("queue is full"))])
    harness.advance_clock(4.9)
    assert harness.results == []
    harness.advance_clock(0.2)
    harness.pool.on_completions([(call, None)])
    (error,) = harness.results
    assert (type(error), connection.calls) == (DeadlineExceededError, [])
    assert "queue is full" in str(error)


def test_probes_keep_one_connection_per_process_and_calls_use_the_least_loaded():
    harness = PoolHarness()
    harness.submit()
    first_connection = harness.accept_connection("a")
    for instance_id in "ab":
        harness.advance_clock(1)
        harness.submit()
        connection = harness.accept_connection(instance_id)
        assert connection.is_draining == (instance_id == "a")
    harness.advance_clock(10)
    for _ in range(3):
        harness.submit()
    assert (len(harness.connections), first_connection.pending_count, connection.pending_count) == (
        3,
        3,
        3,
    )


def test_handshake_timeout_grows_with_consecutive_failures():
    harness = PoolHarness()
    harness.submit()
    for _ in range(6):
        harness.pool.on_closed(harness.connections[-1], UnavailableError("timeout"), [])
        harness.advance_clock(1)
    timeouts = [connection.handshake_timeout for connection in harness.connections]
    assert timeouts == [2.5, 2.5, 5, 5, 10, 10, 10]


class MemoryTransport:
    """Answers every call at once, and records the thread that receives each response."""

    is_sending = False

    def __init__(self):
        self.receiving_threads, self._events = [], queue.SimpleQueue()

    def send(self, message):
        for part in pb.PoolStreamRequest.FromString(message).parts:
            self._events.put([encode_response(part.id, [1, 3])])

    def receive(self):
        if (messages := self._events.get()) is None:
            raise UnavailableError("aborted")
        self.receiving_threads += [threading.current_thread()] * len(messages)
        return messages

    def wake(self):
        self._events.put([])

    def abort(self):
        self._events.put(None)

    close = abort


def test_lone_blocking_call_reads_on_its_own_thread_and_others_do_not():
    transport, results = MemoryTransport(), queue.SimpleQueue()

    def open_stream(owner, set_transport):
        set_transport(transport)
        return OpenStream(create_handshake(), None)

    def is_read_by_caller(may_block):
        call = create_call(60, on_complete=results.put)
        pool.submit_call(call, may_block=may_block)
        assert (results.get(timeout=30), call.outputs[0].tolist()) == (None, [1, 3])
        return transport.receiving_threads[-1] is threading.current_thread()

    pool = ConnectionPool("memory", functools.partial(Connection, open_stream), 1, POLICY)
    wait_until(lambda: is_read_by_caller(may_block=True))  # The background thread hands over.
    assert not is_read_by_caller(may_block=False)
    wait_until(lambda: is_read_by_caller(may_block=True))
    pool.close()
