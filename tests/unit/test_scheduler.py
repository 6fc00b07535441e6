"""The scheduler and admission, driven by hand with a manual clock."""

import math
from types import SimpleNamespace

import pytest

from poolserve.service import metrics
from poolserve.service.admission import AdmissionController
from poolserve.service.outcomes import MAX_LOG_LINES_PER_SECOND, LogRateLimiter
from poolserve.service.request import Caller, PreparedJob, Request
from poolserve.service.scheduler import COMPILE, CPU, Scheduler
from poolserve.service.settings import Settings
from poolserve_client import InvalidArgumentError, LimitExceededError, OverloadedError
from support.clock import ManualClock


class SchedulerHarness:
    """Its backend runs the `steps` of a batch's requests, and logs the requests of each turn."""

    gpu = None

    def __init__(self, **settings):
        self.clock, self.turns, self.completed, self.cpu = ManualClock(), [], {}, self
        self.scheduler = Scheduler(Settings(**settings), self, self._record_completion, self.clock)

    def run_in_slices(self, requests, nbytes):
        names = "".join(job.name for job, _ in requests)
        for step in [step for job, _ in requests for step in job.steps]:
            self.turns.append(names)
            if isinstance(step, Exception):
                raise step
            yield step
        self.turns.append(names)
        self.clock.now += sum(job.seconds for job, _ in requests)

    def create_request(self, name, client="a", key=None, seconds=1e-4, steps=(), timeout=math.inf):
        job = SimpleNamespace(name=name, steps=steps, seconds=seconds, nbytes=100)
        prepared = PreparedJob(job, key or name, 0, 100, seconds, seconds <= 1e-3, ("", ""))
        return Request(prepared, Caller(client), self.clock.now, self.clock.now + timeout, print)

    def submit(self, *arguments, **fields):
        request = self.create_request(*arguments, **fields)
        self.scheduler.submit_requests([request])
        return request

    def run_queue(self, name=CPU):
        while self.scheduler.run_next_batch(name):
            pass

    def _record_completion(self, requests):
        for request in requests:
            assert request.prepared.job.name not in self.completed
            self.completed[request.prepared.job.name] = request.error or request.stats.call_count


def test_small_requests_with_one_key_run_inline_as_one_batch():
    harness = SchedulerHarness()
    requests = [harness.create_request(name, name, key) for name, key in ("1k", "2j", "3k")]
    harness.scheduler.submit_requests(requests)
    assert (harness.turns, harness.completed) == (["13", "2"], {"1": 2, "2": 1, "3": 2})


def test_inline_time_is_limited_for_each_client():
    harness = SchedulerHarness()
    requests = [
        harness.create_request(name, client, seconds=6e-4)
        for name, client in ("1a", "2a", "3a", "4b")
    ]
    harness.scheduler.submit_requests(requests)
    assert (harness.turns, harness.scheduler.queue_depth) == (["1", "2", "4"], 1)


def test_clients_take_turns_and_a_started_batch_keeps_its_position():
    harness = SchedulerHarness()
    for name, client in ("1a", "2a", "3b"):
        harness.submit(name, client, seconds=1, steps=[None, None])
    harness.run_queue()
    assert "".join(harness.turns) == "131313222"


@pytest.mark.parametrize("cause", ["deadline", "cancellation"])
def test_long_batch_stops_at_the_next_slice(cause):
    harness = SchedulerHarness()
    request = harness.submit("1", seconds=1, steps=[None] * 100, timeout=5)
    harness.scheduler.run_next_batch(CPU)
    request.is_cancelled = cause == "cancellation"
    harness.clock.now += 5 * (cause == "deadline")
    harness.run_queue()
    assert (harness.turns, harness.completed["1"].kind) == (["1"], "deadline_exceeded")


def test_compile_queue_only_compiles_and_is_fair():
    harness, compiled = SchedulerHarness(), []
    for name, client in ("1a", "2a", "3a", "4b"):
        harness.submit(name, client, steps=[lambda name=name: compiled.append(name)])
    assert compiled == []
    harness.run_queue(COMPILE)
    assert (compiled, harness.completed) == (["1", "4", "2", "3"], {})
    harness.run_queue()
    assert len(harness.completed) == 4


@pytest.mark.parametrize(
    "step", [InvalidArgumentError("invalid index"), None], ids=["error", "slow"]
)
def test_failing_or_slow_request_is_separated_from_its_batch(step):
    harness = SchedulerHarness()
    requests = [
        harness.create_request("1", "a", "k", steps=[step]),
        harness.create_request("2", "b", "k"),
    ]
    harness.scheduler.submit_requests(requests)
    harness.run_queue()
    assert harness.completed == {"1": step or 1, "2": 1}


def test_partial_batch_waits_until_its_close_time_or_its_byte_limit():
    harness = SchedulerHarness(max_wait_ms=1000, max_batch_bytes=200)
    for name, key in ("1j", "2k", "3k"):
        harness.submit(name, key=key)
    harness.run_queue()
    assert harness.turns == ["23"]
    harness.clock.now += 1
    harness.run_queue()
    assert harness.turns == ["23", "1"]


@pytest.mark.parametrize(("queue_seconds", "expected_order"), [(200, "123"), (400, "321")])
def test_queue_switches_to_lifo_after_half_the_timeout(queue_seconds, expected_order):
    harness = SchedulerHarness()
    for name in "123":
        harness.submit(name, seconds=1, timeout=600)
    harness.clock.now += queue_seconds
    harness.run_queue()
    assert "".join(harness.turns) == expected_order


def test_admission_keeps_room_for_other_clients():
    admission = AdmissionController(Settings(max_queued_bytes=6400).limits, metrics.Recorder())

    def admit(client, size, is_small=False):
        request = Request(
            PreparedJob(None, None, 0, size, 0, is_small, ()), Caller(client), 0, 1, print
        )
        admission.admit_request(request)
        return request

    with pytest.raises(LimitExceededError, match="--max-queued-bytes"):
        admit("a", 6401)
    requests = [admit("a", 3200)]
    with pytest.raises(OverloadedError):
        admit("a", 1, is_small=True)
    requests += [admit("b", 3200), admit("c", 100, is_small=True)]
    for client, size, is_small in [("d", 1, False), ("c", 1, True), ("d", 701, True)]:
        with pytest.raises(OverloadedError):
            admit(client, size, is_small)
    for request in requests:
        assert not admission.is_idle
        admission.release_requests([request])
    assert admission.is_idle


def test_log_rate_limiter_reports_the_suppressed_lines():
    limiter, count = LogRateLimiter(), MAX_LOG_LINES_PER_SECOND
    assert [limiter.try_acquire(5) for _ in range(count + 3)] == [0] * count + [None] * 3
    assert [limiter.try_acquire(now) for now in (5.9, 6, 6)] == [None, 4, 0]
