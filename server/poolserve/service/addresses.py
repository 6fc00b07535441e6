"""Resolves and reserves listen addresses, with specific errors where gRPC reports none."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from poolserve_client.core.errors import InvalidArgumentError, make_invalid_argument_error

from .settings import Settings


def resolve_address(flag: str, address: str) -> tuple[socket.AddressFamily, Any]:
    """Return the address family and sockaddr of `address`, preferring IPv4.

    Raises InvalidArgumentError for `flag` if `address` is not a resolvable HOST:PORT.
    """
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise make_invalid_argument_error(flag, address, "must be HOST:PORT")
    try:
        address_infos = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise make_invalid_argument_error(flag, address, f"cannot be resolved: {error}") from error
    family, *_, sockaddr = min(address_infos)
    return family, sockaddr


def format_address(sockaddr: Any) -> str:
    """Return `sockaddr` as HOST:PORT, with an IPv6 host in brackets."""
    host, port = sockaddr[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_listening(path: Path) -> bool:
    """Return whether a process is listening on the Unix socket at `path`."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path)) not in (errno.ECONNREFUSED, errno.ENOENT)


@contextlib.contextmanager
def reserve_listen_address(settings: Settings) -> Iterator[str]:
    """Reserve `settings.listen` for this server, and yield the address that its workers bind.

    Workers share the port through SO_REUSEPORT, which would also let a second server bind it. So
    each server first binds without that option, which fails if the port is in use.

    Raises InvalidArgumentError if the address is malformed or in use, or is not a loopback address
    and neither --tls-cert nor --insecure is set.
    """
    if settings.listen.startswith("unix:"):
        path = Path(settings.listen.removeprefix("unix:").removeprefix("//"))
        if not path.parent.is_dir():
            reason = f"parent directory '{path.parent}' does not exist"
            raise make_invalid_argument_error("--listen", settings.listen, reason)
        if path.exists() and (not path.is_socket() or is_listening(path)):
            raise make_invalid_argument_error("--listen", settings.listen, "address in use")
        yield settings.listen
        return
    family, sockaddr = resolve_address("--listen", settings.listen)
    is_loopback = ipaddress.ip_address(sockaddr[0]).is_loopback
    if not (is_loopback or settings.tls_cert or settings.insecure):
        reason = "a non-loopback address requires --tls-cert or --insecure"
        raise make_invalid_argument_error("--listen", settings.listen, reason)
    with socket.socket(family) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Ignores TIME_WAIT.
        try:
            reservation.bind(sockaddr)
        except OSError as error:
            raise make_bind_error("--listen", settings.listen, error) from error
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield format_address(reservation.getsockname())


def make_bind_error(flag: str, address: str, error: OSError) -> InvalidArgumentError:
    """Return the error to raise for `flag` when binding `address` failed with `error`."""
    reason = "address in use" if error.errno == errno.EADDRINUSE else str(error.strerror)
    return make_invalid_argument_error(flag, address, reason)
