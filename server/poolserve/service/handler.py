"""The request lifecycle, for every front end. It takes jobs and arrays, and knows no wire format.

A front end calls `prepare_job`, which it may cache, and `admit_request`. It then sets the request's
tensors and calls `submit_requests`. Once the response has been sent, it calls `release_requests`.
"""

from collections.abc import Callable, Sequence

from poolserve_client.core.errors import DeviceError, PoolError
from poolserve_client.job import Device, Job
from poolserve_client.limits import Limits, check_limits

from ..engine.device_router import DeviceRouter
from . import metrics
from .admission import AdmissionController
from .outcomes import OutcomeRecorder
from .request import Caller, PreparedJob, Request, get_batch_key
from .scheduler import Scheduler
from .settings import Settings

MAX_SMALL_REQUEST_SECONDS = 1e-3
REQUEST_OVERHEAD_BYTES = 2048
BACKWARD_SCRATCH_FACTOR = 6  # Bounds the temporaries of a backward pass, relative to grad_y.


class RequestHandler:
    """Validates, admits and schedules requests, and records their outcomes."""

    def __init__(
        self, settings: Settings, router: DeviceRouter, recorder: metrics.Recorder
    ) -> None:
        self.limits: Limits = settings.limits
        self._router = router
        self._outcomes = OutcomeRecorder(recorder)
        self._admission = AdmissionController(self.limits, recorder)
        self.scheduler = Scheduler(settings, router, self._complete_requests)

    @property
    def is_idle(self) -> bool:
        """Whether every admitted request has been released."""
        return self._admission.is_idle

    @property
    def released_count(self) -> int:
        """A counter that advances whenever requests are released."""
        return self._admission.released_count

    def prepare_job(self, job: Job) -> PreparedJob:
        """Plan `job`, without allocating or compiling. Raises LimitExceededError if too large."""
        check_limits(job, self.limits)
        scratch_bytes = sum(
            [BACKWARD_SCRATCH_FACTOR * spec.nbytes for spec in job.inputs if spec.name == "grad_y"]
        )
        estimated_seconds = self._router.cpu.estimate_seconds(job)
        return PreparedJob(
            job,
            batch_key=get_batch_key(job) if job.is_nonempty else None,
            input_bytes=sum([tensor.nbytes for tensor in job.inputs]),
            reserved_bytes=job.nbytes + scratch_bytes + REQUEST_OVERHEAD_BYTES,
            estimated_seconds=estimated_seconds,
            is_small=estimated_seconds <= MAX_SMALL_REQUEST_SECONDS,
            metric_labels=(job.operation, job.pooling.reduction),
        )

    def admit_request(self, request: Request) -> None:
        """Reserve memory for `request` until `release_requests`.

        Raises DeviceError if it requires an unavailable GPU, and otherwise as
        `AdmissionController.admit_request` does.
        """
        if request.prepared.job.device is Device.CUDA and not self._router.gpu:
            raise DeviceError(f"device=cuda: this server has {self._router.detail}", "device")
        self._admission.admit_request(request)

    def submit_requests(self, requests: Sequence[Request]) -> None:
        """Schedule admitted `requests` together. Small ones may complete before this returns."""
        self.scheduler.submit_requests(requests)

    def fail_request(self, request: Request, error: PoolError) -> None:
        """Complete `request`, which was admitted but not submitted, with `error`."""
        request.error = error.with_traceback(None)
        self._complete_requests([request])

    def release_requests(self, requests: Sequence[Request]) -> None:
        """Release the memory reserved by completed `requests`, which have one client."""
        if requests:
            self._admission.release_requests(requests)

    def record_rejection(self, error: PoolError, caller: Caller, chunk_group_id: int = 0) -> None:
        """Count and log a request that failed with `error` before admission."""
        self._outcomes.record_failure(error, caller, chunk_group_id)

    def _complete_requests(self, requests: list[Request]) -> None:
        """`requests` are one computed batch, or have all failed."""
        if requests[0].error:
            for request in requests:
                error = None if request.is_cancelled else request.error
                self._outcomes.record_failure(error, request.caller, request.chunk_group_id)
        else:
            self._outcomes.record_batch(requests)
        requests_by_callback: dict[Callable[[list[Request]], None], list[Request]] = {}
        for request in requests:
            requests_by_callback.setdefault(request.on_done, []).append(request)
        for on_done, callback_requests in requests_by_callback.items():
            on_done(callback_requests)
