"""The interface of a device that runs jobs, and the program lookup that every device uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from poolserve_client.core.dtypes import Array
from poolserve_client.core.errors import InvalidArgumentError
from poolserve_client.job import Job

from ..kernels.planner import ProgramKey, get_program_key
from .cache import KernelCache

MAX_PROGRAMS = 1024

Request = tuple[Job, Sequence[Array]]  # With its dense host inputs, and then its outputs.
FastPath = Callable[[Sequence[Any], Any], Any]  # From inputs and `out` to a result, or to None.
# Yielded by a sliced execution: a compilation that it needs first, or None before a time slice.
Suspension = Callable[[], None] | None
Program = TypeVar("Program")


class Backend(Protocol):
    kernels: KernelCache[Any]

    def run_batch(self, requests: Sequence[Request]) -> None:
        """Fill the outputs of requests whose jobs have one `ProgramKey` and no empty tensor.

        Raises InvalidArgumentError for an invalid index, MemoryError, or DeviceError.
        """


def create_program_cache(create: Callable[[ProgramKey], Program]) -> Callable[[Job], Program]:
    """Return a cached lookup of a job's program. A repeated job is found by its identity."""
    get_by_key = functools.lru_cache(MAX_PROGRAMS)(create)
    return functools.lru_cache(MAX_PROGRAMS)(lambda job: get_by_key(get_program_key(job)))


def make_bad_index_error() -> InvalidArgumentError:
    return InvalidArgumentError("indices: an index lies outside its own plane", "indices")
