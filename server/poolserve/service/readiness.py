"""Whether a worker accepts traffic."""

import ctypes
from collections.abc import Sequence

from grpc_health.v1 import health

from . import metrics

ReadyFlag = ctypes.c_bool  # The supervisor allocates one per worker in shared memory, for /readyz.


class Readiness:
    """Owns a worker's readiness, and publishes it to `flag`, gRPC health and the metrics."""

    def __init__(
        self, service_names: Sequence[str], flag: ReadyFlag, recorder: metrics.Recorder
    ) -> None:
        self._flag, self._recorder = flag, recorder
        self.health_servicer = health.HealthServicer()
        for name in ("", *service_names):  # Not observable until the gRPC server has started.
            self.health_servicer.set(name, "SERVING")

    @property
    def is_ready(self) -> bool:
        return self._flag.value

    def mark_ready(self) -> None:
        """Report that the gRPC server has started."""
        self._set_ready(True)

    def mark_draining(self) -> None:
        """Report that the worker is permanently not serving."""
        self._set_ready(False)  # First, because health watchers are notified immediately.
        self.health_servicer.enter_graceful_shutdown()

    def _set_ready(self, is_ready: bool) -> None:
        self._flag.value = is_ready
        self._recorder.set(metrics.WORKERS_READY, is_ready)
