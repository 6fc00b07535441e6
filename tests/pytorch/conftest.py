"""PyTorch takes seconds to import, so these tests get it from fixtures."""

import importlib

import pytest

from poolserve_client import Client


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def api(torch):
    return importlib.import_module("poolserve.torch")


@pytest.fixture(scope="session")
def helpers(torch):
    return importlib.import_module("support.torch_helpers")


@pytest.fixture
def remote_client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(params=["local", "remote"])
def client(request):
    return request.getfixturevalue("remote_client") if request.param == "remote" else None


@pytest.fixture(autouse=True)
def reset_torch_state(torch):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Idle OpenMP threads spin, which slows the other test processes.
    yield
    torch.compiler.reset()
