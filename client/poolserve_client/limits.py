"""A server's limits and its overload policy. Clients apply both before they send a request."""

from typing import NamedTuple

from .core.errors import LimitExceededError, OverloadedError
from .job import Job

MAX_STREAM_CALLS = 4096  # The server stops reading a stream that has more pending calls.


class Limits(NamedTuple):
    """The configurable fields of the `Limits` message."""

    max_message_bytes: int
    max_tensor_bytes: int
    max_output_bytes: int
    max_work: int
    max_streams: int
    max_shared_bytes: int
    max_queued_bytes: int


def check_limits(job: Job, limits: Limits) -> None:
    """Raise LimitExceededError if the tensor sizes or the work of `job` exceed `limits`."""
    for tensor in job.inputs:
        if tensor.nbytes > limits.max_tensor_bytes:
            raise make_limit_error(
                f"{tensor.name} has {tensor.nbytes} bytes", "max_tensor_bytes", limits
            )
    for tensor in job.outputs:
        if tensor.nbytes > limits.max_output_bytes:
            raise make_limit_error(
                f"{tensor.name} has {tensor.nbytes} bytes", "max_output_bytes", limits
            )
    if job.nbytes > limits.max_queued_bytes:
        raise make_limit_error(f"the request needs {job.nbytes} bytes", "max_queued_bytes", limits)
    if job.tap_count > limits.max_work:
        raise make_limit_error(f"the windows contain {job.tap_count} elements", "max_work", limits)


def make_limit_error(usage: str, limit_name: str, limits: Limits) -> LimitExceededError:
    """Return the error for exceeding `limit_name` in `limits`. `usage` states the amount."""
    return LimitExceededError(
        f"{usage}, over the server's {describe_limit(limit_name, limits)}", limit_name
    )


def make_overloaded_error(limit_name: str, limits: Limits) -> OverloadedError:
    """Return the retryable error for a server that has reached `limit_name` of `limits`."""
    return OverloadedError(f"the server is at its {describe_limit(limit_name, limits)}", limit_name)


def describe_limit(limit_name: str, limits: Limits) -> str:
    """Return the name, value and command-line flag of the field `limit_name` of `limits`."""
    return f"{limit_name} of {getattr(limits, limit_name)} (--{limit_name.replace('_', '-')})"


def get_max_stream_bytes(limits: Limits) -> int:
    """Return the pending bytes above which a server with `limits` stops reading a stream."""
    return min(256 << 20, limits.max_queued_bytes // 4)


def should_use_lifo(enqueue_time: float, deadline: float, now: float) -> bool:
    """Return whether `now` is past the midpoint of a call's `enqueue_time` and `deadline`.

    A queue whose oldest call is that late switches to LIFO order. Under overload, FIFO order would
    run only calls that are about to expire, and all of them would miss their deadlines.
    """
    return deadline - now < now - enqueue_time
