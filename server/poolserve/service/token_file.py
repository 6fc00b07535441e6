"""Reloads --token-file. Only the supervisor reads it, so all workers have the same tokens."""

from pathlib import Path

import structlog

from poolserve_client.core.errors import PoolError
from poolserve_client.transport.channel import parse_token_file, read_tokens

from .security import TokenDigests, hash_token

POLL_INTERVAL_SECONDS = 0.5


class TokenFile:
    """The token digests of the file at `path`.

    The constructor raises InvalidArgumentError if the file is unreadable, invalid or has no token.
    """

    def __init__(self, path: Path | None) -> None:
        self.digests: TokenDigests = frozenset(map(hash_token, read_tokens(path) if path else ()))
        self._path = path if path and path.is_file() else None  # A pipe can be read only once.
        self.poll_interval_seconds = POLL_INTERVAL_SECONDS if self._path else None
        # Each is the file's digests, or the message of the error that reading it raised.
        self._last_read: TokenDigests | str = self.digests
        self._last_handled: TokenDigests | str = self.digests

    def reload(self, *, force: bool) -> bool:
        """Read the file, and return whether `digests` was replaced.

        Unless `force` is set, two consecutive reads must agree, to skip a partial write.
        """
        if self._path is None:
            return False
        previous_read = self._last_read
        try:
            self._last_read = frozenset(map(hash_token, parse_token_file(self._path)))
        except PoolError as error:
            self._last_read = str(error)
        if not force and not previous_read == self._last_read != self._last_handled:
            return False
        self._last_handled = self._last_read
        if isinstance(self._last_read, str):
            structlog.get_logger().error("token_reload_failed", error=self._last_read)
            return False
        self.digests = self._last_read
        structlog.get_logger().info("tokens_reloaded", token_count=len(self.digests))
        return True
