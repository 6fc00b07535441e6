"""Makes gRPC usable in a forked child, by closing this process's channels before the fork.

gRPC skips its own fork handlers while any thread is inside it, which includes a thread that waits
on an idle stream. The child then inherits inconsistent state, and aborts or hangs. See
doc/fork_support.md in the gRPC repository.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc

from ..core.errors import UnavailableError

DRAIN_TIMEOUT_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.001
_FALSE_VALUES = ("0", "f", "false", "n", "no")  # The values that gRPC parses as false.


class ChannelOwner(Protocol):
    """Closes a channel before a fork."""

    def drain_for_fork(self) -> float:
        """Stop new calls, and return the seconds to allow for those in progress."""

    def close(self) -> None:
        """End the calls in progress."""


_open_lock = threading.RLock()  # Held across a fork, so that no channel opens meanwhile.
_channels: dict[grpc.Channel, ChannelOwner | None] = {}
_is_grpc_usable = True


class ForkError(UnavailableError):
    """This process inherited an open channel, so it cannot use gRPC."""

    retryable = False


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Pass `hooks` to `os.register_at_fork`, on systems that have it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


@contextlib.contextmanager
def track_channel(
    create_channel: Callable[[], grpc.Channel], owner: ChannelOwner | None
) -> Iterator[grpc.Channel]:
    """Yield the result of `create_channel`, and close it on exit.

    A fork waits for the block to exit, and on timeout closes `owner`, or else the channel.
    Raise ForkError if this process inherited an open channel.
    """
    if not _is_grpc_usable:
        raise ForkError(
            "this process was forked while a gRPC channel was open: use the 'spawn' start method, "
            "or do not set GRPC_ENABLE_FORK_SUPPORT to false"
        )
    with _open_lock:
        _pin_grpc_runtime()
        channel = create_channel()
        _channels[channel] = owner
    try:
        with channel:
            yield channel
    finally:
        _channels.pop(channel, None)


@functools.cache
def _pin_grpc_runtime() -> grpc.Channel | None:
    """Keep gRPC initialized, with a cached channel that never connects.

    Otherwise closing the last channel starts gRPC's shutdown on a background thread, and a child
    that is forked meanwhile inherits a locked mutex.
    """
    if _is_fork_support_disabled():  # A child can then use gRPC only after a complete shutdown.
        return None
    idle_channel = grpc.insecure_channel("localhost:0")
    # gRPC may have just registered a hook that suspends its threads. The drain must precede it.
    _register_channel_hooks()
    return idle_channel


def _is_fork_support_disabled() -> bool:
    return os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in _FALSE_VALUES


def _close_channels() -> None:
    if _is_fork_support_disabled():
        return
    start_time = time.monotonic()
    while channels := _channels.copy():
        timeout = max(
            [
                owner.drain_for_fork() if owner else DRAIN_TIMEOUT_SECONDS
                for owner in channels.values()
            ]
        )
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > timeout:
            for channel, owner in channels.items():
                (owner or channel).close()
        # A thread that runs a completion callback cannot exit its block, and may be this one.
        if elapsed_seconds > timeout + DRAIN_TIMEOUT_SECONDS:
            _channels.clear()
        time.sleep(POLL_INTERVAL_SECONDS)


def _check_inherited_channels() -> None:
    global _is_grpc_usable
    _is_grpc_usable = not _channels


def _register_channel_hooks() -> None:
    # `before` hooks run in reverse order of registration, so the lock is acquired first.
    register_fork_hooks(before=_close_channels, after_in_child=_check_inherited_channels)
    release = _open_lock.release
    register_fork_hooks(before=_open_lock.acquire, after_in_parent=release, after_in_child=release)


_register_channel_hooks()
