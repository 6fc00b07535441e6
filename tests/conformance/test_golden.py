"""Every recorded result, through the CPU's kernels, the GPU's, and the service."""

import pytest

from poolserve_client import Client
from support import golden
from support.backends import CpuRunner, EmulatedGpuRunner, GpuRunner
from support.grpc_helpers import StubClient

ROUTE_PARAMS = [
    *(
        pytest.param(route, True, id=f"{route}-sample")
        for route in ("cpu", "emulated-gpu", "service")
    ),
    pytest.param("gpu", True, id="gpu-sample", marks=pytest.mark.gpu),
    pytest.param("gpu", False, id="gpu-rest", marks=[pytest.mark.gpu, pytest.mark.extended]),
    pytest.param("cpu", False, id="cpu-rest", marks=pytest.mark.extended),
    pytest.param("emulated-gpu", False, id="emulated-gpu-rest", marks=pytest.mark.slow),
    pytest.param("service", False, id="service-rest", marks=pytest.mark.slow),
]
SAMPLE_STEP = 8  # Nearly every case needs a kernel of its own, so the default run takes a sample.


def test_all_recorded_cases_are_present():
    assert sum(len(golden.load_cases(system)) for system in golden.SYSTEMS) == 3190


@pytest.mark.parametrize(("route", "is_sample"), ROUTE_PARAMS)
@pytest.mark.parametrize("system", golden.SYSTEMS)
def test_results_match_the_recordings(request, system, route, is_sample):
    if route == "service":  # A client resolves a layer itself; a stub leaves that to the server.
        address = request.getfixturevalue("server").address
        apis = [Client(address), Client(address, shared_memory=False), StubClient(address)]
    else:
        apis = [{"cpu": CpuRunner, "emulated-gpu": EmulatedGpuRunner, "gpu": GpuRunner}[route]()]
    cases = enumerate(golden.load_cases(system))
    cases = [case for index, case in cases if (index % SAMPLE_STEP == 0) == is_sample]
    for api in apis:
        golden.check_cases(api, system, cases)
