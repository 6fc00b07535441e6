"""The open streams of one worker."""

import contextlib
import threading
from collections.abc import Callable
from typing import Protocol

from poolserve_client.core.errors import PoolError, UnavailableError
from poolserve_client.limits import make_overloaded_error

from .. import metrics
from ..request import Caller
from ..settings import Settings
from .event_loop import EventLoop
from .messages import RequestDecoder
from .session import Session, Transport


class ManagedSession(Protocol):
    """An open stream of any protocol. `Session` documents the members."""

    resources: contextlib.ExitStack
    last_read_time: float

    @property
    def uses_shared_memory(self) -> bool: ...

    def start_drain(self) -> None: ...

    def abort(self, error: PoolError | None = None) -> None: ...

    def check_timeouts(self, now: float) -> None: ...


class SessionManager:
    """Enforces max_streams, and applies the drain to every session."""

    def __init__(
        self, settings: Settings, decoder: RequestDecoder, recorder: metrics.Recorder
    ) -> None:
        self._settings, self._decoder, self._recorder = settings, decoder, recorder
        self._sessions: set[ManagedSession] = set()
        self._condition = threading.Condition()
        self._is_draining = False

    def open_session(
        self, loop: EventLoop, transport: Transport, caller: Caller, is_revoked: Callable[[], bool]
    ) -> Session:
        """Return a new, registered `Session` with these arguments. Raises as `add_session` does."""
        session = Session(loop, transport, caller, is_revoked, self._settings, self._decoder)
        self.add_session(session)
        return session

    def add_session(self, session: ManagedSession) -> None:
        """Register `session` until it closes its `resources`.

        Raises UnavailableError during a drain, and OverloadedError at max_streams.
        """
        with self._condition:
            if self._is_draining:
                raise UnavailableError("the server is shutting down")
            if len(self._sessions) >= self._settings.max_streams:
                raise make_overloaded_error("max_streams", self._settings.limits)
            session.resources.callback(self._remove_session, session)
            self._sessions.add(session)
            self._recorder.set(metrics.STREAMS, len(self._sessions))

    def list_sessions(self) -> list[ManagedSession]:
        with self._condition:
            return list(self._sessions)

    def drain(self, timeout_seconds: float) -> None:
        """Reject new sessions, drain the open ones, and abort any left after `timeout_seconds`."""
        with self._condition:
            self._is_draining = True
        for session in self.list_sessions():
            session.start_drain()
        with self._condition:
            self._condition.wait_for(lambda: not self._sessions, timeout_seconds)
        for session in self.list_sessions():
            session.abort()

    def _remove_session(self, session: ManagedSession) -> None:
        with self._condition:
            self._sessions.discard(session)
            self._recorder.set(metrics.STREAMS, len(self._sessions))
            self._condition.notify_all()
