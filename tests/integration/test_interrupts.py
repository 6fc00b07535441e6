"""A call that is interrupted or times out leaves the client usable."""

import asyncio
import itertools
import sys

import numpy as np
import pytest

from poolserve_client import AsyncClient, Client, DeadlineExceededError, Descriptor
from support.servers import Server, wait_until

X = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
MAX_POOLING = Descriptor(reduction="max", window=2)
EXPECTED = X[..., 1::2, 1::2]
pytestmark = pytest.mark.filterwarnings(
    "error::pytest.PytestUnhandledThreadExceptionWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",  # An interrupt inside a finalizer.
)


def run_with_interrupt(function, event_index):
    """Call `function`, and raise KeyboardInterrupt at its interruption point `event_index`.

    CPython runs signal handlers on function entry and on return from a native call. Return False
    if `function` has too few such points.
    """
    event_indices = itertools.count()

    def on_profile_event(frame, event, argument):
        if event in ("call", "c_return") and next(event_indices) == event_index:
            raise KeyboardInterrupt

    try:
        sys.setprofile(on_profile_event)
        function()
    except (KeyboardInterrupt, RuntimeError):  # An interrupted Condition.wait may raise either.
        assert next(event_indices) > event_index
    finally:
        sys.setprofile(None)
    return next(event_indices) > event_index


def interrupt_at_every_point(run_scenario):
    """Each scenario has a new client, so that one interrupt cannot mask the effect of another."""
    event_count = next(index for index in itertools.count() if not run_scenario(index))
    assert event_count > 20


@pytest.mark.parametrize(
    ("method", "shared_memory"),
    [
        ("pool", True),
        ("submit", True),
        ("cancel", True),
        ("connect", True),
        ("submit", False),
        ("pool", False),
        ("cancel", False),
    ],
)
def test_client_is_usable_after_an_interrupt_at_any_point(server, method, shared_memory):
    def run_scenario(event_index):
        with Client(server.address, shared_memory=shared_memory, timeout=10) as client:
            out = (
                None
                if method == "connect"
                else client.pool(X, MAX_POOLING, out=client.empty((1, 1, 4, 4)))
            )
            calls = {
                "connect": lambda: client.pool(X, MAX_POOLING),
                "pool": lambda: client.pool(X + 1, MAX_POOLING, out=out),
                "submit": lambda: client.submit(X, MAX_POOLING).result(),
                "cancel": lambda: client.submit(X, MAX_POOLING).cancel(),
            }
            was_interrupted = run_with_interrupt(calls[method], event_index)
            np.testing.assert_array_equal(client.pool(X, MAX_POOLING, out=out), EXPECTED)
        return was_interrupted

    interrupt_at_every_point(run_scenario)


def test_async_client_is_usable_after_an_interrupt_at_any_point(server):
    async def run_scenario(event_index):
        async with AsyncClient(server.address, timeout=10) as client:
            await client.pool(X, MAX_POOLING)
            was_interrupted = run_with_interrupt(lambda: client.submit(X, MAX_POOLING), event_index)
            np.testing.assert_array_equal(await client.pool(X, MAX_POOLING), EXPECTED)
        return was_interrupted

    interrupt_at_every_point(lambda event_index: asyncio.run(run_scenario(event_index)))


def test_ordinary_out_is_reusable_while_the_server_holds_a_timed_out_call():
    # A small call waits 60 s for its batch to fill. A 4 KiB call fills a batch and runs at once.
    small, large = np.ones((1, 1, 2, 2), np.float32), np.full((1, 1, 32, 32), 2, np.float32)
    out = np.empty((1, 1, 1, 1), np.float32)
    flags = ["--max-wait-ms", 60_000, "--max-batch-bytes", "4KiB", "--grace-seconds", 0]
    with Server(*flags) as server, Client(server.address, timeout=10) as client:
        client.max_pool(large)
        with pytest.raises(DeadlineExceededError):
            client.with_timeout(0.2).avg_pool(small, out=out)
        wait_until(lambda: server.get_metric("queue_depth") == 1)
        assert client.max_pool(large, out=out).item() == 2
        assert client.stats.through_shared_memory == 2
        server.process.kill()
