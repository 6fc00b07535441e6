"""One gRPC server, from start-up to drain."""

import collections
import concurrent.futures
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

import grpc
import structlog
from grpc_health.v1 import health_pb2, health_pb2_grpc

from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.job import Device, parse_device

from ..engine.cpu import CpuBackend, get_default_thread_count
from ..engine.cuda import CudaDriver, count_gpus
from ..engine.device_router import DeviceRouter
from ..engine.gpu import GpuBackend
from ..engine.precompile import compile_job, precompile_kernels
from . import memfd, memory, metrics
from .frontends.event_loop import EventLoop
from .frontends.grpc_server import GrpcServer
from .frontends.inference.service import SERVICE_DESCRIPTOR as INFERENCE_SERVICE_DESCRIPTOR
from .frontends.inference.service import InferenceService
from .frontends.load_shedding import shed_uploads
from .frontends.messages import RequestDecoder
from .frontends.pool_service import SERVICE_DESCRIPTOR as POOL_SERVICE_DESCRIPTOR
from .frontends.pool_service import PoolService
from .frontends.reflection import register_reflection
from .frontends.session_manager import SessionManager
from .frontends.shared_memory import SharedMemoryServer
from .gpu_slots import acquire_gpu_slot
from .handler import RequestHandler
from .models import Model, ModelRegistry
from .readiness import Readiness, ReadyFlag
from .security import TokenAuthenticator, TokenDigests, load_server_credentials
from .settings import Settings

SERVICE_DESCRIPTORS = POOL_SERVICE_DESCRIPTOR, INFERENCE_SERVICE_DESCRIPTOR
AUXILIARY_THREAD_COUNT = 128  # For health and reflection, which grpcio's own server runs.
MAX_QUEUED_AUXILIARY_RPCS = 4096
MAX_CALLS_PER_CONNECTION = 1024  # HTTP/2 makes a client queue any further ones.
MAX_UNACCEPTED_CALLS = 32 * MAX_CALLS_PER_CONNECTION  # gRPC cancels the calls beyond this.
MAINTENANCE_INTERVAL_SECONDS = 0.1
MIN_BYTES_PER_THREAD = 512 << 10  # Higher than for local calls: the transport needs cores too.
# An event loop reacquires the GIL several times per call, while a compilation may hold it.
GIL_SWITCH_INTERVAL_SECONDS = 2e-4


class Worker:
    """A gRPC server bound to `address`, with its engine, queues and sessions.

    `open_gpu` is called unless `settings.device` is cpu. `ready_flag` is true while the worker is
    serving. The constructor compiles `models`. It raises InvalidArgumentError for an unusable
    address or setting, and DeviceError if `settings.device` is cuda and no GPU is usable.
    """

    def __init__(
        self,
        settings: Settings,
        address: str,
        recorder: metrics.Recorder,
        open_gpu: Callable[[], GpuBackend],
        ready_flag: ReadyFlag | None = None,
        models: Sequence[Model] = (),
    ) -> None:
        self._settings, self._recorder = settings, recorder
        self._compile_counts = collections.Counter[str]()
        self._fallback_counts = collections.Counter[str]()
        self._stop_event = threading.Event()
        self.authenticator = TokenAuthenticator(settings)
        credentials = load_server_credentials(settings)

        thread_count = settings.threads or max(get_default_thread_count() // settings.workers, 1)
        cpu = CpuBackend(thread_count, bytes_per_thread=MIN_BYTES_PER_THREAD)
        if thread_count > 1:  # This compiles, which an event loop must not do later.
            cpu.create_thread_pool()
        self.router = DeviceRouter(cpu, self._record_gpu_fallback)
        if (requested_device := parse_device("--device", settings.device)) is not Device.CPU:
            self.router.start_gpu(requested_device, open_gpu)
        self._gpu = self.router.gpu  # The router drops its reference after a fatal error.
        for model in models:
            for job in model.create_jobs():
                compile_job(self.router, job)

        self._readiness = Readiness(
            [service.full_name for service in SERVICE_DESCRIPTORS],
            ReadyFlag() if ready_flag is None else ready_flag,
            recorder,
        )
        self._handler = handler = RequestHandler(settings, self.router, recorder)
        self._server = self._create_grpc_server()
        self._grpc_loop = GrpcServer(self._server, settings, handler, self.authenticator)
        decoder = RequestDecoder(handler)
        self._session_manager = SessionManager(settings, decoder, recorder)
        socket_loop = None
        if settings.max_shared_bytes and memfd.IS_SUPPORTED:
            socket_loop = SharedMemoryServer(settings, handler, self._session_manager, recorder)
        self._loops: list[EventLoop] = [self._grpc_loop, *filter(None, [socket_loop])]
        PoolService(self._grpc_loop, self.router, decoder, self._session_manager, socket_loop)
        InferenceService(
            self._grpc_loop, settings, ModelRegistry(models), self._session_manager, self._readiness
        )
        self._memory_guard = memory.MemoryGuard(
            memory.compute_max_resident_bytes(settings),
            functools.partial(shed_uploads, self._grpc_loop, self._session_manager),
        )
        try:
            if credentials:
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            reason = "gRPC failed to bind the address"
            raise make_invalid_argument_error("--listen", address, reason) from error

    def start(self) -> None:
        """Start serving, and report ready."""
        self._server.start()
        self._handler.scheduler.start()
        for loop in self._loops:
            loop.start()
        self._readiness.mark_ready()
        self._update_sampled_metrics()
        threading.Thread(
            target=self._run_maintenance_loop, name="poolserve-maintenance", daemon=True
        ).start()
        if not self._settings.no_precompile:
            arguments = self.router.cpu, self._stop_event.is_set
            threading.Thread(
                target=precompile_kernels, args=arguments, name="poolserve-precompile", daemon=True
            ).start()

    def stop(self) -> None:
        """Report not-serving, wait up to `grace_seconds` for admitted requests, and shut down."""
        self._readiness.mark_draining()
        self._drain_requests(self._settings.grace_seconds)
        self._stop_event.set()
        self._handler.scheduler.close()
        for loop in self._loops:
            loop.stop()

    def _drain_requests(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        self._session_manager.drain(timeout_seconds)
        # A health Watch RPC never completes, so shorten the grace period once no request remains.
        shutdown_event = self._server.stop(max(deadline - time.monotonic(), 0))
        while not shutdown_event.wait(2 * MAINTENANCE_INTERVAL_SECONDS):
            if self._handler.is_idle:
                shutdown_event = self._server.stop(1)
                shutdown_event.wait()

    def _create_grpc_server(self) -> grpc.Server:
        server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(AUXILIARY_THREAD_COUNT, "poolserve-rpc"),
            maximum_concurrent_rpcs=MAX_QUEUED_AUXILIARY_RPCS,
            options=[
                ("grpc.max_receive_message_length", self._settings.max_message_bytes),
                ("grpc.max_send_message_length", -1),
                ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
                ("grpc.server.max_pending_requests", MAX_UNACCEPTED_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", MAX_UNACCEPTED_CALLS),
                ("grpc.keepalive_time_ms", 30_000),
                ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
                ("grpc.keepalive_permit_without_calls", 1),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._readiness.health_servicer, server)
        health_descriptor = health_pb2.DESCRIPTOR.services_by_name["Health"]
        register_reflection(server, [*SERVICE_DESCRIPTORS, health_descriptor])
        return server

    def _run_maintenance_loop(self) -> None:
        next_check_time = 0.0
        while not self._stop_event.wait(
            min(self._memory_guard.check_memory(), MAINTENANCE_INTERVAL_SECONDS)
        ):
            if (now := time.monotonic()) < next_check_time:
                continue
            next_check_time = now + MAINTENANCE_INTERVAL_SECONDS / 2
            for session in self._session_manager.list_sessions():
                session.check_timeouts(now)
            self._grpc_loop.check_timeouts(now)
            self._memory_guard.trim_if_idle(self._handler.released_count, now)
            self._update_sampled_metrics()

    def _update_sampled_metrics(self) -> None:
        """Update the metrics that are cheaper to sample than to maintain on every request."""
        recorder = self._recorder
        recorder.set(metrics.QUEUE_DEPTH, self._handler.scheduler.queue_depth)
        recorder.set(metrics.GPU_WORKERS, self.router.gpu is not None)
        for device, backend in (("cpu", self.router.cpu), ("cuda", self._gpu)):
            total = backend.kernels.compile_count if backend else 0
            recorder.add(metrics.KERNEL_COMPILES, total - self._compile_counts[device], device)
            self._compile_counts[device] = total

    def _record_gpu_fallback(self, reason: str, detail: str) -> None:
        with self._recorder.lock:
            self._recorder.add(metrics.GPU_FALLBACKS, 1, reason)
            self._fallback_counts[reason] += 1
            count = self._fallback_counts[reason]
        if count & (count - 1) == 0:  # Rate limit: log only when count is a power of two.
            structlog.get_logger().warning(
                "gpu_fallback", reason=reason, count=count, detail=detail
            )


def start_worker(
    settings: Settings,
    address: str,
    metric_row: metrics.Row,
    worker_index: int,
    token_digests: TokenDigests = frozenset(),
    ready_flag: ReadyFlag | None = None,
    models: Sequence[Model] = (),
) -> Worker:
    """Tune this process's allocator and garbage collector, and return a started `Worker`.

    The worker records into `metric_row` and accepts the tokens in `token_digests`. `worker_index`
    selects its GPU unless --socket-dir is set. For the other parameters and errors, see `Worker`.
    """
    memory.configure_allocator(settings)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    threading.excepthook = _exit_on_thread_error

    def open_gpu() -> GpuBackend:
        gpu_count = count_gpus()
        slot = acquire_gpu_slot(settings.socket_dir) if settings.socket_dir else worker_index
        return GpuBackend(CudaDriver(slot % gpu_count, settings.gpu_memory_bytes))

    worker = Worker(settings, address, metrics.Recorder(metric_row), open_gpu, ready_flag, models)
    worker.authenticator.digests = token_digests
    gc.freeze()
    gc.set_threshold(20_000)
    worker.start()
    return worker


def _exit_on_thread_error(arguments: threading.ExceptHookArgs) -> None:
    """A worker that has lost a thread would report ready while its calls hang."""
    try:
        structlog.get_logger().critical("thread_failed", exc_info=arguments.exc_value)
    finally:
        os._exit(1)
