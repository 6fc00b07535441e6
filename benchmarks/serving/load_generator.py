"""A closed-loop load generator that adapts to any client library."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float32]
LaunchSpec = tuple[list[str], dict[str, str]]  # (command, extra environment)
DoneCallback = Callable[[Array | BaseException], None]
# Takes a slot and its output. Returns whether the slot sends another request.
ResponseHandler = Callable[[int, Array], bool]
LoopStarter = Callable[[int, ResponseHandler], Future[None]]  # Starts one slot's closed loop.

HOST = "127.0.0.1"
WORKLOADS = {  # name: (shape, calls in flight for throughput)
    "small": ((1, 16, 16, 16), 32),
    "medium": ((1, 64, 56, 56), 32),
    "large": ((8, 64, 112, 112), 8),
}
MAX_BATCH_SIZE = 32
MAX_MESSAGE_BYTES = 256 << 20
MAX_CALLS = 1_000_000
TIMEOUT_SECONDS = 90
GRPC_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
]
# Makes glibc reuse large buffers instead of faulting in new pages on each call.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


@dataclass(frozen=True)
class ServerConfig:
    """The working directory, port and settings of a baseline server."""

    directory: Path
    port: int
    instance_count: int
    batching: bool

    @property
    def target(self) -> str:
        return f"{HOST}:{self.port}"


@dataclass(frozen=True)
class ClientConfig:
    """A client's settings. Each call in flight has its own slot, from 0 to in_flight - 1."""

    mode: str
    x: Array
    in_flight: int
    use_asyncio: bool = False
    shm_copy: bool = False


def is_malloc_tuned() -> bool:
    return MALLOC_ENVIRONMENT.items() <= os.environ.items()


def restart_with_tuned_malloc() -> None:
    """Re-execute this process with MALLOC_ENVIRONMENT, which glibc reads only at startup."""
    if not is_malloc_tuned():
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | MALLOC_ENVIRONMENT)


def compute_output_shape(shape: Sequence[int]) -> tuple[int, ...]:
    batch_size, channels, height, width = shape
    return batch_size, channels, (height + 1) // 2, (width + 1) // 2


def compute_expected_output(x: Array) -> Array:
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    height, width = x.shape[2:]
    taps = (padded[:, :, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return functools.reduce(np.maximum, taps)


@functools.cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def submit_coroutine(coroutine: Coroutine[Any, Any, None]) -> Future[None]:
    return asyncio.run_coroutine_threadsafe(coroutine, get_event_loop())


@contextlib.contextmanager
def open_on_event_loop(create: Callable[[], Any]) -> Iterator[Any]:
    """Open and close an asyncio channel or client on the loop that will use it."""

    async def open_resource() -> Any:
        return create()

    resource = asyncio.run_coroutine_threadsafe(open_resource(), get_event_loop()).result(
        TIMEOUT_SECONDS
    )
    try:
        yield resource
    finally:
        submit_coroutine(resource.close()).result(TIMEOUT_SECONDS)


def wrap_blocking_call(call: Callable[[int], Array]) -> LoopStarter:
    def start_loop(slot: int, on_response: ResponseHandler) -> Future[None]:
        completion: Future[None] = Future()

        def run_loop() -> None:
            try:
                while on_response(slot, call(slot)):
                    pass
                completion.set_result(None)
            except Exception as error:
                completion.set_exception(error)

        threading.Thread(target=run_loop, daemon=True).start()
        return completion

    return start_loop


def wrap_async_call(
    call: Callable[[int], Awaitable[Any]], decode: Callable[[int, Any], Array]
) -> LoopStarter:
    async def run_loop(slot: int, on_response: ResponseHandler) -> None:
        while on_response(slot, decode(slot, await call(slot))):
            pass

    return lambda slot, on_response: submit_coroutine(run_loop(slot, on_response))


def wrap_callback_call(
    submit: Callable[[int, DoneCallback], None], use_asyncio: bool = False
) -> LoopStarter:
    def start_loop(slot: int, on_response: ResponseHandler) -> Future[None]:
        completion: Future[None] = Future()

        def on_done(result: Array | BaseException) -> None:
            try:
                if isinstance(result, BaseException):
                    completion.set_exception(result)
                elif on_response(slot, result):
                    submit(slot, on_done)
                else:
                    completion.set_result(None)
            except Exception as error:
                completion.set_exception(error)

        if use_asyncio:
            get_event_loop().call_soon_threadsafe(submit, slot, on_done)
        else:
            submit(slot, on_done)
        return completion

    return start_loop


class OrderedStream:
    """Matches the responses of an in-order stream to the slots that sent the requests."""

    def __init__(self, send: Callable[[int], None], decode: Callable[[int, Any], Array]) -> None:
        self._send, self._decode = send, decode
        self._pending_calls: collections.deque[tuple[int, DoneCallback]] = collections.deque()
        self._lock = threading.Lock()

    def submit(self, slot: int, on_done: DoneCallback) -> None:
        with self._lock:
            self._pending_calls.append((slot, on_done))
            self._send(slot)

    def receive(self, result: Any, error: BaseException | None = None) -> None:
        if error is None:
            slot, on_done = self._pending_calls.popleft()
            on_done(self._decode(slot, result))
        while error is not None and self._pending_calls:
            self._pending_calls.popleft()[1](error)


@contextlib.contextmanager
def wrap_streaming_method(
    method: Any,
    encode: Callable[[int], Any],
    decode: Callable[[int, Any], Array],
    use_asyncio: bool,
) -> Iterator[LoopStarter]:
    """Adapt a method that maps an iterator of requests to an iterator of responses."""
    request_queue: Any = asyncio.Queue() if use_asyncio else queue.SimpleQueue()
    stream = OrderedStream(lambda slot: request_queue.put_nowait(encode(slot)), decode)

    async def generate_requests() -> AsyncIterator[Any]:
        while (request := await request_queue.get()) is not None:
            yield request

    async def read_responses_async() -> None:
        try:
            async for response in method(generate_requests()):
                stream.receive(response)
        except Exception as error:
            stream.receive(None, error)

    def read_responses() -> None:
        try:
            for response in method(iter(request_queue.get, None)):
                stream.receive(response)
        except Exception as error:
            stream.receive(None, error)

    if use_asyncio:
        submit_coroutine(read_responses_async())
    else:
        threading.Thread(target=read_responses, daemon=True).start()
    try:
        yield wrap_callback_call(stream.submit, use_asyncio)
    finally:
        if use_asyncio:
            submit_coroutine(request_queue.put(None))
        else:
            request_queue.put(None)


def wrap_unary_method(
    method: Any,
    encode: Callable[[int], Any],
    decode: Callable[[int, Any], Array],
    config: ClientConfig,
) -> LoopStarter:
    def submit(slot: int, on_done: DoneCallback) -> None:
        method.future(encode(slot)).add_done_callback(
            lambda future: on_done(future.exception() or decode(slot, future.result()))
        )

    if config.use_asyncio:
        return wrap_async_call(lambda slot: method(encode(slot)), decode)
    if config.in_flight == 1:
        return wrap_blocking_call(lambda slot: decode(slot, method(encode(slot))))
    return wrap_callback_call(submit)


def open_channel(target: str, config: ClientConfig) -> contextlib.AbstractContextManager[Any]:
    import grpc

    if config.use_asyncio:
        return open_on_event_loop(lambda: grpc.aio.insecure_channel(target, GRPC_OPTIONS))
    return contextlib.closing(grpc.insecure_channel(target, GRPC_OPTIONS))


def run_slots(
    start_loop: LoopStarter, config: ClientConfig, on_response: ResponseHandler, seconds: float = 0
) -> None:
    for completion in [start_loop(slot, on_response) for slot in range(config.in_flight)]:
        completion.result(seconds + TIMEOUT_SECONDS)


def verify_outputs(start_loop: LoopStarter, config: ClientConfig) -> None:
    """Compare one output per slot with NumPy. The calls are concurrent, to exercise batching."""
    outputs: list[Array] = []

    def store_output(slot: int, y: Array) -> bool:
        outputs.append(y.copy())
        return False

    run_slots(start_loop, config, store_output)
    expected = compute_expected_output(config.x)
    for y in outputs:
        np.testing.assert_array_equal(y, expected, strict=True)


def run_closed_loop(
    start_loop: LoopStarter, config: ClientConfig, seconds: float
) -> tuple[list[float], float]:
    """Keep every slot busy. Return the latencies and the time until the last call ended."""
    latencies: list[float] = []
    start_time = time.perf_counter()
    deadline = start_time + seconds
    send_times = [start_time] * config.in_flight

    def on_response(slot: int, y: Array) -> bool:
        now = time.perf_counter()
        latencies.append(now - send_times[slot])
        send_times[slot] = now
        return now < deadline and len(latencies) < MAX_CALLS

    try:
        run_slots(start_loop, config, on_response, seconds)
    finally:
        deadline = start_time  # After an error or a signal, no slot sends another request.
    return latencies, time.perf_counter() - start_time


def measure_load(
    start_loop: LoopStarter, config: ClientConfig, seconds: float
) -> dict[str, object]:
    verify_outputs(start_loop, config)
    run_closed_loop(start_loop, config, min(seconds / 4, 1.0))  # Warm up.
    latencies, elapsed = run_closed_loop(start_loop, config, seconds)
    p50, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return {
        "calls": len(latencies),
        "seconds": round(elapsed, 3),
        "requests_per_s": round(len(latencies) / elapsed, 2),
        "p50_ms": round(float(p50), 3),
        "p99_ms": round(float(p99), 3),
    }
