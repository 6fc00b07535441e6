"""The main server process. With several workers, it restarts any worker that exits."""

import contextlib
import ctypes
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO, cast

import structlog

from poolserve_client import __version__
from poolserve_client.core.errors import InternalError, PoolError

from . import metrics
from .addresses import reserve_listen_address
from .admin_server import serve_admin_endpoints
from .model_file import read_model_file
from .models import Model
from .readiness import ReadyFlag
from .security import TokenDigests
from .settings import Settings
from .token_file import TokenFile
from .worker import Worker, start_worker

RESTART_DELAY_SECONDS = 0.2
_spawn_context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA is fork-safe.


class _WorkerSlot(NamedTuple):
    """The arguments and shared state of one worker, which persist across its restarts."""

    settings: Settings
    address: str
    worker_index: int
    metric_row: metrics.Row
    ready_flag: ReadyFlag
    models: Sequence[Model]

    def start_worker(self, token_digests: TokenDigests) -> Worker:
        settings, address, worker_index, metric_row, ready_flag, models = self
        return start_worker(
            settings, address, metric_row, worker_index, token_digests, ready_flag, models
        )

    def record_exit(self) -> None:
        self.ready_flag.value = False
        recorder = metrics.Recorder(self.metric_row)
        recorder.reset_gauges()
        recorder.add(metrics.WORKER_RESTARTS)


def run_server(settings: Settings) -> None:
    """Serve with `settings` until SIGTERM or SIGINT, then drain. SIGHUP reloads the tokens.

    Raises a PoolError if start-up fails.
    """
    logger, signal_socket = _configure_logging(settings), _open_signal_socket()
    token_file = TokenFile(settings.token_file)
    models = read_model_file(settings.models, settings.limits) if settings.models else []
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(reserve_listen_address(settings))
        slots = [
            _create_slot(settings, address, index, models) for index in range(settings.workers)
        ]
        admin_address = stack.enter_context(
            serve_admin_endpoints(
                settings.metrics_listen,
                [slot.metric_row for slot in slots],
                is_ready=lambda: any(slot.ready_flag.value for slot in slots),
            )
        )

        def log_serving(device_detail: str) -> None:
            fields = {"version": __version__, "device": device_detail, "workers": settings.workers}
            limits = settings.limits._asdict()
            logger.info("serving", listen=address, metrics=admin_address, limits=limits, **fields)

        if settings.workers == 1:
            worker = slots[0].start_worker(token_file.digests)
            log_serving(worker.router.detail)
            while _wait_for_event(signal_socket, token_file):
                worker.authenticator.digests = token_file.digests
            logger.info("draining")
            worker.stop()
        else:
            _supervise_workers(settings, slots, signal_socket, token_file, log_serving)
    logger.info("stopped")


def _create_slot(
    settings: Settings, address: str, worker_index: int, models: Sequence[Model]
) -> _WorkerSlot:
    metric_row = _spawn_context.RawArray(ctypes.c_double, metrics.ROW_LENGTH)
    ready_flag = _spawn_context.RawValue(ReadyFlag)
    return _WorkerSlot(settings, address, worker_index, metric_row, ready_flag, models)


def _supervise_workers(
    settings: Settings,
    slots: Sequence[_WorkerSlot],
    signal_socket: socket.socket,
    token_file: TokenFile,
    on_ready: Callable[[str], None],
) -> None:
    logger = structlog.get_logger()
    children = [_WorkerProcess(slot, token_file.digests) for slot in slots]
    try:
        device_details = [child.wait_until_ready() for child in children]
        on_ready(device_details[0])
        while _wait_for_event(
            signal_socket, token_file, [child.process.sentinel for child in children]
        ):
            for index, child in enumerate(children):
                child.update_tokens(token_file.digests)
                if multiprocessing.connection.wait([child.process.sentinel], 0):
                    child.process.join()
                    logger.error("worker_died", worker=index, exit_code=child.process.exitcode)
                    slots[index].record_exit()
                    time.sleep(RESTART_DELAY_SECONDS)
                    children[index] = _WorkerProcess(slots[index], token_file.digests)
        logger.info("draining")
    finally:
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + settings.grace_seconds + 2
        for child in children:
            child.process.join(max(deadline - time.monotonic(), 0))
            child.process.kill()


def _wait_for_event(
    signal_socket: socket.socket, token_file: TokenFile, sentinels: Sequence[int] = ()
) -> bool:
    """Wait until the tokens are reloaded or a worker exits. Return False on SIGTERM or SIGINT."""
    while True:
        readable = multiprocessing.connection.wait(
            [signal_socket, *sentinels], token_file.poll_interval_seconds
        )
        is_signalled = signal_socket in readable
        if is_signalled and _receive_signal(signal_socket) != signal.SIGHUP:
            return False
        if token_file.reload(force=is_signalled) or readable:
            return True


class _WorkerProcess:
    def __init__(self, slot: _WorkerSlot, token_digests: TokenDigests) -> None:
        self._parent_pipe, child_pipe = _spawn_context.Pipe()
        self._token_digests = token_digests
        self.process = _spawn_context.Process(
            target=_run_worker_process, args=(slot, token_digests, child_pipe)
        )
        with child_pipe:
            self.process.start()

    def update_tokens(self, token_digests: TokenDigests) -> None:
        if token_digests != self._token_digests:
            self._token_digests = token_digests
            with contextlib.suppress(OSError):  # If the worker exited, its replacement gets them.
                self._parent_pipe.send(token_digests)

    def wait_until_ready(self) -> str:
        """Return the worker's device detail, or raise its start-up error."""
        try:
            status_message: str | PoolError = self._parent_pipe.recv()
        except EOFError:
            raise InternalError("a worker process exited during start-up") from None
        if isinstance(status_message, PoolError):
            raise status_message
        return status_message


def _run_worker_process(
    slot: _WorkerSlot, token_digests: TokenDigests, pipe: multiprocessing.connection.Connection
) -> None:
    _configure_logging(slot.settings)
    signal_socket = _open_signal_socket()
    try:
        worker = slot.start_worker(token_digests)
    except PoolError as error:
        pipe.send(error)
        os._exit(1)  # A SIGTERM during interpreter shutdown would print a traceback.
    with contextlib.suppress(EOFError, ConnectionError):  # The supervisor has exited.
        pipe.send(worker.router.detail)
        while True:
            if pipe in multiprocessing.connection.wait([signal_socket, pipe]):
                worker.authenticator.digests = pipe.recv()
            elif _receive_signal(signal_socket) != signal.SIGHUP:
                break
    worker.stop()
    os._exit(0)  # Do not join threads that are still running after the grace period.


def _open_signal_socket() -> socket.socket:
    """Return a socket that receives one byte for each SIGTERM, SIGINT and SIGHUP."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    return reader


def _receive_signal(signal_socket: socket.socket) -> int:
    return signal_socket.recv(1)[0]


class _LogStream:
    """Standard error, without write errors: a full disk or a closed pipe must not fail a call."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), text.encode())

    def flush(self) -> None:
        pass


def _configure_logging(settings: Settings) -> Any:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            getattr(logging, settings.log_level.upper())
        ),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _LogStream())),
    )
    return structlog.get_logger()
