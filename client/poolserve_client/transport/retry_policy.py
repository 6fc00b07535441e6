"""Whether and when a failed call is sent again. Every call is idempotent."""

import random
from collections.abc import Callable

from ..core.errors import OverloadedError, PoolError

MAX_ATTEMPTS = 12  # About 5 s of backoff. OverloadedError is retried until the deadline.
INITIAL_BACKOFF_SECONDS = 0.01
MAX_BACKOFF_SECONDS = 1.0


def compute_backoff(failure_count: int, initial_seconds: float, max_seconds: float) -> float:
    """Return `initial_seconds`, doubled for each of `failure_count`, up to `max_seconds`."""
    return min(initial_seconds * 2.0 ** min(failure_count, 32), max_seconds)


class RetryPolicy:
    """Exponential backoff. `draw_jitter` returns a random factor between its two arguments."""

    def __init__(self, draw_jitter: Callable[[float, float], float] = random.uniform) -> None:
        self._draw_jitter = draw_jitter

    def get_retry_delay(
        self, error: PoolError, attempt_count: int, remaining_seconds: float
    ) -> float | None:
        """Return the delay after `attempt_count` attempts, or None if `error` is final."""
        has_attempts_left = attempt_count < MAX_ATTEMPTS or isinstance(error, OverloadedError)
        delay = compute_backoff(attempt_count - 1, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        delay *= self._draw_jitter(0.5, 1.5)
        return (
            delay if error.retryable and has_attempts_left and delay <= remaining_seconds else None
        )
