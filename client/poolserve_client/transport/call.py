"""The state of one call from submission to completion, and statistics over completed calls."""

import collections
import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence

from ..core.dtypes import Array
from ..job import Job
from ..wire.codec import get_enum_numbers
from ..wire.pooling_pb2 import PoolResponse

_DEVICE_NAMES = {number: name for name, number in get_enum_numbers(PoolResponse, "device").items()}


class ChunkGroup:
    """State shared by the chunks of one large call, so that they count as one request."""

    def __init__(self) -> None:
        self.id = secrets.randbits(63) + 1
        self.start_time = time.monotonic()
        self.retry_count = 0  # The maximum over the chunks.
        self.responses: list[PoolResponse] = []
        self.is_in_shared_memory = True

    def merge_responses(self) -> PoolResponse:
        """Return the mean batch size and queue time of the chunks, and their total compute time."""
        responses = self.responses
        return PoolResponse(
            device=responses[-1].device,
            batch_size=round(sum(response.batch_size for response in responses) / len(responses)),
            queue_seconds=sum(response.queue_seconds for response in responses) / len(responses),
            # Chunks in the same batch all report that batch's compute time, so count it once.
            compute_seconds=sum({response.compute_seconds for response in responses}),
        )


class Call:
    """One execution of `job` from `inputs` to `outputs`. `deadline` is a `time.monotonic` value.

    Unless the call is cancelled, `on_complete` is called exactly once, with None or the error.
    """

    __slots__ = (
        "attempt_count",
        "chunk_group",
        "deadline",
        "inputs",
        "is_cancelled",
        "is_last_chunk",
        "job",
        "on_complete",
        "outputs",
        "resume_time",
    )

    def __init__(
        self,
        job: Job,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        deadline: float,
        on_complete: Callable[[BaseException | None], None],
    ) -> None:
        self.job, self.inputs, self.outputs = job, inputs, outputs
        self.deadline, self.on_complete = deadline, on_complete
        self.attempt_count, self.resume_time = 0, 0.0
        self.chunk_group: ChunkGroup | None = None
        self.is_last_chunk = self.is_cancelled = False


@dataclasses.dataclass
class Stats:
    """Totals over a client's completed calls. A call counts once, however it is chunked."""

    requests: int = 0
    retries: int = 0
    through_shared_memory: int = 0
    batched_with: int = 0  # The sum of the calls' batch sizes.
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    by_device: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_response(self, response: PoolResponse, call_count: int) -> None:
        """Record `call_count` calls that each received the header `response`."""
        self.requests += call_count
        self.batched_with += response.batch_size * call_count
        self.queue_seconds += response.queue_seconds * call_count
        self.compute_seconds += response.compute_seconds * call_count
        self.by_device[_DEVICE_NAMES.get(response.device, "unknown")] += call_count

    def add_chunk_group(self, group: ChunkGroup) -> None:
        """Record the completed chunks of `group` as one call."""
        self.add_response(group.merge_responses(), 1)
        self.through_shared_memory += group.is_in_shared_memory

    def add_retry(self, call: Call) -> None:
        """Record a retry of `call`. A chunk group counts its most-retried chunk only."""
        if group := call.chunk_group:
            if call.attempt_count <= group.retry_count:
                return
            group.retry_count = call.attempt_count
        self.retries += 1

    @property
    def mean_batch_size(self) -> float:
        """The batch size, averaged over requests."""
        return self.batched_with / max(self.requests, 1)
