"""A local API with a fixed thread count, and its warm-up."""

from poolserve.engine.cpu import CpuBackend
from poolserve.local import Local


def create_local_api(thread_count):
    api = Local()
    api.cpu = CpuBackend(thread_count)
    return api


def warm_up(api, call):
    """Repeat `call` until `api` has a specialized kernel for its shape, and return `call`."""
    for _ in range(40):
        call()
        api.cpu.kernels.wait_for_compilation()
    return call
