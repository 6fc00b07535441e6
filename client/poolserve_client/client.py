"""The remote API: the operations of the local API, executed by a server."""

import asyncio
import collections
import concurrent.futures
import contextlib
import copy
import functools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Self

import grpc
import numpy.typing as npt

from .arrays import allocate_array, prepare_outputs
from .core import validation
from .core.dtypes import DTYPES, Array, get_dtype_name
from .core.errors import make_invalid_argument_error
from .job import Job, Operation, Pooling, TensorSpec
from .operations import OPERATIONS, ArrayResult, Operations, PairResult, prepare_host_call
from .transport import chunking
from .transport.call import Call, Stats
from .transport.channel import Endpoint, Tls, parse_endpoint
from .transport.connection import Connection
from .transport.connection_pool import ConnectionPool
from .transport.futures import AsyncCallFuture, CallFuture
from .transport.handshake import open_stream
from .transport.protocol import CHUNK_BYTES
from .transport.retry_policy import RetryPolicy
from .wire import codec
from .wire import pooling_pb2 as pb

DEFAULT_ADDRESS = "localhost:50051"
DEFAULT_TIMEOUT_SECONDS = 60.0
POOL_MANY_MAX_IN_FLIGHT = 64

ResultCallback = Callable[[Any, BaseException | None], None]  # Receives (result, error).


class _PerProcessPool:
    """Holds one lazily created `ConnectionPool` for each process that uses the client."""

    def __init__(self, endpoint: Endpoint, max_connections: int) -> None:
        self.endpoint, self._max_connections = endpoint, max_connections
        self._pools_by_pid: dict[int, ConnectionPool] = {}
        weakref.finalize(self, _close_current_pool, self._pools_by_pid)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerProcessPool, (self.endpoint, self._max_connections)

    def get_pool(self) -> ConnectionPool:
        pid = os.getpid()
        if pid not in self._pools_by_pid:
            create_connection = functools.partial(
                Connection, functools.partial(open_stream, self.endpoint)
            )
            new_pool = ConnectionPool(
                self.endpoint.address, create_connection, self._max_connections, RetryPolicy()
            )
            new_pool.start()
            if self._pools_by_pid.setdefault(pid, new_pool) is not new_pool:
                new_pool.close()  # Another thread created the pool first.
        return self._pools_by_pid[pid]


def _close_current_pool(pools_by_pid: dict[int, ConnectionPool]) -> None:
    if pool := pools_by_pid.get(os.getpid()):
        # Close on a new thread: this finalizer may run while the pool's lock is held.
        with contextlib.suppress(RuntimeError):  # Raised during interpreter shutdown.
            threading.Thread(target=pool.close, daemon=True).start()


class _BaseClient(Operations[ArrayResult, PairResult]):
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        shared_memory: bool = True,
        tls: Tls | bool = False,
        token: str | None = None,
        connections: int = 8,
    ) -> None:
        """Create a client, which connects on its first call.

        address        HOST:PORT or unix:PATH.
        timeout        The time limit of each call in seconds, including retries.
        shared_memory  Whether to use shared memory when the server is on this host.
        tls            True to trust the public root certificates, or a `Tls` with PEM files.
        token          A bearer token.
        connections    The maximum number of server processes to balance load over.

        Raise InvalidArgumentError if an argument is invalid.
        """
        endpoint = parse_endpoint(address, tls, token, shared_memory)
        self._pools = _PerProcessPool(endpoint, validation.parse_int("connections", connections, 1))
        self._timeout = _parse_timeout(timeout)

    @property
    def stats(self) -> Stats:
        """Totals over the calls that this client has completed in this process."""
        return self._pools.get_pool().stats

    def with_timeout(self, timeout: float) -> Self:
        """Return a client that shares these connections, with a time limit of `timeout` seconds.

        Raise InvalidArgumentError unless 0 < `timeout` < 1e9.
        """
        client = copy.copy(self)
        client._timeout = _parse_timeout(timeout)
        return client

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """Return an uninitialized array of `shape` and `dtype`, which calls use without a copy.

        The result is an ordinary array if shared memory is unavailable or full. Raise
        InvalidArgumentError if `shape` or `dtype` is invalid.
        """
        sizes = validation.parse_ints("shape", validation.freeze_value(shape), minimum=0)
        dtype_name = get_dtype_name(dtype)
        nbytes = math.prod(sizes) * DTYPES[dtype_name].itemsize
        tensor = TensorSpec("array", sizes, dtype_name, nbytes)
        array = None
        if self._pools.endpoint.shared_memory:
            array = self._pools.get_pool().allocate_array(tensor, self._timeout)
        return allocate_array(tensor) if array is None else array

    def _fetch_server_info(self) -> pb.GetServerInfoResponse:
        endpoint = self._pools.endpoint
        with endpoint.open_channel() as channel:
            method: Any = channel.unary_unary("/poolserve.v1.PoolService/GetServerInfo")
            try:
                response = method(b"", timeout=self._timeout, metadata=endpoint.metadata)
            except grpc.RpcError as rpc_error:
                raise codec.decode_rpc_error(rpc_error, endpoint.address) from rpc_error
        return pb.GetServerInfoResponse.FromString(response)

    def _start_call(
        self,
        job: Job,
        inputs: tuple[Array, ...],
        out: Any,
        on_result: ResultCallback,
        *,
        may_block: bool = False,
    ) -> Callable[[], bool]:
        """Submit `job`, and return a function that cancels it. `on_result` receives the result.

        With `may_block`, this thread may also wait for the response.
        """
        outputs, get_result = prepare_outputs(job, inputs, out)

        def on_complete(error: BaseException | None) -> None:
            on_result(None if error else get_result(), error)
            _ = self  # This reference keeps the client open until the call completes.

        pool = self._pools.get_pool()
        call = Call(job, inputs, outputs, time.monotonic() + self._timeout, on_complete)
        is_large = job.nbytes > 2 * CHUNK_BYTES
        cancel: Callable[[], bool] = functools.partial(pool.cancel_call, call)
        try:
            if is_large and chunking.is_splittable(job) and not pool.is_in_shared_memory(inputs[0]):
                chunked_call = chunking.ChunkedCall(call, pool)
                cancel = chunked_call.cancel
                chunked_call.start()
            else:
                pool.submit_call(call, may_block=may_block)
        except BaseException:  # An interrupted call must not write to `out` later.
            cancel()
            raise
        return cancel


def _parse_timeout(timeout: float) -> float:
    if not 0 < validation.parse_number("timeout", timeout) < 1e9:
        raise make_invalid_argument_error(
            "timeout", timeout, "must be a positive number of seconds, less than 1e9"
        )
    return float(timeout)


class Client(_BaseClient[Array, tuple[Array, Array]]):
    """The blocking client. It is thread-safe, picklable and fork-safe."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Pending and later calls fail with UnavailableError."""
        self._pools.get_pool().close()

    def server_info(self) -> pb.GetServerInfoResponse:
        """Return the server's version, device and limits. Raise PoolError if the RPC fails."""
        return self._fetch_server_info()

    def submit(
        self, x: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> concurrent.futures.Future[Array]:
        """Start `pool` with these arguments, and return a future for its result or PoolError.

        Invalid arguments raise immediately. Do not modify `x` or access `out` until the future is
        done. Its callbacks run on the client's thread, so they must not wait for another call.
        """
        job, inputs = prepare_host_call((Operation.POOL, pooling, None, device), (x,))
        future = CallFuture()
        future.cancel_call = self._start_call(job, inputs, out, future.set_completion)
        return future

    def pool_many(
        self, xs: Iterable[Any], pooling: Pooling, *, device: str = "auto"
    ) -> list[Array]:
        """Return the result of `pool` for each tensor in `xs`, in order, using concurrent calls.

        `pooling` and `device` are as in `pool`. If a call fails, cancel the rest and raise its
        PoolError.
        """
        submitted_futures = (self.submit(x, pooling, device=device) for x in xs)
        results: list[Array] = []
        futures: collections.deque[concurrent.futures.Future[Array]] = collections.deque()
        try:
            for future in submitted_futures:
                futures.append(future)
                if len(futures) >= POOL_MANY_MAX_IN_FLIGHT:
                    results += [
                        futures.popleft().result() for _ in range(POOL_MANY_MAX_IN_FLIGHT // 2)
                    ]
            return results + [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _execute(self, job: Job, inputs: tuple[Array, ...], out: Any) -> Any:
        completions: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        cancel = self._start_call(
            job, inputs, out, lambda *completion: completions.put(completion), may_block=True
        )
        try:
            result, error = completions.get()
        except BaseException:
            cancel()
            raise
        if error:
            raise error
        return result


class AsyncClient(
    _BaseClient[Coroutine[Any, Any, Array], Coroutine[Any, Any, tuple[Array, Array]]]
):
    """The asyncio version of `Client`. `output_shape` and `empty` are not coroutines."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Pending and later calls fail with UnavailableError."""
        self._pools.get_pool().close()

    async def server_info(self) -> pb.GetServerInfoResponse:
        """Return the server's version, device and limits. Raise PoolError if the RPC fails."""
        return await asyncio.to_thread(self._fetch_server_info)

    def submit(
        self, x: Any, pooling: Pooling, *, out: Any = None, device: str = "auto"
    ) -> asyncio.Future[Array]:
        """Start `pool` with these arguments, and return a future for its result or PoolError.

        Invalid arguments raise immediately. Do not modify `x` or access `out` until the future is
        done.
        """
        return self._execute(*prepare_host_call((Operation.POOL, pooling, None, device), (x,)), out)

    async def pool_many(
        self, xs: Iterable[Any], pooling: Pooling, *, device: str = "auto"
    ) -> list[Array]:
        """Return the result of `pool` for each tensor in `xs`, in order, using concurrent calls.

        `pooling` and `device` are as in `pool`. If a call fails, cancel the rest and raise its
        PoolError.
        """
        results: dict[int, Array] = {}
        indexed_inputs = enumerate(xs)

        async def run_worker() -> None:
            for index, x in indexed_inputs:
                results[index] = await self.submit(x, pooling, device=device)

        workers = [asyncio.create_task(run_worker()) for _ in range(POOL_MANY_MAX_IN_FLIGHT)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(results))]

    def _execute(self, job: Job, inputs: tuple[Array, ...], out: Any) -> asyncio.Future[Any]:
        future = AsyncCallFuture()
        future.cancel_call = self._start_call(job, inputs, out, future.set_completion)
        return future


def _wrap_as_coroutine(operation: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(operation)
    async def coroutine_function(*args: Any, **kwargs: Any) -> Any:
        return await operation(*args, **kwargs)

    return coroutine_function


for _name in OPERATIONS:  # As coroutines, these validate and send only when awaited.
    setattr(AsyncClient, _name, _wrap_as_coroutine(getattr(Operations, _name)))
