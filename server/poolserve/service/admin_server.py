"""The HTTP admin endpoints: /metrics, and /livez and /readyz for probes without TLS support."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

import prometheus_client
from prometheus_client.exposition import ThreadingWSGIServer

from . import addresses, metrics


class _NonLoggingHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def serve_admin_endpoints(
    address: str, metric_rows: Sequence[metrics.Row], is_ready: Callable[[], bool]
) -> Iterator[str]:
    """Serve the endpoints on `address` for the duration of the block, and yield the bound address.

    /metrics sums `metric_rows`, and /readyz reports `is_ready()`. Raises InvalidArgumentError if
    `address` cannot be bound.
    """
    registry = prometheus_client.CollectorRegistry()
    registry.register(metrics.WorkerMetricsCollector(metric_rows))
    prometheus_client.ProcessCollector(registry=registry)
    metrics_app = prometheus_client.make_wsgi_app(registry)

    def handle_request(
        environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return metrics_app(environ, start_response)  # type: ignore[no-any-return]
        statuses = {
            "/livez": "200 OK",
            "/readyz": "200 OK" if is_ready() else "503 Service Unavailable",
        }
        status = statuses.get(environ["PATH_INFO"], "404 Not Found")
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    family, sockaddr = addresses.resolve_address("--metrics-listen", address)

    class AdminServer(ThreadingWSGIServer):
        address_family = family

        def handle_error(self, request: Any, client_address: Any) -> None:
            """Do not log client timeouts and disconnects."""

    try:
        server = AdminServer(sockaddr, _NonLoggingHandler)
    except OSError as error:
        raise addresses.make_bind_error("--metrics-listen", address, error) from error
    with server:
        server.set_app(handle_request)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield addresses.format_address(server.server_address)
        finally:
            server.shutdown()
