import os

import hypothesis
import pytest

from poolserve import DeviceError
from poolserve.engine.cuda import count_gpus
from support.servers import Server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Every run draws the same examples, and no example has a time limit.
hypothesis.settings.register_profile("derandomized", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("derandomized")


@pytest.fixture(scope="session")
def server():
    """One server with default settings, for tests that leave it as they found it."""
    with Server() as running:
        yield running


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            count_gpus()
        except DeviceError as reason:
            pytest.skip(str(reason))
