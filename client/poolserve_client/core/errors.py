"""The exception hierarchy. A local call and a remote call raise the same class.

PoolError
├── InvalidArgumentError     an argument is invalid
├── LimitExceededError       the request exceeds a size limit
├── OverloadedError          the server's queue is full (retryable)
├── UnavailableError         no server is reachable (retryable)
├── DeadlineExceededError    the deadline expired before the response arrived
├── UnauthenticatedError     the token is missing or invalid
├── DeviceError              the requested device is unavailable
└── InternalError            a bug in poolserve
"""

import reprlib
from typing import ClassVar


class PoolError(Exception):
    """The base class. `field` is the name of the invalid argument, or empty."""

    kind: ClassVar[str] = "internal"
    status_code: ClassVar[str] = "INTERNAL"  # The name of the gRPC status code.
    retryable: ClassVar[bool] = False

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class InvalidArgumentError(PoolError, ValueError):
    kind = "invalid_argument"
    status_code = "INVALID_ARGUMENT"


class LimitExceededError(PoolError):
    kind = "limit_exceeded"
    status_code = "RESOURCE_EXHAUSTED"


class OverloadedError(PoolError):
    kind = "overloaded"
    status_code = "RESOURCE_EXHAUSTED"
    retryable = True


class UnavailableError(PoolError):
    kind = "unavailable"
    status_code = "UNAVAILABLE"
    retryable = True


class DeadlineExceededError(PoolError, TimeoutError):
    kind = "deadline_exceeded"
    status_code = "DEADLINE_EXCEEDED"


class UnauthenticatedError(PoolError):
    kind = "unauthenticated"
    status_code = "UNAUTHENTICATED"


class DeviceError(PoolError):
    kind = "device"
    status_code = "FAILED_PRECONDITION"


class InternalError(PoolError):
    kind = "internal"


ERROR_CLASSES = {error.kind: error for error in PoolError.__subclasses__()}

_truncating_repr = reprlib.Repr()
_truncating_repr.maxtuple = _truncating_repr.maxlist = 8
_truncating_repr.maxstring = _truncating_repr.maxother = 60


def make_invalid_argument_error(field: str, value: object, reason: str) -> InvalidArgumentError:
    """Return an error with the message "field=value: reason". A long `value` is truncated."""
    plain_value = str(value) if isinstance(value, str) else value
    return InvalidArgumentError(f"{field}={_truncating_repr.repr(plain_value)}: {reason}", field)
