"""The server configuration. Each field is also a flag and a POOLSERVE_* variable."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.limits import Limits

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LOG_LEVELS = ("debug", "info", "warning", "error")

WORKER_BASE_BYTES = 256 * MIB  # The interpreter, LLVM and the kernel cache.
MIN_AVAILABLE_BYTES = 64 * MIB
# Each default is at most the rest of a worker's memory divided by this. What they leave is for the
# messages that gRPC is receiving, and for the allocator's free lists.
_MEMORY_DIVISORS = {
    "max_queued_bytes": 3,
    "max_message_bytes": 16,
    "max_shared_bytes": 6,
    "shared_bytes_per_client": 48,
}


def _define_setting(
    default: Any, help: str, minimum: float | None = None, maximum: float = 2**62
) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "range": (minimum, maximum)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The constructor raises InvalidArgumentError for an out-of-range or conflicting value."""

    listen: str = _define_setting(
        "127.0.0.1:50051", "HOST:PORT, or unix:PATH. Port 0 selects a free port."
    )
    metrics_listen: str = _define_setting(
        "127.0.0.1:9464", "HOST:PORT of /metrics, /livez and /readyz."
    )
    device: str = _define_setting("auto", "auto, cpu or cuda.")
    workers: int = _define_setting(1, "Worker processes, distributed across the GPUs.", 1, 256)
    threads: int = _define_setting(
        0, "Kernel threads per worker; 0 means cores / workers.", 0, 1024
    )
    models: Path | None = _define_setting(
        None, "A TOML file of layers to compile at start-up and serve by name."
    )
    no_precompile: bool = _define_setting(False, "Do not compile common kernels at start-up.")

    max_wait_ms: float = _define_setting(
        0.0, "Maximum time to wait for a batch to fill.", 0, 60_000
    )
    max_batch_bytes: int = _define_setting(32 * MIB, "Maximum tensor bytes per batch.", 1)

    max_message_bytes: int = _define_setting(
        256 * MIB, "Maximum gRPC message size.", 64 * KIB, 2**31 - 1
    )
    max_tensor_bytes: int = _define_setting(4 * GIB, "Maximum size of each input tensor.", 1)
    max_output_bytes: int = _define_setting(4 * GIB, "Maximum size of each output tensor.", 1)
    max_work: int = _define_setting(
        2**38, "Maximum output elements times window size, per request.", 1
    )
    max_queued_bytes: int = _define_setting(
        8 * GIB, "Maximum bytes of pending requests, per worker.", 1
    )
    max_streams: int = _define_setting(512, "Maximum concurrent streams per worker.", 1, 10_000)
    max_shared_bytes: int = _define_setting(16 * GIB, "Shared memory per worker; 0 disables it.", 0)
    shared_bytes_per_client: int = _define_setting(512 * MIB, "Shared memory per client.", MIB)
    gpu_memory_bytes: int = _define_setting(4 * GIB, "Maximum GPU memory per worker.", 256 * MIB)

    socket_dir: Path | None = _define_setting(
        None, "Directory for Unix sockets and GPU lock files."
    )
    stream_age_seconds: float = _define_setting(
        60.0, "Age at which a stream must be reopened.", 0.1
    )
    stall_seconds: float = _define_setting(
        30.0, "Timeout for a client that stalls during a call.", 0.1
    )
    grace_seconds: float = _define_setting(25.0, "Drain timeout after SIGTERM.", 0, 3600)
    log_level: str = _define_setting("info", "debug, info, warning or error.")

    tls_cert: Path | None = _define_setting(None, "The server's certificate chain, as PEM.")
    tls_key: Path | None = _define_setting(None, "The server's private key, as PEM.")
    tls_client_ca: Path | None = _define_setting(
        None, "Require client certificates signed by this CA."
    )
    token_file: Path | None = _define_setting(
        None, "Require a bearer token from this file, one per line."
    )
    insecure: bool = _define_setting(False, "Allow a non-loopback address without TLS.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, (minimum, maximum) = getattr(self, field.name), field.metadata["range"]
            if minimum is not None and not minimum <= value <= maximum:
                raise make_invalid_argument_error(
                    get_flag_name(field.name), value, f"must be from {minimum} to {maximum}"
                )
        if self.log_level.lower() not in LOG_LEVELS:
            reason = f"must be one of {', '.join(LOG_LEVELS)}"
            raise make_invalid_argument_error("--log-level", self.log_level, reason)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise make_invalid_argument_error(
                "--tls-cert", str(self.tls_cert), "must be set together with --tls-key"
            )
        if self.tls_client_ca and not self.tls_cert:
            raise make_invalid_argument_error(
                "--tls-client-ca", str(self.tls_client_ca), "requires --tls-cert"
            )
        if self.listen.startswith("unix:") and self.workers > 1:
            raise make_invalid_argument_error(
                "--workers", self.workers, "must be 1: workers cannot share a unix: address"
            )

    @functools.cached_property
    def limits(self) -> Limits:
        """The limits that GetServerInfo reports."""
        return Limits(*[getattr(self, name) for name in Limits._fields])


def create_settings(values: Mapping[str, Any], memory_limit: float) -> Settings:
    """Return the settings with `values`, and defaults that fit in `memory_limit` bytes."""
    settings = Settings(**values)
    available_bytes = max(memory_limit / settings.workers - WORKER_BASE_BYTES, MIN_AVAILABLE_BYTES)
    defaults: dict[str, Any] = {
        name: int(min(getattr(settings, name), available_bytes / divisor))
        for name, divisor in _MEMORY_DIVISORS.items()
    }
    return Settings(**{**defaults, **values})


def get_flag_name(setting_name: str) -> str:
    """Return the command-line flag for the `Settings` field `setting_name`."""
    return f"--{setting_name.replace('_', '-')}"
