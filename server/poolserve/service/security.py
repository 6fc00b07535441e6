"""TLS and bearer tokens."""

import hashlib
import hmac
import ssl
from collections.abc import Callable, Mapping

import grpc

from poolserve_client.core.errors import UnauthenticatedError, make_invalid_argument_error
from poolserve_client.transport.channel import read_file

from .settings import Settings

TokenDigests = frozenset[bytes]


def load_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """Return the TLS credentials that `settings` names, or None if TLS is disabled.

    Raises InvalidArgumentError if a file is unreadable or invalid.
    """
    if not (settings.tls_cert and settings.tls_key):
        return None
    chain = read_file("--tls-cert", settings.tls_cert)
    key = read_file("--tls-key", settings.tls_key)
    roots = read_file("--tls-client-ca", settings.tls_client_ca) if settings.tls_client_ca else None
    try:  # gRPC would report invalid files only as a bind failure.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
    except ssl.SSLError as error:
        reason = "--tls-cert, --tls-key and --tls-client-ca must be matching, unencrypted PEM files"
        raise make_invalid_argument_error("--tls-cert", str(settings.tls_cert), reason) from error
    return grpc.ssl_server_credentials([(key, chain)], roots, require_client_auth=bool(roots))


def hash_token(token: str) -> bytes:
    """Return the SHA-256 digest of `token`. Comparing digests does not leak the token length."""
    return hashlib.sha256(token.encode()).digest()


class TokenAuthenticator:
    """With --token-file, only the tokens in `digests` authenticate, even if there are none."""

    def __init__(self, settings: Settings) -> None:
        self.digests: TokenDigests = frozenset()
        self._is_required = settings.token_file is not None

    def authenticate(self, headers: Mapping[str, str]) -> None:
        """Raise UnauthenticatedError if a token is required and `headers` have no valid one."""
        if self._is_required and not self._is_valid(_hash_bearer_token(headers)):
            raise UnauthenticatedError("the bearer token is missing or invalid", "token")

    def make_revocation_check(self, headers: Mapping[str, str]) -> Callable[[], bool]:
        """Return a predicate that is true once the token in `headers` has been revoked."""
        digest = _hash_bearer_token(headers)
        return lambda: self._is_required and digest not in self.digests

    def _is_valid(self, digest: bytes) -> bool:
        matches = [hmac.compare_digest(digest, expected) for expected in self.digests]
        return any(matches)


def _hash_bearer_token(headers: Mapping[str, str]) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return hash_token(token.strip() if scheme.lower() == "bearer" else "")
