"""Futures that cancel their call when they are cancelled."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from ..core.dtypes import Array
from .base import InterruptSafeCondition
from .fork import register_fork_hooks


class CallFuture(concurrent.futures.Future[Array]):
    """The future of a `Client` call. `cancel_call` cancels the call in the transport."""

    cancel_call: Callable[[], bool] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._condition.__class__ = InterruptSafeCondition  # Cheaper than a new Condition.

    def cancel(self) -> bool:
        """Cancel the call unless it has completed. Return whether the future is cancelled."""
        cancel_call = self.cancel_call
        if not self.done() and cancel_call and cancel_call() and super().cancel():
            self.set_running_or_notify_cancel()  # Wakes `wait` and `as_completed`.
        return self.cancelled()

    def set_completion(self, result: Array, error: BaseException | None) -> None:
        """Complete the future with `error` if it is set, and otherwise with `result`."""
        self.cancel_call = None  # Release the reference to the input.
        if error:
            self.set_exception(error)
        else:
            self.set_result(result)


class AsyncCallFuture(asyncio.Future[Any]):
    """The future of an `AsyncClient` call. `cancel_call` cancels the call in the transport."""

    cancel_call: Callable[[], bool] | None = None

    def cancel(self, msg: Any = None) -> bool:
        """Cancel the call, and return the result of `asyncio.Future.cancel(msg)`."""
        if cancel_call := self.cancel_call:
            cancel_call()
        return super().cancel(msg)

    def set_completion(self, result: Any, error: BaseException | None) -> None:
        """Complete the future with `error` if it is set, and otherwise with `result`.

        Thread-safe. Completions that arrive together share one wakeup of the event loop.
        """
        loop = self.get_loop()
        with _completions_lock:
            completions = _pending_completions.setdefault(loop, [])
            completions.append((self, result, error))
            is_first = len(completions) == 1
        if is_first:
            try:
                loop.call_soon_threadsafe(_flush_completions, loop)
            except RuntimeError:  # The loop is closed, so no task awaits the future.
                del _pending_completions[loop]


_pending_completions: dict[asyncio.AbstractEventLoop, list[tuple[AsyncCallFuture, Any, Any]]] = {}
_completions_lock = threading.Lock()


def _reset_completions_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _completions_lock
    _completions_lock = threading.Lock()


register_fork_hooks(after_in_child=_reset_completions_lock)


def _flush_completions(loop: asyncio.AbstractEventLoop) -> None:
    with _completions_lock:
        completions = _pending_completions.pop(loop)
    for future, result, error in completions:
        future.cancel_call = None
        if future.done():
            continue
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)
