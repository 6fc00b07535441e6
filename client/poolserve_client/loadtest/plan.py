"""The configuration of a load test. These values are pickled and sent to each worker."""

import dataclasses
from typing import Self

from ..client import Client
from .workloads import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that are common to all stages."""

    client: Client
    workloads: list[Workload]
    inputs_per_workload: int
    seed: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """One load level, held for `seconds`.

    Without `rate`, a closed loop keeps `in_flight` calls pending. With `rate`, an open loop sends
    that many calls per second, and `in_flight` is the maximum backlog.
    """

    seconds: float
    in_flight: int
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:,g}/s" if self.rate else f"{self.in_flight} in flight"

    def get_worker_share(self, worker_index: int, worker_count: int) -> Self:
        """Return the part of this load for worker `worker_index` of `worker_count`.

        The workers' Poisson processes superpose to a Poisson process of the full rate.
        """
        in_flight = len(range(worker_index, self.in_flight, worker_count))
        rate = self.rate and self.rate / worker_count
        return dataclasses.replace(self, in_flight=in_flight, rate=rate)
