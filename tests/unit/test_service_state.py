"""The batch key, and server state that must not depend on the metrics."""

import pytest

from poolserve.service import metrics
from poolserve.service.frontends.shared_memory import SharedMemoryQuota
from poolserve.service.readiness import Readiness, ReadyFlag
from poolserve.service.request import get_batch_key
from poolserve.service.settings import MIB, Settings
from poolserve_client import Descriptor, OverloadedError
from poolserve_client.job import Operation, create_job


class NullRecorder(metrics.Recorder):
    def add(self, *arguments):
        pass

    set = observe = add


def create_max_job(
    operation=Operation.POOL, nan="propagate", shape=(1, 3, 8, 8), dtype="float32", device="auto"
):
    pooling = Descriptor(reduction="max", window=2, nan=nan)
    return create_job(operation, pooling, shape, dtype, device=device)


def test_batch_key_is_interned_across_batch_sizes():
    assert get_batch_key(create_max_job()) is get_batch_key(create_max_job(shape=(5, 3, 8, 8)))


@pytest.mark.parametrize(
    "fields",
    [
        {"operation": Operation.POOL_WITH_INDICES},
        {"nan": "ignore"},
        {"shape": (1, 3, 8, 10)},
        {"dtype": "float16"},
        {"device": "cpu"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_batch_key_distinguishes_incompatible_jobs(fields):
    assert get_batch_key(create_max_job()) != get_batch_key(create_max_job(**fields))


def test_shared_memory_quota_is_enforced_without_metrics():
    settings = Settings(max_shared_bytes=3 * MIB, shared_bytes_per_client=2 * MIB)
    quota = SharedMemoryQuota(settings, NullRecorder())
    for _ in range(2):  # The second iteration needs the bytes that the first one released.
        with quota.reserve_segment() as segment_bytes:
            assert segment_bytes == 2 * MIB
            with pytest.raises(OverloadedError, match="max_shared_bytes"), quota.reserve_segment():
                pass


def test_readiness_sets_the_flag_without_metrics():
    flag = ReadyFlag()
    readiness = Readiness([], flag, NullRecorder())
    assert not flag.value
    readiness.mark_ready()
    assert flag.value
    readiness.mark_draining()
    assert not flag.value
