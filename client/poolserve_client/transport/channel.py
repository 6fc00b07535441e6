"""Server endpoints: addresses, gRPC channel options, TLS credentials and bearer tokens."""

import codecs
import contextlib
import dataclasses
import ipaddress
import json
import re
from pathlib import Path

import grpc

from ..core import validation
from ..core.errors import make_invalid_argument_error
from .fork import ChannelOwner, track_channel

FilePath = str | Path

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Each channel has its own TCP connection, to a randomly chosen resolved address.
    ("grpc.use_local_subchannel_pool", 1),
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}),
    ),
    ("grpc.enable_retries", 0),  # ConnectionPool retries. gRPC's retries would buffer messages.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def read_file(field: str, path: FilePath) -> bytes:
    """Return the contents of `path`, without a UTF-8 byte order mark.

    Raise InvalidArgumentError for `field` if the file cannot be read.
    """
    try:
        return Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise make_invalid_argument_error(
            field, str(path), f"cannot be read: {error.strerror}"
        ) from error


def _read_pem(field: str, path: FilePath) -> bytes:
    contents = read_file(field, path)
    if b"-----BEGIN" not in contents:
        raise make_invalid_argument_error(field, str(path), "is not a PEM file")
    return contents


def parse_token_file(path: FilePath) -> list[str]:
    """Return the tokens in `path`, one per line, skipping blank lines and `#` comments.

    Raise InvalidArgumentError if the file is unreadable or a line is invalid. The message never
    includes the line, which may be a secret.
    """
    contents = read_file("--token-file", path)
    is_utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = contents.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    # Not splitlines(), which would also end a comment at a form feed or at U+2028.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    tokens = []
    for line_number, line in enumerate(lines, 1):
        token = line.strip("\ufeff").strip()
        if not token or token.startswith("#"):
            continue
        if " " in token or not (token.isascii() and token.isprintable()):
            reason = f"line {line_number} must be one token of printable ASCII, with no spaces"
            raise make_invalid_argument_error("--token-file", str(path), reason)
        tokens.append(token)
    return tokens


def read_tokens(path: FilePath) -> list[str]:
    """Return `parse_token_file(path)`, but raise InvalidArgumentError if there are no tokens."""
    if not (tokens := parse_token_file(path)):
        raise make_invalid_argument_error(
            "--token-file", str(path), "must contain at least one token"
        )
    return tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. Without `ca`, the public root certificates are trusted.

    Mutual TLS requires `cert` and `key`. The constructor raises InvalidArgumentError if only one of
    them is set, or if a file is unreadable or not PEM.
    """

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise make_invalid_argument_error(
                "cert", self.cert, "cert and key must be given together"
            )
        self.load_credentials()

    def load_credentials(self) -> grpc.ChannelCredentials:
        """Read the files and return gRPC credentials. Raise InvalidArgumentError on a bad file."""
        files = {"ca": self.ca, "key": self.key, "cert": self.cert}
        contents = [_read_pem(field, path) if path else None for field, path in files.items()]
        return grpc.ssl_channel_credentials(*contents)


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A validated server address, with its credentials and transport options."""

    address: str
    tls: Tls | None
    token: str | None = dataclasses.field(repr=False)
    shared_memory: bool

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that carries the bearer token, if there is one."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def open_channel(
        self, owner: ChannelOwner | None = None
    ) -> contextlib.AbstractContextManager[grpc.Channel]:
        """Return a context manager for a new fork-safe channel. See `track_channel`."""
        return track_channel(self._create_channel, owner)

    def _create_channel(self) -> grpc.Channel:
        options = [
            *_CHANNEL_OPTIONS,
            ("grpc.enable_http_proxy", int(not is_local_address(self.address))),
        ]
        if self.tls is None:
            return grpc.insecure_channel(self.address, options)
        return grpc.secure_channel(self.address, self.tls.load_credentials(), options)


def is_local_address(address: str) -> bool:
    """Return whether `address` is a Unix socket or loopback address, which no proxy can reach."""
    target = address.lower()
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    first_address = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?", "", target).partition(",")[0]
    host = re.sub(r"^\[(.*)\](:\w*)?$|^([^:]*):\w*$", r"\1\3", first_address).removesuffix(".")
    try:
        ip_address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return ip_address.is_loopback or ip_address.is_unspecified


def parse_endpoint(address: object, tls: object, token: object, shared_memory: object) -> Endpoint:
    """Validate these `Client` arguments, and return them as an `Endpoint`.

    Raise InvalidArgumentError for the first invalid argument.
    """
    target = address.strip() if isinstance(address, str) else ""
    if not target or target.lower().startswith(("http://", "https://")):
        raise make_invalid_argument_error("address", address, "must be HOST:PORT or unix:PATH")
    if not isinstance(tls, Tls | bool | None):
        raise make_invalid_argument_error(
            "tls", tls, "must be True, False or a Tls, as in Tls(ca='ca.pem')"
        )
    if token is not None:
        token = token.strip("\ufeff \r\n") if isinstance(token, str) else None
        if token is None or not (token.isascii() and token.isprintable()):
            raise make_invalid_argument_error("token", "...", "must be a string of printable ASCII")
    tls_config = Tls() if tls is True else tls or None
    return Endpoint(
        target, tls_config, token, validation.parse_bool("shared_memory", shared_memory)
    )
