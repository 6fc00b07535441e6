"""One thread that serves many clients. It never blocks on one, compiles or runs a long kernel."""

import collections
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import structlog

from ..handler import RequestHandler
from ..request import Request

QUANTUM_SECONDS = 1e-3  # Per round: for polling, and for the tasks of each client.
MIN_STEPS_PER_ROUND = 8  # So a few calls that arrive together are always batched together.
IDLE_POLL_SECONDS = 0.2

Task = Callable[[], bool | None]  # A short step of work. It returns True to be called again.


class EventLoop(ABC):
    """Each round polls for I/O, runs each client's tasks, and submits their requests as a batch.

    Only the loop's own thread may call `add_task`, `submit_request` and `call_after_submit`.
    """

    def __init__(self, name: str, handler: RequestHandler) -> None:
        self.handler = handler
        self._tasks: dict[str, collections.deque[Task]] = {}
        self._requests: list[Request] = []
        self._callbacks: list[Callable[[], object]] = []
        self._thread = threading.Thread(
            target=self._run_rounds, name=f"poolserve-{name}", daemon=True
        )
        self._is_stopped = False

    @abstractmethod
    def poll(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for I/O events, and handle those that are ready."""

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread after its current round, and wait for it."""
        self._is_stopped = True
        self._thread.join()

    def is_current_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def add_task(self, client_id: str, task: Task) -> None:
        """Run `task` after the earlier tasks of `client_id`."""
        if client_id not in self._tasks:
            self._tasks[client_id] = collections.deque()
        self._tasks[client_id].append(task)

    def submit_request(self, request: Request) -> None:
        """Submit the admitted `request` at the end of this round."""
        self._requests.append(request)

    def call_after_submit(self, callback: Callable[[], object]) -> None:
        """Defer `callback` until this round's small requests have been answered."""
        self._callbacks.append(callback)

    def run_round(self) -> None:
        """Run one round. After an exception, the next round continues with the remaining work."""
        self.poll(0 if self._tasks or self._requests or self._callbacks else IDLE_POLL_SECONDS)
        for client_id, tasks in list(self._tasks.items()):
            stop_time, step_count = time.monotonic() + QUANTUM_SECONDS, 0
            while tasks and (step_count < MIN_STEPS_PER_ROUND or time.monotonic() < stop_time):
                task, step_count = tasks.popleft(), step_count + 1
                if task():
                    tasks.appendleft(task)
            if not tasks:
                del self._tasks[client_id]
        if self._requests:
            requests, self._requests = self._requests, []
            self.handler.submit_requests(requests)
        while self._callbacks:
            self._callbacks.pop()()

    def _run_rounds(self) -> None:
        while not self._is_stopped:
            try:
                self.run_round()
            except Exception:  # A bug in one call must not stop the others.
                structlog.get_logger().exception("event_loop_error")
